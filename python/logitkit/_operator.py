"""What a public function calls: `operator.entry()(first, name=value, ...)`."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar, cast

from logitkit import _arrays, _definition
from logitkit._arrays import Array
from logitkit._definition import Arguments, Definition, Gradients
from logitkit._kinds import Kind


class NoResult(Protocol):
    def __call__(self, first: object, /, **arguments: object) -> object: ...


class OneResult(Protocol):
    def __call__(self, first: Array, /, **arguments: object) -> Array: ...


class Results(Protocol):
    def __call__(self, first: Array, /, **arguments: object) -> tuple[Array, ...]: ...


_Function = TypeVar("_Function", NoResult, OneResult, Results)


class Operator(Generic[_Function]):
    """A public operator.

    Args:
        compose: Computes the forms of a call that the kernel lacks. `general` passes it this
            operator, the first argument and a dict of the others. It returns None for other forms.

    The other arguments are those of `Definition`.
    """

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Kind],
        results: Sequence[str],
        fake: Callable[..., object],
        gradients: Gradients | None = None,
        *,
        prepare: Callable[..., Arguments] | None = None,
        autocast_bytes: int = 0,
        op: str | None = None,
        binding: str | None = None,
        compose: Callable[..., object] | None = None,
    ) -> None:
        self.compose: Callable[..., object] | None = compose
        self.definition: Definition = Definition(
            name,
            parameters,
            results,
            fake,
            gradients,
            prepare=prepare,
            autocast_bytes=autocast_bytes,
            op=op,
            binding=binding,
            general=self.general,
        )
        self.native: _Function = cast(_Function, self.definition.call)
        # `general` with the operator's type, for a call that the kernel has refused.
        self.fallback: _Function = self.general  # type: ignore[assignment, unused-ignore]
        _definition.PUBLIC.append(self.definition)

    def entry(self) -> _Function:
        """The native function, or `general` for torch.compile, which cannot trace native code."""
        torch = sys.modules.get("torch")
        if torch is None or not torch.compiler.is_dynamo_compiling():
            return self.native
        return self.general  # type: ignore[return-value, unused-ignore]

    def general(self, first: object, /, **others: object) -> object:
        """Takes any call: converts its arguments, and uses torch's dispatcher if it must."""
        composed = None if self.compose is None else self.compose(self, first, others)
        if composed is not None:
            return composed
        definition = self.definition
        given = {definition.first: first, **others}
        if _arrays.is_tensor(first):
            import logitkit._torch.registry as registry

            operator = registry.OPERATORS[definition.name]
            return operator.dispatch(operator.accept(given))
        return definition.run(*definition.accept(given, _for_numpy).values())


def _for_numpy(op: str, name: str, value: object, kind: Kind, first: object) -> object:
    return kind.convert(op, name, value)
