"""torch modules. Importing this imports torch."""

from logitkit.nn._cross_entropy import CrossEntropyLoss

__all__ = ["CrossEntropyLoss"]
