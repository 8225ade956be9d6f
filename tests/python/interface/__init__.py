"""Describes the public interface as facts, which tests/released/ records for the last release."""
