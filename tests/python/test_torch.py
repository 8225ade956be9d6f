"""Where an operator that is not torch's own goes wrong inside torch."""

import copy
import math

import pytest
import torch
from torch.nn import functional

import logitkit as lk
from operator_calls import OPERATORS, assert_same, parts, random_batch


@pytest.fixture(params=[5, 300], ids=["narrow", "wide"])
def batch(request, device):
    logits = torch.randn(6, request.param, device=device, requires_grad=True)
    return logits, torch.tensor([1, 0, -100, 4, 2, 3], device=device)


def gradient(loss, logits, **keywords):
    return torch.autograd.grad(loss, logits, **keywords)[0]


def reference_gradient(logits, target):
    return gradient(functional.cross_entropy(logits, target), logits)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_compiles_and_still_checks_ids(batch, dynamic):
    logits, target = batch

    @torch.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    def step(logits, target, count):
        return 2 * lk.cross_entropy(logits, target, normalizer=count)

    for _ in range(2):
        actual = gradient(step(logits, target, 10), logits)
        torch.testing.assert_close(actual, reference_gradient(logits, target))
    with pytest.raises(IndexError, match=r"target\[2\] is -99"):
        step(logits, target + 1, 10)


def test_inductor_keeps_the_check_and_the_call_in_place(device):
    @torch.compile(fullgraph=True)
    def step(logits, target):
        lk.check_indices(target, 3)
        return lk.cross_entropy_with_grad(logits, target, out=logits)[0]

    logits = torch.zeros(2, 4, device=device)
    assert step(logits, torch.tensor([0, 1], device=device)).item() == pytest.approx(math.log(4))
    assert logits[0].tolist() == [-0.375, 0.125, 0.125, 0.125]
    with pytest.raises(IndexError, match="check_indices"):
        step(logits, torch.tensor([0, 3], device=device))


def test_backward_may_be_batched_and_its_saved_tensors_moved(device):
    logits = torch.randn(4, 40, device=device)
    target = torch.tensor([1, 0, 3, 2], device=device)

    def jacobian(loss):
        return torch.autograd.functional.jacobian(
            lambda x: loss(x, target, reduction="none"), logits, vectorize=True
        )

    expected = jacobian(functional.cross_entropy)
    torch.testing.assert_close(jacobian(lk.cross_entropy), expected)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.t().contiguous(), torch.t):
        torch.testing.assert_close(jacobian(lk.cross_entropy), expected)


def test_under_autocast_the_loss_is_float32(batch, device):
    logits, target = batch
    with torch.autocast(device, torch.bfloat16):
        half = logits @ torch.eye(logits.shape[1], device=device)
        loss = lk.cross_entropy(half, target)
        torch.testing.assert_close(loss, functional.cross_entropy(half.float(), target))
    assert gradient(loss, half).dtype == torch.bfloat16
    assert lk.cross_entropy(half, target).dtype == torch.bfloat16


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_may_be_changed_in_place(batch, reduction):
    logits, target = batch
    loss = lk.cross_entropy(logits, target, reduction=reduction)
    assert loss._base is None
    loss *= 3
    expected = 3 * functional.cross_entropy(logits, target, reduction=reduction)
    torch.testing.assert_close(gradient(loss.sum(), logits), gradient(expected.sum(), logits))


def test_backward_runs_twice_and_leaves_the_logits(batch):
    logits, target = batch
    before = logits.detach().clone()
    loss = lk.cross_entropy(logits, target)
    assert torch.equal(gradient(loss, logits, retain_graph=True), gradient(loss, logits))
    assert torch.equal(logits, before)


@pytest.mark.parametrize("detach", [False, True])
def test_writing_into_a_tensor_tells_autograd(batch, detach):
    leaf, target = batch
    logits = leaf.exp()  # Its backward reads its result.
    out = logits.detach() if detach else logits
    lk.cross_entropy_with_grad(out, target, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logits.sum().backward()


def test_a_float16_gradient_is_rounded_after_the_loss_scale(device):
    logits = torch.zeros(8192, 4096, dtype=torch.float16, device=device, requires_grad=True)
    target = torch.zeros(8192, dtype=torch.int64, device=device)
    loss = lk.cross_entropy(logits, target, out_dtype=torch.float32)
    # Before scaling each of these is 2^-25, which rounds to zero.
    assert (gradient(loss * 1024, logits)[:, 1:] == 2**-15).all()


def test_the_normalizer_may_be_a_tensor_on_the_device_or_the_cpu(batch):
    logits, target = batch
    for count in (target >= 0).sum(), torch.tensor([5.0]):
        loss = lk.cross_entropy(logits, target, normalizer=count)
        torch.testing.assert_close(gradient(loss, logits), reference_gradient(logits, target))


def test_what_is_not_differentiated_is_refused(batch):
    logits, target = batch
    with pytest.raises(lk.ValueError, match="weight requires a gradient"):
        lk.cross_entropy(logits, target, torch.ones_like(logits[0], requires_grad=True))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(lk.ValueError, match="forward-mode"):
        dual = torch.autograd.forward_ad.make_dual(logits.detach(), logits.detach())
        lk.cross_entropy_with_grad(dual, target, out=dual)


def test_a_lazily_negated_tensor_is_read_with_its_sign(batch):
    logits, target = batch
    negated = torch.complex(logits.detach(), logits.detach()).conj().imag
    assert negated.is_neg()
    expected = functional.cross_entropy(-logits.detach(), target)
    torch.testing.assert_close(lk.cross_entropy(negated, target), expected)
    torch.testing.assert_close(lk.cross_entropy_with_grad(negated, target)[0], expected)


def test_inference_mode_works_also_in_place(batch):
    with torch.inference_mode():
        logits = batch[0].clone()
        loss, _ = lk.cross_entropy_with_grad(logits, batch[1], out=logits)
    torch.testing.assert_close(loss, functional.cross_entropy(*batch))


def test_a_deferred_error_is_raised_once_and_not_by_backward(batch):
    logits, target = batch
    with lk.deferred_checks():
        loss = lk.cross_entropy(logits, target.abs() * 1000)
    with pytest.raises(IndexError, match=r"target\[0\] is 1000"):
        lk.check()
    assert loss.isnan()
    assert gradient(loss, logits)[0].isnan().all()
    lk.check()


def test_the_module_takes_the_place_of_torchs(batch, device):
    logits, target = batch
    keywords = {"weight": torch.rand(logits.shape[1]), "label_smoothing": 0.1, "reduction": "sum"}
    theirs = torch.nn.CrossEntropyLoss(**keywords).to(device)
    ours = copy.deepcopy(lk.nn.CrossEntropyLoss(**keywords)).to(device)
    assert isinstance(ours, torch.nn.CrossEntropyLoss)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(logits, target), theirs(logits, target))
    torch.testing.assert_close(
        lk.nn.CrossEntropyLoss(dim=-1, softcap=2.0)(logits[None], target[None], normalizer=5),
        functional.cross_entropy(2 * torch.tanh(logits / 2), target),
    )


def at_an_odd_byte(plain):
    memory = bytearray(b"0" + plain.detach().numpy().tobytes())
    mapped = torch.frombuffer(memory, dtype=plain.dtype, offset=1).view(plain.shape)
    assert mapped.data_ptr() % 4
    return mapped


@pytest.mark.parametrize("width", [1, 3, 200])
def test_a_tensor_that_is_mapped_at_an_odd_byte_is_read(width):
    plain = torch.randn(4, width)
    mapped = at_an_odd_byte(plain)
    ids = torch.tensor([0, 0, 0, 0])
    for call in (
        lambda x: lk.embedding([3, 1], x),
        lambda x: lk.gather(x, 1, ids[:, None]),
        lambda x: lk.cross_entropy(x, ids),
        lambda x: lk.softmax(x),
        lambda x: lk.sample(x, seed=1, step=0),
    ):
        assert torch.equal(call(mapped), call(plain))


def test_a_compiled_call_reads_a_tensor_at_an_odd_byte():
    plain = torch.randn(4, 5)
    compiled = torch.compile(lk.softmax, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(at_an_odd_byte(plain)), lk.softmax(plain))


def test_every_backward_reads_an_upstream_at_an_odd_byte(lone_rank):
    batch = random_batch(3, 8).as_kind("autograd")
    shard = {"vocab_start": 0, "vocab_size": 8, "reduction": "none"}
    found = [(name, operator.call(batch)) for name, operator in OPERATORS.items()]
    head = batch.hidden, batch.head, batch.classes
    found += [
        ("linear_cross_entropy", lk.linear_cross_entropy(*head, reduction="none")),
        (
            "linear_cross_entropy",
            lk.distributed.vocab_parallel_linear_cross_entropy(*head, **shard),
        ),
        (
            "cross_entropy",
            lk.distributed.vocab_parallel_cross_entropy(batch.logits, batch.classes, **shard),
        ),
    ]
    differentiated = 0
    for name, result in found:
        outputs = [part for part in parts(result) if getattr(part, "requires_grad", False)]
        if outputs:
            actual, expected = (
                parts(torch.autograd.grad(outputs, batch[:3], upstream, True, allow_unused=True))
                for upstream in (list(map(at_an_odd_byte, outputs)), outputs)
            )
            assert_same(name, actual, expected)
            differentiated += 1
    assert differentiated == 23


def test_an_upstream_of_lazy_zeros_gives_zeros(batch):
    loss = lk.cross_entropy(*batch, reduction="none")
    assert not gradient(loss.sgn().sum(), batch[0]).any()


def test_a_list_of_whole_weights_compiles(device):
    def loss(logits):
        return lk.cross_entropy(logits, [1], [1, 3], reduction="sum")

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    assert compiled(torch.zeros(1, 2, device=device)).item() == pytest.approx(3 * math.log(2))
