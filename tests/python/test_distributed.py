"""Sharded vocabularies on gloo processes, against one process with the whole vocabulary."""

import datetime
import functools
import itertools
import os
import sys
import traceback

import pytest
import torch
import torch.distributed as dist

import logitkit as lk

VOCABULARY = 101
CUTS = {2: [0, 64, VOCABULARY], 3: [0, 1, 70, VOCABULARY]}


class Rank:
    """One process's part. Each `check_` method is a test."""

    def __init__(self, rank, ranks, group, device):
        torch.manual_seed(0)
        self.rank, self.device = rank, device
        self.own = slice(*CUTS[ranks][rank : rank + 2])
        self.where = {"vocab_start": self.own.start, "vocab_size": VOCABULARY, "group": group}
        self.input, self.head, self.bias = (
            torch.randn(shape, dtype=torch.float64).to(device)
            for shape in [(3, 7, 8), (VOCABULARY, 8), (VOCABULARY,)]
        )
        self.logits = self.input @ self.head.T
        self.target = torch.randint(VOCABULARY, (3, 7)).to(device)
        self.target[0, :4] = torch.tensor([0, -100, 100, -100])

    def options(self):
        weight = 0.5 + torch.rand(VOCABULARY).to(self.device)
        extras = [
            {},
            {"label_smoothing": 0.1, "weight": weight},
            {"softcap": 4.0, "logit_scale": 0.5, "z_loss": 1e-3, "label_smoothing": 0.2},
        ]
        for reduction, extra in itertools.product(["mean", "sum", "none"], extras):
            yield {"reduction": reduction, **extra}
        yield {"normalizer": torch.tensor(40).to(self.device)}

    def loss(self, target=None, **keywords):
        return lk.distributed.vocab_parallel_cross_entropy(
            self.logits[..., self.own],
            self.target if target is None else target,
            **{**self.where, **keywords},
        )

    def fused_loss(self, target=None, **keywords):
        return lk.distributed.vocab_parallel_linear_cross_entropy(
            self.input,
            self.head[self.own],
            self.target if target is None else target,
            **{**self.where, **keywords},
        )

    def check_loss_and_gradient(self):
        for options, dtype in itertools.product(self.options(), [torch.float64, torch.bfloat16]):
            whole = self.logits.to(dtype, copy=True).requires_grad_()
            shard = whole.detach()[..., self.own].requires_grad_()
            expected = lk.cross_entropy(whole, self.target, dim=-1, **options)
            loss = lk.distributed.vocab_parallel_cross_entropy(
                shard, self.target, **self.where, **options
            )
            torch.testing.assert_close(loss, expected)
            torch.autograd.backward([loss, expected], [torch.randn_like(loss)] * 2)
            torch.testing.assert_close(shard.grad, whole.grad[..., self.own])

    def check_fused_loss_and_gradients(self):
        for options, budget in itertools.product(self.options(), [None, 8000]):
            whole = [x.clone().requires_grad_() for x in (self.input, self.head, self.bias)]
            parts = [self.input, self.head[self.own], self.bias[self.own]]
            input, head, bias = (x.clone().requires_grad_() for x in parts)
            logits = torch.nn.functional.linear(*whole)
            expected = lk.cross_entropy(logits, self.target, dim=-1, **options)
            loss = lk.distributed.vocab_parallel_linear_cross_entropy(
                input, head, self.target, linear_bias=bias, workspace_bytes=budget,
                **self.where, **options,
            )  # fmt: skip
            torch.testing.assert_close(loss, expected)
            torch.autograd.backward([loss, expected], [torch.randn_like(loss)] * 2)
            torch.testing.assert_close(
                [input.grad, head.grad, bias.grad],
                [whole[0].grad, whole[1].grad[self.own], whole[2].grad[self.own]],
            )

    def check_nothing_counted(self):
        for loss in self.loss, self.fused_loss:
            assert loss(torch.full_like(self.target, -100)).isnan()

    def check_only_statistics_and_the_hidden_gradient_travel(self):
        sent = []
        gather, reduce = dist.all_gather, dist.all_reduce
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(
                dist, "all_gather", lambda *a, **k: (sent.append(a[1].shape), gather(*a, **k))
            )
            patched.setattr(
                dist, "all_reduce", lambda *a, **k: (sent.append(a[0].shape), reduce(*a, **k))
            )
            self.logits.requires_grad_()
            self.loss().backward()
            self.input.requires_grad_()
            self.fused_loss().backward()
        assert sent == [(5,), (5, 21), (5,), (5, 19), (3, 7, 8)]

    def check_a_bad_label_raises_everywhere(self):
        bad = self.target.clone()
        bad[2, 5] = VOCABULARY
        for loss, everywhere in itertools.product([self.loss, self.fused_loss], [True, False]):
            with pytest.raises(lk.IndexError, match=r"target\[2, 5\] is 101") as caught:
                loss(bad if everywhere or self.rank == 1 else self.target)
            assert (caught.value.position, caught.value.bound) == ((2, 5), VOCABULARY)
            assert ("rank 1" in str(caught.value)) == (not everywhere and self.rank != 1)
            assert loss().isfinite()

    def check_a_deferred_bad_label_raises_everywhere(self):
        self.target[2, 5] = -1
        for loss in self.loss, self.fused_loss:
            with lk.deferred_checks():
                assert loss().isnan()
            with pytest.raises(lk.IndexError, match=r"target\[2, 5\] is -1"):
                lk.check()

    def check_one_ranks_mistake_raises_everywhere(self):
        mistakes = [
            ({"label_smoothing": 2.0}, lk.ValueError, "label_smoothing is 2"),
            ({"ignore_index": "none"}, lk.TypeError, "ignore_index"),
            ({"reduction": "sum"}, lk.ValueError, "options must be the same"),
            ({"vocab_start": 0}, lk.ValueError, r"cover \[0, 101\) exactly once"),
            ({"vocab_start": 100}, lk.ValueError, "do not fit in a vocab_size of 101"),
            ({"target": self.target.flip(1)}, lk.ValueError, "target must be the same"),
            ({"target": torch.full_like(self.target, -100)}, lk.ValueError, "must be the same"),
        ]
        for loss, (keywords, kind, words) in itertools.product(
            [self.loss, self.fused_loss], mistakes
        ):
            with pytest.raises(kind, match=words):
                loss(**(keywords if self.rank == 1 else {}))

    def check_the_loss_may_change_in_place(self):
        for leaf, call in (self.logits, self.loss), (self.input, self.fused_loss):
            leaf.requires_grad_()
            loss = call()
            loss *= 2
            (doubled,) = torch.autograd.grad(loss, leaf)
            torch.testing.assert_close(doubled, 2 * torch.autograd.grad(call(), leaf)[0])

    def pairs_of_functions(self):
        """Each sharded loss and its whole one, as functions of the same whole tensors."""
        options = {"label_smoothing": 0.1, "softcap": 4.0}

        def sharded(input, head, target):
            return lk.distributed.vocab_parallel_linear_cross_entropy(
                input, head[self.own], target, **self.where, **options
            )

        def of_shard(_, logits, target):
            return lk.distributed.vocab_parallel_cross_entropy(
                logits.mT[..., self.own], target, **self.where, **options
            )

        def of_logits(_, logits, target):
            return lk.cross_entropy(logits.mT, target, dim=-1, **options)

        yield sharded, functools.partial(lk.linear_cross_entropy, **options), self.head
        yield of_shard, of_logits, self.logits.mT

    def check_double_backward(self):
        def curvature(function, classes):
            leaves = [x.clone().requires_grad_() for x in (self.input, classes)]
            loss = function(*leaves, self.target)
            grads = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
            penalty = sum(grad.square().sum() for grad in grads)
            again = torch.autograd.grad(penalty, leaves, materialize_grads=True)
            return grads[0], again[0], again[1][..., self.own, :]

        for sharded, whole, classes in self.pairs_of_functions():
            torch.testing.assert_close(curvature(sharded, classes), curvature(whole, classes))

    def check_transforms(self):
        def transformed(function, classes):
            primals = self.input, classes
            loss = functools.partial(function, target=self.target)
            axes = 0, 0 if classes.dim() == 3 else None, 0
            grads = torch.func.vmap(torch.func.grad(function, (0, 1)), axes)(*primals, self.target)
            with torch.no_grad():
                losses = torch.func.vmap(function, axes)(*primals, self.target)
            jacobian = torch.func.jacrev(loss, 1)(*primals)
            tangent = torch.func.jvp(loss, primals, tuple(x.cos() for x in primals))
            return losses, tangent, grads[0], [x[..., self.own, :] for x in (grads[1], jacobian)]

        for sharded, whole, classes in self.pairs_of_functions():
            torch.testing.assert_close(transformed(sharded, classes), transformed(whole, classes))
            bad = self.target.clamp(min=101 if self.rank == 1 else -100)
            with pytest.raises(lk.IndexError, match="is 101"):
                torch.func.grad(sharded, 1)(self.input, classes, bad)


CHECKS = [name for name in vars(Rank) if name.startswith("check_")]


def serve(rank, folder, device):
    """Runs every check on all three processes, and then on a group of two of them."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", limit, world_size=3, rank=rank)
    pair = dist.new_group([1, 2], limit)
    outcomes = {}
    for ranks, group in [(3, None), (2, pair)][: 1 + (rank > 0)]:
        for name in CHECKS:
            try:
                getattr(Rank(dist.get_rank(group), ranks, group, device), name)()
                outcomes[ranks, name] = "passed"
            except BaseException:
                outcomes[ranks, name] = traceback.format_exc()
    torch.save(outcomes, f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(serve, (str(folder), device), nprocs=3)
    return [torch.load(folder / str(rank)) for rank in range(3)]


@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.parametrize("ranks", CUTS)
def test_on_every_rank(outcomes, ranks, name):
    for outcome in outcomes[-ranks:]:
        assert outcome[ranks, name] == "passed", outcome[ranks, name]


def test_a_missing_process_group_is_named():
    with pytest.raises(lk.ValueError, match="init_process_group"):
        lk.distributed.vocab_parallel_cross_entropy(torch.zeros(2), 0, vocab_start=0, vocab_size=2)
