"""torch modules. Importing this imports torch."""

from logitkit.nn._cross_entropy import CrossEntropyLoss
from logitkit.nn._embedding import Embedding
from logitkit.nn._linear_cross_entropy import LinearCrossEntropyLoss

__all__ = ["CrossEntropyLoss", "Embedding", "LinearCrossEntropyLoss"]
