import ctypes
import os
from pathlib import Path

import pytest
import torch

import logitkit as lk


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (
        torch.cuda.is_available() and lk.info().cuda_devices
    ):
        pytest.skip("this machine has no GPU")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def default_settings():
    torch.manual_seed(0)
    yield
    lk.set_num_threads(0)


@pytest.fixture(scope="session")
def oracle():
    """The C++ tests' float64 implementations."""
    build = os.environ.get("LOGITKIT_BUILD_DIR", Path(__file__).parents[2] / "build/release")
    return ctypes.CDLL(f"{build}/tests/liblogitkit_oracle.so")


@pytest.fixture(scope="session")
def distilgpt2():
    """The model and its tokenizer. Deep-copy the model before changing it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name).eval(), tokenizer
