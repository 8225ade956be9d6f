"""Patched models on two gloo processes, against the same distributed models without the patch."""

import datetime
import os
import sys
import traceback
import warnings

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import logitkit as lk
from tiny_models import examples, tiny


def ddp(model, _):
    return torch.nn.parallel.DistributedDataParallel(model)


def fsdp(model, mesh):
    fully_shard(model.model.layers[0], mesh=mesh)
    return fully_shard(model, mesh=mesh, reshard_after_forward=True)


def fsdp_with_the_head_and_norm_as_a_group(model, mesh):
    """As transformers and Accelerate shard a model."""
    fully_shard([model.model.norm, model.lm_head], mesh=mesh, reshard_after_forward=False)
    return fsdp(model, mesh)


def fsdp_with_a_head_that_is_freed(model, mesh):
    policy = MixedPrecisionPolicy(param_dtype=torch.float64)
    fully_shard(model.lm_head, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    return fsdp(model, mesh)


def torchs_tensor_parallelism(model, mesh):
    plan = {
        "model.embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, mesh, plan)


def transformers_tensor_parallelism(model, mesh):
    from transformers.distributed.tensor_parallel import apply_tensor_parallelism

    plan = dict.fromkeys(["lm_head", "lm_head.weight"], model.tp_plan["lm_head"])
    apply_tensor_parallelism(model, mesh, plan)
    return model


def compiled_tensor_parallelism(model, mesh):
    parallelize_module(model.lm_head, mesh, ColwiseParallel(output_layouts=Replicate()))
    return torch.compile(model, backend="eager")


def compiled_ddp(model, mesh):
    return torch.compile(ddp(model, mesh), backend="eager")


def compiled_fsdp(model, mesh):
    return torch.compile(fsdp_with_the_head_and_norm_as_a_group(model, mesh), backend="eager")


def tensor_parallelism_with_logits_in_use(model, mesh):
    plain = model.loss_function
    model.loss_function = lambda logits, **rest: plain(logits.clamp(max=2), **rest)
    return transformers_tensor_parallelism(model, mesh)


FUSED = [
    ddp,
    fsdp,
    fsdp_with_the_head_and_norm_as_a_group,
    fsdp_with_a_head_that_is_freed,
    torchs_tensor_parallelism,
    transformers_tensor_parallelism,
]
COMPILED = [compiled_ddp, compiled_fsdp, compiled_tensor_parallelism]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def train(model, batch):
    """Two steps of two accumulated batches, with an evaluation before each update."""
    losses = []
    for _ in range(2):
        for _ in range(2):
            losses.append(model(**batch, use_cache=False).loss)
            losses[-1].backward()
        with torch.no_grad():
            losses.append(model(**batch, use_cache=False).loss)
            model.state_dict()  # FSDP shows its shards again.
            for weight in model.parameters():
                weight -= 0.01 * weight.grad
        model.zero_grad()
    return losses, [whole(weight) for weight in model.parameters()]


def check(distribute, mesh, patch_first):
    share = 0 if "tensor" in distribute.__name__ else dist.get_rank()
    batch = {name: value[share::2] for name, value in examples(4).items()}
    model, original = tiny(), distribute(tiny(), mesh)
    if patch_first:
        lk.hf.patch(model)
    model = distribute(model, mesh)
    if not patch_first:
        assert lk.hf.patch(model).fused
    original = getattr(original, "_orig_mod", original)
    torch.testing.assert_close(train(model, batch), train(original, batch), rtol=1e-4, atol=1e-5)
    return lk.hf.last_report(model).reason


def serve(rank, folder, cases):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    limit = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", limit, world_size=2, rank=rank)
    mesh, reasons = dist.init_device_mesh("cpu", (2,)), {}
    for distribute, patch_first in cases:
        torch.compiler.reset()
        try:
            reasons[distribute.__name__, patch_first] = check(distribute, mesh, patch_first)
        except Exception:
            reasons[distribute.__name__, patch_first] = traceback.format_exc()
    torch.save(reasons, f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


def reasons_on_two_ranks(folder, cases):
    torch.multiprocessing.spawn(serve, (str(folder), cases), nprocs=2)
    first, second = (torch.load(folder / str(rank)) for rank in range(2))
    assert first == second and len(first) == len(cases), "\n".join(map(str, first.values()))
    return {case: reason for case, reason in first.items() if reason is not None}


def test_training_is_fused_and_unchanged_whether_the_patch_comes_first_or_last(tmp_path):
    cases = [(distribute, patch_first) for distribute in FUSED for patch_first in (True, False)]
    reasons = reasons_on_two_ranks(
        tmp_path, [*cases, (tensor_parallelism_with_logits_in_use, True)]
    )
    assert list(reasons.values()) == ["the model needs its logits for clamp"], "\n".join(
        reasons.values()
    )


@pytest.mark.large
def test_compiled_training_is_fused_and_unchanged(tmp_path):
    assert not reasons_on_two_ranks(tmp_path, [(distribute, True) for distribute in COMPILED])
