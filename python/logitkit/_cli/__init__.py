"""The `logitkit` command: a module for each of its commands, over one that reads files."""
