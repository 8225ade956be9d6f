"""torch modules. Importing this imports torch, and registers the operators with it."""

import logitkit._torch.registry  # noqa: F401
from logitkit.nn._cross_entropy import CrossEntropyLoss
from logitkit.nn._embedding import Embedding
from logitkit.nn._linear_cross_entropy import LinearCrossEntropyLoss

__all__ = ["CrossEntropyLoss", "Embedding", "LinearCrossEntropyLoss"]
