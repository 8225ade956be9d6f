"""Imports, and the choice of SIMD target and threads."""

import platform
from pathlib import Path

import numpy as np
import pytest
import torch

import logitkit as lk
from child_process import run_python


@pytest.fixture(scope="module")
def batch():
    random = np.random.default_rng(0)
    return random.standard_normal((300, 3000), np.float32), random.integers(3000, size=300)


def result_bytes(logits, target):
    return [np.asarray(part).tobytes() for part in lk.cross_entropy_with_grad(logits, target)]


def test_the_package_works_without_torch():
    done = run_python(
        "import sys; sys.modules['torch'] = None\n"
        "import logitkit as lk\n"
        "print(f'{lk.cross_entropy([0.0, 0.0], 1):.4f}')"
    )
    assert (done.stdout, done.stderr) == ("0.6931\n", "")


def test_the_first_call_may_be_inside_a_compiled_function():
    done = run_python(
        "import logitkit as lk, torch\n"
        "loss = torch.compile(lk.cross_entropy, fullgraph=True, backend='aot_eager')\n"
        "print(f'{loss(torch.zeros(1, 2), torch.tensor([1])):.4f}')"
    )
    assert done.stdout == "0.6931\n", done.stderr


@pytest.mark.linux
@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors have one target")
def test_the_best_simd_target_is_the_one_that_linux_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512": {"avx512vl", "avx512dq", "avx512bw", "avx512cd"},
        "avx2": {"avx2", "fma", "f16c", "bmi2"},
        "sse4": {"sse4_2"},
        "baseline": set(),
    }
    assert lk.info().simd_targets[0] == next(name for name in needs if needs[name] <= flags)


def test_the_environment_chooses_the_simd_target():
    lowest = lk.info().simd_targets[-1]
    code = "import logitkit as lk; print(lk.info().simd_target)"
    assert run_python(code, LOGITKIT_SIMD=lowest).stdout == f"{lowest}\n"
    assert 'LOGITKIT_SIMD is "mmx"' in run_python(code, LOGITKIT_SIMD="mmx").stderr


@pytest.mark.linux
def test_the_default_threads_follow_the_affinity_mask():
    done = run_python(
        "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})\n"
        "import logitkit as lk; print(lk.info().num_threads)"
    )
    assert done.stdout == "1\n"


def test_results_have_the_same_bits_on_any_threads(batch):
    expected = result_bytes(*batch)
    for threads in 1, 2, 7:
        lk.set_num_threads(threads)
        assert lk.info().num_threads == threads
        assert result_bytes(*batch) == expected
        assert result_bytes(*map(torch.from_numpy, batch)) == expected
    with pytest.raises(lk.ValueError, match="is -1"):
        lk.set_num_threads(-1)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_thread_that_flushes_subnormals_changes_no_result(threads):
    tiny = torch.full((4096, 256), 1e-40)
    ids = torch.arange(4096)
    table = torch.zeros_like(tiny, requires_grad=True)
    lk.set_num_threads(threads)
    torch.set_flush_denormal(True)
    try:
        mismatches = lk.compare(tiny, table.detach(), atol=0, rtol=0).mismatch_count
        results = lk.embedding(ids, table), lk.gather(table, 0, ids[:, None].expand_as(tiny))
        grads = [torch.autograd.grad(result, table, tiny)[0] for result in results]
    finally:
        torch.set_flush_denormal(False)
        lk.set_num_threads(0)
    assert mismatches == tiny.numel()
    assert all(torch.equal(grad, tiny) for grad in grads)
