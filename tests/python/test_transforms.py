"""torch.func, forward mode, double backward and torch.export, for every differentiable operator."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import hessian, jacobian
from torch.testing import assert_close

import logitkit as lk
from child_process import run_python
from logitkit._definition import PUBLIC
from operator_calls import parts

INF, NAN = math.inf, math.nan
ROWS, WIDTH = 3, 5
CLASSES = torch.tensor([2, -100, 0])
LISTS = torch.tensor([[2, 2, -100], [-100, -100, -100], [0, 4, 1]])
SUPPORT = torch.tensor([[2, 3, 3, -100], [1, 0, -100, -100], [4, 0, 1, 2]])
PICKS = torch.tensor([[2, 0], [1, 1], [0, 2]], dtype=torch.int16)
KEPT = torch.tensor([True, False, True])
WEIGHTS = torch.linspace(0.5, 2, WIDTH)
TABLE = torch.arange(WIDTH * WIDTH, dtype=torch.float64).sin().view(WIDTH, WIDTH)
MAP = {"logit_scale": 0.7, "softcap": 3.0}
LOSS = {"weight": WEIGHTS, "label_smoothing": 0.1, "z_loss": 0.01, **MAP}


def head(x):
    """A weight and a bias that depend on the rows that are read, so that they have gradients."""
    return TABLE.to(x.dtype) + x[0], x[2].flip(0)


def linear(function, x, *arguments, **keywords):
    weight, bias = head(x)
    return function(x, weight, *arguments, linear_bias=bias, **keywords)


def linear_divergence(x, **keywords):
    (weight, bias), teacher = head(x), TABLE.to(x.dtype)
    return lk.linear_divergence(
        x, weight, teacher[:3, :2], teacher[:, 1:3], student_bias=bias, mask=KEPT, **keywords
    )


def divergence(x, **keywords):
    return lk.divergence(x, TABLE[:ROWS], mask=KEPT, temperature=1.5, **keywords)


@dataclasses.dataclass(frozen=True)
class Case:
    call: Callable[[torch.Tensor], Any]  # Takes a tensor of shape (ROWS, WIDTH).
    skips_row: bool = False  # Whether row 1 is not read.

    def __call__(self, x):
        """The differentiable results, as one vector."""
        return torch.cat([y.flatten() for y in parts(self.call(x)) if y.is_floating_point()])

    def objective(self, x):
        y = self(x)
        return (y * torch.linspace(1, 2, len(y))).sum()

    def curved(self, x):
        return self(x).sin().sum()


# The first word of a name is the operator.
CASES = {
    "cross_entropy": Case(lambda x: lk.cross_entropy(x, CLASSES), True),
    "cross_entropy options": Case(lambda x: lk.cross_entropy(x, CLASSES, **LOSS), True),
    "cross_entropy normalizer": Case(
        lambda x: lk.cross_entropy(x.T, CLASSES, dim=0, normalizer=7, logit_scale=2.0), True
    ),
    "cross_entropy probabilities": Case(lambda x: lk.cross_entropy(x, x.sigmoid(), **LOSS)),
    "cross_entropy one row": Case(lambda x: lk.cross_entropy(x[0], CLASSES[0]), True),
    "cross_entropy_loss": Case(lambda x: lk.cross_entropy_loss(x, CLASSES, "none"), True),
    "linear_cross_entropy": Case(
        lambda x: linear(lk.linear_cross_entropy, x, CLASSES, return_stats=True, **LOSS)[0], True
    ),
    "cross_entropy_of_head": Case(lambda x: linear(lk.linear_cross_entropy, x, x.sigmoid())),
    "cross_entropy_of_head with more axes": Case(
        lambda x: lk.linear_cross_entropy(x, torch.stack([head(x)[0]] * 3, 1), LISTS), True
    ),
    "token_logprobs": Case(lambda x: lk.token_logprobs(x, CLASSES, entropy=True), True),
    "token_logprobs lists": Case(
        lambda x: lk.token_logprobs(x, LISTS, return_stats=True, temperature=0.8, **MAP), True
    ),
    "token_logprobs support": Case(
        lambda x: lk.token_logprobs(x, LISTS, support=SUPPORT, return_stats=True, temperature=2),
        True,
    ),
    "linear_token_logprobs": Case(
        lambda x: linear(lk.linear_token_logprobs, x, LISTS, support=SUPPORT, return_stats=True),
        True,
    ),
    "divergence": Case(lambda x: divergence(x, reduction="none"), True),
    "divergence reverse": Case(lambda x: divergence(x, beta=1, vocab_size=4), True),
    "divergence mixed": Case(lambda x: divergence(x, beta=0.3, normalizer=torch.tensor([4])), True),
    "linear_divergence": Case(
        lambda x: linear_divergence(
            x, beta=0.5, student_softcap=3.0, teacher_logit_scale=2.0, entropy=True
        )[0],
        True,
    ),
    "softmax": Case(lambda x: lk.softmax(x, 0)),
    "log_softmax": Case(lambda x: lk.log_softmax(x)),
    "logsumexp": Case(lambda x: lk.logsumexp(x, 1, True)),
    "logsumexp of two axes": Case(lambda x: lk.logsumexp(x, (1, 0))),
    "max": Case(lambda x: lk.max(x, -2)),
    "max of all": Case(lambda x: lk.max(x)),
    "min": Case(lambda x: lk.min(x, 1, True)),
    "topk": Case(lambda x: lk.topk(x, 2)),
    "topk smallest": Case(lambda x: lk.topk(x, 2, 0, False)),
    "embedding": Case(lambda x: lk.embedding(PICKS, x)),
    "index_select": Case(lambda x: lk.index_select(x, 1, PICKS[:, 0])),
    "gather": Case(lambda x: lk.gather(x, 1, PICKS)),
    "index": Case(lambda x: lk.index(x, PICKS - 2)),
    "index by mask": Case(lambda x: lk.index(x, KEPT), True),
    "masked_select": Case(lambda x: lk.masked_select(x, KEPT[:, None]), True),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@pytest.fixture
def x():
    return torch.randn(ROWS, WIDTH, dtype=torch.float64)


def kernel_gradient(objective, x, **keywords):
    leaf = x.detach().requires_grad_()
    return torch.autograd.grad(objective(leaf), leaf, **keywords)[0]


def test_every_differentiable_operator_has_a_case():
    differentiable = {definition.name for definition in PUBLIC if definition.gradients}
    assert {name.split()[0] for name in CASES} == differentiable


@every_case
def test_first_derivatives_are_the_kernels(case, x):
    expected, tangent = jacobian(case, x), torch.randn_like(x)
    assert_close(func.jacrev(case)(x), expected)
    assert_close(func.jacfwd(case)(x), expected)
    value, derivative = func.jvp(case, (x,), (tangent,))
    assert torch.equal(value, case(x))
    assert_close(derivative, (expected * tangent).sum((1, 2)))
    with forward_ad.dual_level(), torch.no_grad():
        dual = case(forward_ad.make_dual(x, tangent))
        assert_close(forward_ad.unpack_dual(dual).tangent, derivative)


@every_case
def test_second_derivatives_agree_with_finite_differences(case, x):
    direction, step = torch.randn_like(x), 1e-6
    ahead, behind = (kernel_gradient(case.curved, x + s * direction) for s in (step, -step))
    by_autograd = hessian(case.curved, x)
    expected = (ahead - behind) / (2 * step)
    assert_close((by_autograd * direction).sum((2, 3)), expected, atol=1e-6, rtol=1e-6)
    assert_close(func.hessian(case.curved)(x), by_autograd)
    assert_close(hessian(case.curved, x, vectorize=True), by_autograd)
    recorded = kernel_gradient(case.curved, x, create_graph=True)
    assert_close(recorded, kernel_gradient(case.curved, x), atol=1e-14, rtol=1e-14)


@every_case
def test_vmap_gives_each_example_its_own_result_and_gradient(case):
    batch = torch.randn(2, ROWS, WIDTH, dtype=torch.float64)
    expected = torch.stack([kernel_gradient(case.objective, x) for x in batch])
    assert_close(func.vmap(func.grad(case.objective))(batch), expected)
    assert_close(kernel_gradient(lambda x: func.vmap(case.objective)(x).sum(), batch), expected)
    with torch.no_grad():
        assert_close(func.vmap(case, 2)(batch.permute(1, 2, 0)), torch.stack([*map(case, batch)]))


@every_case
def test_a_backward_pass_may_itself_be_transformed(case, x):
    y = case(x.requires_grad_())
    upstream, tangent = torch.randn_like(y), torch.randn_like(y)

    def backward(upstream):
        return torch.autograd.grad(y, x, upstream, retain_graph=True)[0]

    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(backward(forward_ad.make_dual(upstream, tangent))).tangent
    assert_close(found, backward(tangent))
    assert_close(func.vmap(backward)(torch.stack([upstream, tangent]))[1], found)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.skips_row])
def test_a_row_that_is_not_read_may_hold_nan(name, x):
    case, spoiled = CASES[name], x.clone()
    spoiled[1] = NAN
    for derivative in func.jacrev(case), func.jacfwd(case), lambda x: hessian(case.curved, x):
        assert_close(derivative(spoiled), derivative(x))


def special_rows(dtype):
    rows = [[0, 1, -INF], [-INF, 0, 1], [20, 0, 1], [1e6 + 1, 1e6, 1e6], [3e38, -3e38, 0]]
    return torch.tensor([*rows, [0, INF, 1], [1, NAN, 0], [-INF] * 3], dtype=dtype)


TEACHER = torch.tensor([1.0, 0.0, -INF])
OF_A_ROW = {
    "cross_entropy": lambda x: lk.cross_entropy(x, 0),
    "capped": lambda x: lk.cross_entropy(x, 0, softcap=30.0, z_loss=0.1),
    "scaled": lambda x: lk.cross_entropy(x, 1, logit_scale=0.25),
    "smoothed": lambda x: lk.cross_entropy(x, 1, label_smoothing=0.25),
    "probabilities": lambda x: lk.cross_entropy(x, [0.25, 0.75, 0]),
    "ignored": lambda x: lk.cross_entropy(x, -100),
    "logprob": lambda x: lk.token_logprobs(x, 0),
    "entropy": lambda x: lk.token_logprobs(x, 0, entropy=True)[1],
    "squares": lambda x: lk.token_logprobs(x, 0, return_stats=True)[1].log_sum_sq_probs,
    "support": lambda x: lk.token_logprobs(x, 0, support=[0, 1]),
    "outside the support": lambda x: lk.token_logprobs(x, 2, support=[0, 1]),
    "forward KL": lambda x: lk.divergence(x, TEACHER),
    "reverse KL": lambda x: lk.divergence(x, TEACHER.clamp(min=-300), beta=1),
    "JSD": lambda x: lk.divergence(x, TEACHER, beta=0.5),
    "softmax": lambda x: lk.softmax(x)[1],
    "log_softmax": lambda x: lk.log_softmax(x)[0],
    "logsumexp": lambda x: lk.logsumexp(x),
    "max": lambda x: lk.max(x, 0).values,
    "gather": lambda x: lk.gather(x, 0, [2])[0],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OF_A_ROW)
def test_infinities_nan_and_extreme_rows_keep_their_meaning(name, dtype):
    call, rtol = OF_A_ROW[name], 1e-4 if dtype == torch.float32 else 2**-6
    for row in special_rows(dtype):
        grad, value = func.grad_and_value(call)(row)
        assert_close(value, call(row), rtol=0, atol=0, equal_nan=True)
        expected = kernel_gradient(call, row)
        assert_close(grad, expected, rtol=rtol, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in OF_A_ROW if name != "outside the support"])
def test_a_masked_class_has_no_second_derivatives(name):
    call, row = OF_A_ROW[name], torch.tensor([0.5, 1, -INF], dtype=torch.float64)
    for found in hessian(call, row), func.hessian(call)(row):
        assert found.isfinite().all()
        assert not found[2].any() and not found[:, 2].any()


def test_a_confident_row_keeps_its_tiny_gradient():
    grad = func.grad(lambda x: lk.cross_entropy(x, 0))(torch.tensor([20.0, 0.0]))
    assert grad.tolist() == pytest.approx([-2.0611536e-9, 2.0611536e-9], rel=1e-5, abs=0)


def test_vmap_takes_batched_ids_and_names_a_bad_one(x):
    per_example = func.vmap(func.grad(lk.cross_entropy))
    expected = kernel_gradient(lambda x: lk.cross_entropy(x, CLASSES, reduction="sum"), x)
    assert_close(per_example(x, CLASSES), expected)
    assert per_example(x[:0], CLASSES[:0]).shape == (0, WIDTH)
    lookup = func.vmap(lk.embedding, (0, None))
    assert torch.equal(lookup(PICKS, x), x[PICKS.long()])
    assert torch.equal(lookup(PICKS, x.long()), x.long()[PICKS.long()])
    assert torch.equal(func.vmap(lk.argmax)(x), x.argmax(1))
    with pytest.raises(lk.IndexError, match="cross_entropy: target is -99"):
        per_example(x, CLASSES + 1)
    with pytest.raises(lk.IndexError, match=r"embedding: input\[0\] is 3"):
        lookup(PICKS + 1, x)
    with pytest.raises(lk.IndexError, match=r"check_indices: ids\[0\] is 2"):
        func.vmap(lambda ids: lk.check_indices(ids, 2) or ids)(PICKS)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: lk.cross_entropy(x, [0, 9, 1], reduction="sum"),
        lambda x: lk.token_logprobs(x, [0, 1, 1], support=[[0], [9], [1]]).sum(),
        lambda x: lk.embedding([0, 9], x).sum(),
        lambda x: lk.gather(x, 1, [[0], [9], [1]]).sum(),
        lambda x: lk.index(x, [-9, 1]).sum(),
        lambda x: lk.index(x[:0], [9]).sum(),
        lambda x: lk.embedding([9], x[:0]).sum(),
        lambda x: lk.embedding([9], x[:0], max_norm=1, sparse=True).sum(),
        lambda x: lk.gather(x[:0], 0, [[9]]).sum(),
        lambda x: lk.gather(x[:0], 0, [[9]], sparse_grad=True).sum(),
    ],
)
def test_a_deferred_bad_id_never_reaches_torch(call, x):
    found = []
    for gradient in func.grad(call), lambda x: kernel_gradient(call, x):
        with lk.deferred_checks():
            found.append(gradient(x))
        with pytest.raises(lk.IndexError, match="9"):
            lk.check()
    assert_close(*found, equal_nan=True)


def test_the_teacher_has_no_derivative(x):
    for derivative in func.jacrev, func.jacfwd:
        assert not derivative(lambda teacher: lk.divergence(x.sin(), teacher))(x).any()


def test_a_tangent_of_an_option_is_refused(x):
    one = torch.ones(())
    with pytest.raises(lk.ValueError, match="token_logprobs: temperature has a tangent"):
        func.jvp(lambda value: lk.token_logprobs(x, CLASSES, temperature=value), (one,), (one,))
    with forward_ad.dual_level(), pytest.raises(lk.ValueError, match="logit_scale has a tangent"):
        lk.cross_entropy(x, CLASSES, logit_scale=forward_ad.make_dual(one, one))


def test_third_derivatives_exist(x):
    def gradient(x):
        return torch.autograd.grad(lk.cross_entropy(x, CLASSES), x, create_graph=True)[0]

    assert torch.autograd.gradgradcheck(gradient, x.requires_grad_(), fast_mode=True)


def test_double_backward_works_under_hooks_on_saved_tensors(x):
    case = CASES["linear_cross_entropy"]
    with torch.autograd.graph.save_on_cpu():
        found = hessian(case.curved, x)
    assert_close(found, hessian(case.curved, x))


def test_a_complex_table_is_differentiated(x):
    table = torch.complex(x, x.cos())
    for name in "embedding", "gather", "index":

        def objective(table, name=name):
            return (CASES[name].call(table) * (1 + 2j)).sin().abs().sum()

        assert_close(func.grad(objective)(table), kernel_gradient(objective, table))


def test_a_transformed_head_follows_autocast(x):
    def loss(x):
        with torch.autocast("cpu", torch.bfloat16):
            return lk.linear_cross_entropy(x, TABLE.float(), CLASSES)

    grad, value = func.grad_and_value(loss)(x.float())
    assert torch.equal(value, loss(x.float()))
    assert_close(grad, kernel_gradient(loss, x.float()), atol=2**-8, rtol=2**-6)


def test_a_transformed_call_compiles_and_still_checks_ids(x):
    per_example = func.vmap(func.grad(lambda x, ids: lk.cross_entropy(x, ids)))
    compiled = torch.compile(per_example, fullgraph=True, backend="aot_eager")
    assert_close(compiled(x, CLASSES), per_example(x, CLASSES))
    with pytest.raises(lk.IndexError, match="target is -99"):
        compiled(x, CLASSES + 1)


class AllCases(torch.nn.Module):
    def forward(self, x):
        return [case(x) for case in CASES.values()]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_the_same_results_and_gradients(strict, x):
    program = torch.export.export(AllCases(), (x.requires_grad_(),), strict=strict)
    other = torch.randn_like(x, requires_grad=True)
    for found, expected in zip(program.module()(other), AllCases()(other), strict=True):
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(y.sin().sum(), other) for y in (found, expected)))


def test_an_exported_program_may_be_transformed(x):
    program, tangent = torch.export.export(AllCases(), (x,)).module(), torch.randn_like(x)

    def derivatives(module):
        def objective(x):
            return torch.cat(module(x)).sin().sum()

        with forward_ad.dual_level():
            forward = forward_ad.unpack_dual(objective(forward_ad.make_dual(x, tangent))).tangent
        return (
            forward,
            func.jvp(module, (x,), (tangent,)),
            func.jvp(func.grad(objective), (x,), (tangent,)),
            func.vmap(func.grad(objective))(torch.stack([x, tangent])),
        )

    assert_close(derivatives(program), derivatives(AllCases()))


class TinyModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.loss = lk.nn.Embedding(7, 4), lk.nn.LinearCrossEntropyLoss(4, 7)

    def forward(self, ids):
        return self.loss(self.table(ids), ids)


def test_a_saved_program_takes_any_number_of_tokens_and_checks_their_ids(tmp_path):
    model, file = TinyModel(), tmp_path / "model.pt2"
    shapes = {"ids": {0: torch.export.Dim("tokens")}}
    torch.export.save(torch.export.export(model, (torch.arange(3),), dynamic_shapes=shapes), file)
    loaded = torch.export.load(file).module()
    assert_close(loaded(torch.arange(7)), model(torch.arange(7)))
    with pytest.raises(lk.IndexError, match=r"embedding: input\[7\] is 7"):
        loaded(torch.arange(8))
    load = f"import torch, logitkit.nn; torch.export.load({str(file)!r}).module()(torch.arange(5))"
    done = run_python(load)
    assert done.returncode == 0, done.stderr
