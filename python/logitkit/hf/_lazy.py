"""A tensor of logits that has no memory, and turns into the real tensor when its values are needed.

The Python object stays and takes over the real tensor's memory, class and autograd history. So
every reference to it, wherever the model has put one, is then a reference to a plain tensor.
"""

import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from logitkit.hf._call import Call, saved_tensor_hooks
from logitkit.hf._compile import compiled_frames
from logitkit.hf._formula import METADATA, Formula


class Recipe:
    """How to make one lazy tensor real."""

    def __init__(self, formula: Formula, compute: Callable[[], Tensor]) -> None:
        self.formula = [formula]  # Shared with autograd. A step in place changes it.
        self.compute = compute  # It repeats the model's own operations, and so has their bits.


class LazyTensors:
    """The lazy logits of one call. They turn real together, before any can be written to."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.is_inference = torch.is_inference_mode_enabled()
        self.compiled_frames = compiled_frames()
        self.tensors: list[weakref.ref[Tensor]] = []
        self.versions: list[tuple[Tensor, int]] = []  # Of the weights, when the head was called.

    def formula_of(self, value: object) -> Formula | None:
        if not isinstance(value, LazyLogits) or value.group is not self:
            return None
        return value.recipe.formula[0]

    def begin(self, formula: Formula, _: Tensor) -> Tensor:
        for operand in formula.weight, formula.bias:
            if operand is not None and not operand.is_inference():
                self.versions.append((operand, operand._version))
        return self._new(formula, formula.compute)

    def step(self, formula: Formula, func: Callable[..., Tensor], logits: Any, args: Any) -> Tensor:
        args = [one.clone() if isinstance(one, Tensor) else one for one in args]
        return self._new(formula, lambda: func(logits, *args))

    def step_in_place(
        self, formula: Formula, func: Callable[..., Tensor], logits: Any, args: Any
    ) -> Tensor:
        compute = logits.recipe.compute
        logits.recipe.formula[0], logits.recipe.compute = formula, lambda: func(compute(), *args)
        return cast(Tensor, logits)

    def use(self, func: object, arguments: object) -> None:
        """Does nothing, since a lazy tensor notices its use by itself."""

    def are_referenced(self) -> bool:
        if compiled_frames() != self.compiled_frames:
            gc.collect()  # The compiler leaves the inputs of the frames that it traces in cycles.
        return any(tensor() is not None for tensor in self.tensors)

    def make_real(self) -> None:
        tensors, self.tensors = self.tensors, []
        with ExitStack() as as_at_the_head:
            as_at_the_head.enter_context(torch.inference_mode(self.is_inference))
            as_at_the_head.enter_context(torch.set_grad_enabled(self.call.grad_enabled))
            # A checkpoint that began after the head must not record the head's saved tensors.
            if saved_tensor_hooks() is not None:
                hooks = self.call.saved_tensor_hooks or (Tensor.detach, Tensor.detach)
                as_at_the_head.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            for reference in tensors:
                if (tensor := reference()) is not None:
                    self.verify()
                    _become_real(tensor)
        self.versions = []

    def verify(self) -> None:
        if any(operand._version != version for operand, version in self.versions):
            raise RuntimeError(
                "hf.patch: the model writes to its head's weights before it reads its logits. "
                'Call lk.hf.patch(model, logits="always").'
            )

    def _new(self, formula: Formula, compute: Callable[[], Tensor]) -> Tensor:
        recipe = Recipe(formula, compute)
        tensor: LazyLogits = _Lazy.apply(recipe.formula, *formula[:3])
        tensor.recipe, tensor.group = recipe, self
        self.tensors.append(weakref.ref(tensor))
        return tensor


class LazyLogits(Tensor):
    recipe: Recipe
    group: LazyTensors
    # When a tensor turns real, another object takes over its old, empty contents. Autograd may have
    # saved those, so that object points to the real tensor.
    successor: Tensor | None = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __getattribute__(self, name: str) -> Any:
        """Keeps the compiler out of the methods, some of which crash that of torch 2.10."""
        return super().__getattribute__(name)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in METADATA:
            args, kwargs = _with_real_logits(func, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass() if func in METADATA else nullcontext():
            return func(*args, **(kwargs or {}))

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached only by code that bypasses __torch_function__, such as TorchScript."""
        with torch.overrides.enable_reentrant_dispatch():
            args, kwargs = _with_real_logits(func, (args, kwargs))
        return func(*args, **(kwargs or {}))


class _Lazy(torch.autograd.Function):
    """Gives lazy logits a history, since an autograd.Function links to it before it reads them."""

    @staticmethod
    def forward(ctx: Any, formula: list[Formula], hidden: Tensor, *_: Tensor | None) -> Tensor:
        ctx.formula = formula
        return Tensor._make_wrapper_subclass(
            LazyLogits, formula[0].shape(), dtype=formula[0].dtype, device=hidden.device
        )

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        formula, needed = ctx.formula[0], ctx.needs_input_grad[1:]
        with torch.enable_grad():
            # Aliases keep a tied weight's gradient through the hidden states out of this one.
            operands = [None if one is None else one.view_as(one) for one in formula[:3]]
            logits = Formula(*operands, *formula[3:]).compute()  # type: ignore[arg-type]
        inputs: Any = [one for one, wanted in zip(operands, needed, strict=True) if wanted]
        grads = iter(
            torch.autograd.grad(logits, inputs, upstream, create_graph=torch.is_grad_enabled())
        )
        return None, *(next(grads) if wanted else None for wanted in needed)


def _with_real_logits(func: object, arguments: object) -> Any:
    def real(lazy: LazyLogits) -> Tensor:
        if lazy.successor is not None:
            return lazy.successor
        lazy.group.call.note_use(func)
        lazy.group.make_real()
        return lazy

    return tree_map_only(LazyLogits, real, arguments)


def _become_real(tensor: Any) -> None:
    # Torch function modes are off, since they saw these operations when the model asked for them.
    with torch._C.DisableTorchFunction():
        real = tensor.recipe.compute()
        if weakref.getweakrefcount(real):
            real = real.view_as(real)  # The step returned its input, which keeps its own object.
    del tensor.recipe, tensor.group
    torch._C._swap_tensor_impl(tensor, real)
    tensor.__class__, real.__class__ = type(real), LazyLogits
    real.successor = tensor
