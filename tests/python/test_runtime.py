"""Imports, and the choice of SIMD target and threads."""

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


def test_the_environment_chooses_the_simd_target():
    lowest = lk.info().simd_targets[-1]
    code = "import logitkit as lk; print(lk.info().simd_target)"
    assert run_python(code, LOGITKIT_SIMD=lowest).stdout == f"{lowest}\n"
    assert 'LOGITKIT_SIMD is "mmx"' in run_python(code, LOGITKIT_SIMD="mmx").stderr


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
