"""The definition of an operator: its parameters, its results and its gradients, all by name.

The extension's functions, the registration with torch and the autograd formula are derived from it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from logitkit import _kinds, _native
from logitkit._kinds import Kind

Arguments: TypeAlias = dict[str, object]
# Takes the operator's name, the argument's name, its value, its kind, and the first argument.
Accept: TypeAlias = Callable[[str, str, object, Kind, object], object]


class Gradients(NamedTuple):
    """How an operator is differentiated: by the C++ binding "<name>_backward".

    That binding gets the forward call's arguments, and "upstream", the gradient of the first
    result. Its results are "<argument>_grad". If there are several, it also gets the flags
    "<argument>_needs_grad".

    Attributes:
        of: The arguments that have a gradient. They must be the first parameters.
        saves_first: If false, backward gets the first argument's "shape" and "order" of axes in its
            place, so the caller may free it or change it.
        saved_results: Results that backward gets too.
        more_results: Differentiable results after the first, whose gradients backward gets as
            "<result>_upstream".
        fake: The fake kernel of backward. By default each gradient is like its argument.
    """

    of: Sequence[str]
    saves_first: bool = True
    saved_results: Sequence[str] = ()
    more_results: Sequence[str] = ()
    fake: Callable[..., object] | None = None


class Definition:
    """An operator, tied to the C++ `Binding` of the same name (python/src/invocation.h).

    Args:
        parameters: The first is an array, which decides the results' library and device.
        results: A binding may leave some out, and they are then None.
        fake: Takes the arguments by keyword, and returns empty results for torch.compile, whose
            sizes may be symbols that C++ cannot read. test_opcheck.py holds it to the binding.
            Without it the operator is not registered with torch.
        prepare: For tensors: takes the arguments by keyword, and returns those to change. It is
            skipped if all tensors are on one device and nothing else needs converting.
        autocast_bytes: Under autocast, `prepare` also runs whenever the first argument's elements
            have at most this many bytes.
        op: The name in errors, if it is not `name`.
        binding: The name of the C++ binding, if it is not `name`.
        general: What `call` passes its arguments to, if it cannot run them as they are.

    Attributes:
        parameters: In the order of a call by position, which is how torch passes arguments: the
            arrays, then the settings. An array that may be a number adds the setting
            "<name>_number", and `gradients` add the flag "is_recorded" at the end.
        call: The native function that runs plain arguments, and passes any others to `general`.
        run: The native function for arguments that `accept` has converted.
    """

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Kind],
        results: Sequence[str],
        fake: Callable[..., object] | None = None,
        gradients: Gradients | None = None,
        *,
        prepare: Callable[..., Arguments] | None = None,
        autocast_bytes: int = 0,
        op: str | None = None,
        binding: str | None = None,
        general: Callable[..., object] | None = None,
    ) -> None:
        self.name, self.op, self.binding = name, op or name, binding or name
        self.results, self.fake, self.gradients, self.prepare = results, fake, gradients, prepare
        self.arrays = {k: v for k, v in parameters.items() if v.form in ("array", "output")}
        self.settings = {k: v for k, v in parameters.items() if k not in self.arrays}
        for array, kind in self.arrays.items():
            if kind.number_form is not None:
                self.settings[f"{array}_number"] = Kind(kind.number_form, _kinds.unchanged, True)
        if gradients is not None:
            self.settings["is_recorded"] = _kinds.FLAG
        self.parameters = {**self.arrays, **self.settings}
        self.first = next(iter(self.arrays))
        self.call, self.run = _native.define(
            binding=self.binding,
            op=self.op,
            parameters=self.parameters,
            results=results,
            general=general,
            autocast_bytes=autocast_bytes,
            num_gradients=0 if gradients is None else len(gradients.of),
        )

    def accept(self, given: Arguments, accept: Accept) -> Arguments:
        """Every argument in order, as the extension takes it. A missing one counts as None."""
        arguments = {name: given.get(name) for name in self.parameters}
        for name, kind in self.parameters.items():
            value, label = arguments[name], kind.label or name
            if value is not None and kind.simplify is not None:
                value = kind.simplify(self.op, label, value)
            if kind.number_form is not None and isinstance(value, (int, float)):
                value, arguments[f"{name}_number"] = None, value
            elif value is not None or not kind.is_optional:
                value = accept(self.op, label, value, kind, arguments[self.first])
            arguments[name] = value
        return arguments


# Those that are registered with torch when a call first needs it.
PUBLIC: list[Definition] = []
