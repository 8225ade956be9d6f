import ctypes
import json
import os
import sys
from pathlib import Path

import pytest
import torch

import logitkit as lk
from logitkit._cli.main import main


def pytest_collection_modifyitems(config, items):
    """These tests run only if -m names them. A default -m would be lost to any other choice."""
    for marker in "large", "metal":
        if marker not in config.option.markexpr:
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(marker)])
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("it needs Linux")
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
def build():
    default = Path(__file__).parents[2] / "build/release"
    return Path(os.environ.get("LOGITKIT_BUILD_DIR", default)).resolve()


@pytest.fixture(scope="session")
def oracle(build):
    """The C++ tests' float64 implementations."""
    return ctypes.CDLL(f"{build}/tests/liblogitkit_oracle.so")


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command line, checks its exit status, and returns its JSON, text or error."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        capsys.readouterr()
        try:
            actual = main(line.split(" ") if isinstance(line, str) else line)
        except SystemExit as stop:
            actual = stop.code
        out, error = capsys.readouterr()
        assert actual == status, out + error
        assert error.count("\n") == (1 if error or status == 2 else 0)
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + error

    return run


@pytest.fixture
def lone_rank(tmp_path, monkeypatch):
    """A process group that holds this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="session")
def distilgpt2():
    """The model and its tokenizer. Deep-copy the model before changing it."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return AutoModelForCausalLM.from_pretrained(name).eval(), tokenizer
