"""torch.library.opcheck on every registered operator, with the arguments of real calls."""

import collections
import importlib
import pkgutil

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import logitkit as lk
import logitkit._torch
from logitkit._sample import NEXT_IN_GENERATE, draw_arguments
from operator_calls import OPERATORS, Batch, gradients, random_batch

# These reach operators, and outputs of them, that the calls of OPERATORS leave out.
MORE_CALLS = [
    lambda b: lk.cross_entropy(b.logits, b.logits.softmax(-1), reduction="none", softcap=9.0),
    lambda b: lk.linear_cross_entropy(
        b.hidden, b.head, b.classes, linear_bias=b.head[:, 0], reduction="none"
    ),
    lambda b: lk.linear_cross_entropy(b.hidden, b.head, b.logits),
    lambda b: lk.linear_token_logprobs(b.hidden, b.head, b.classes, entropy=True),
    lambda b: lk.linear_divergence(b.hidden, b.head, b.hidden, -b.head, reduction="none"),
    lambda b: NEXT_IN_GENERATE.entry()(
        b.logits,
        **draw_arguments(
            "hf.generate", b.logits, 1, 0, "raise", {"temperature": 1.0, "logit_bias": None}
        ),
    ),
    lambda b: lk.index(b.logits, b.mask),
    lambda b: lk.Sampler(seed=1).sample_with_logprobs(b.logits),
    lambda b: lk.cross_entropy_with_grad(b.logits, b.classes, out=torch.empty_like(b.logits)),
]


def registered_operators():
    for module in pkgutil.walk_packages(logitkit._torch.__path__, "logitkit._torch."):
        importlib.import_module(module.name)
    names = [name.partition("::") for name in torch._C._dispatch_get_all_op_names()]
    return sorted(name for namespace, _, name in names if namespace == "logitkit")


class Recorder(TorchDispatchMode):
    """Keeps a copy of the arguments of each call that passes torch's dispatcher."""

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name = operator.name().removeprefix("logitkit::")
        # An operator that computes gradients cannot be differentiated itself.
        differentiable = not name.endswith(("_backward", "_with_grad"))

        def copy(tensor):
            return tensor.detach().clone().requires_grad_(differentiable and tensor.requires_grad)

        self.calls[name].append(tree_map_only(torch.Tensor, copy, arguments))
        return operator(*arguments, **(keywords or {}))


def recorded_calls(batch):
    with Recorder() as recorder:
        for call in [operator.call for operator in OPERATORS.values()] + MORE_CALLS:
            gradients(call(batch), batch)
    return recorder.calls


@pytest.fixture(scope="module")
def row_major_float32():
    return recorded_calls(random_batch(5, 40).as_kind("autograd"))


@pytest.fixture(scope="module")
def column_major_bfloat16():
    def converted(tensor):
        tensor = tensor.t().contiguous().t()
        return tensor.bfloat16().requires_grad_() if tensor.is_floating_point() else tensor

    return recorded_calls(Batch(*map(converted, random_batch(5, 12).as_kind("tensor"))))


def samples(operator, calls):
    """Only torch.compile calls NAME_changing_floats: it is NAME with a tensor for each float."""
    name = operator.name().removeprefix("logitkit::").removesuffix("_changing_floats")
    assert calls[name], f"No call reaches {operator.name()}. Add one to MORE_CALLS."
    takes_tensor = ["Tensor" in str(argument.type) for argument in operator._schema.arguments]
    return [
        tuple(
            torch.tensor(value, dtype=torch.float64)
            if is_tensor and isinstance(value, (int, float))
            else value
            for value, is_tensor in zip(arguments, takes_tensor, strict=True)
        )
        for arguments in calls[name]
    ]


@pytest.mark.parametrize("name", registered_operators())
def test_the_operator_passes_torchs_own_checks(name, row_major_float32, column_major_bfloat16):
    operator = getattr(torch.ops.logitkit, name).default
    for arguments in samples(operator, row_major_float32):
        torch.library.opcheck(operator, arguments)
    # Strides and dtypes matter to the fake implementation, and tracing again would be slow.
    for arguments in samples(operator, column_major_bfloat16):
        torch.library.opcheck(operator, arguments, test_utils="test_faketensor")
