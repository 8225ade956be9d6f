"""Importing this registers every public operator with torch."""

from logitkit._definition import PUBLIC, Definition
from logitkit._torch.head import HeadOperator
from logitkit._torch.operators import DifferentiableOperator, TorchOperator


def for_tensors(definition: Definition) -> TorchOperator:
    if definition.gradients is None:
        return TorchOperator(definition)
    has_head = "half_weight_grad" in definition.parameters
    return (HeadOperator if has_head else DifferentiableOperator)(definition, definition.gradients)


OPERATORS = {definition.name: for_tensors(definition) for definition in PUBLIC}
