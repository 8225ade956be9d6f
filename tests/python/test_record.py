"""`lk.record`, and the format that it stores."""

import dataclasses
import json
import struct
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from torch import nn

import logitkit as lk
from child_process import run_python
from logitkit._record import recorded_order

pytestmark = pytest.mark.usefixtures("in_tmp_path")

# Files like this one exist, so never change it. Its data is sorted by name, and its order is not.
VERSION_1 = (
    b"\x18\x01\x00\x00\x00\x00\x00\x00"
    b'{"__metadata__":{"logitkit.record.version":"1",'
    b'"logitkit.record.order":"[\\"z\\",\\"a#2[1]\\",\\"m\\"]"},'
    b'"a#2[1]":{"dtype":"F32","shape":[1],"data_offsets":[0,4]},'
    b'"m":{"dtype":"F32","shape":[],"data_offsets":[4,8]},'
    b'"z":{"dtype":"BF16","shape":[1,2],"data_offsets":[8,12]}}'
).ljust(288) + b"\x00\x00\x80\x3f\x00\x00\x00\x40\x40\x40\x80\x40"


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def loaded(path="a.safetensors"):
    file = safe_open(path, "pt")
    return {name: file.get_tensor(name) for name in recorded_order(file.metadata(), file.keys())}


def test_a_file_of_version_1_opens():
    Path("a.safetensors").write_bytes(VERSION_1)
    found = [(name, tensor.tolist()) for name, tensor in loaded().items()]
    assert found == [("z", [[3, 4]]), ("a#2[1]", [1]), ("m", 2)]


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    cache: object = None


class Pair(nn.Module):
    def forward(self, x):
        return x.T, None, [x, {"sum": x.sum()}]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.z = nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
        self.a = Pair()

    def forward(self, x):
        return Result(self.a(self.a(self.z(x))[0])[0])


def test_tuples_and_repeated_calls_are_saved_in_the_order_of_execution():
    model, x = Model(), torch.randn(8, 2)
    with lk.record(model, Path("a.safetensors")):
        result = model(x)
    result.logits.sum().backward()
    pair = ["", "[2][0]", "[2][1][sum]"]
    order = ["z.0", "z.1", "z", *(f"a{call}{place}" for call in ("", "#2") for place in pair)]
    order.append("(model)[logits]")
    content = Path("a.safetensors").read_bytes()
    metadata = json.loads(content[8 : 8 + struct.unpack("<Q", content[:8])[0]])["__metadata__"]
    assert metadata["logitkit.record.version"] == "1"
    assert json.loads(metadata["logitkit.record.order"]) == order
    saved = loaded()
    assert saved["z.0"].equal(model.z[0](x)) and saved["z.0"].min() < 0  # ReLU then overwrote it.
    assert saved["a"].equal(saved["z"].T)
    assert saved["(model)[logits]"].equal(result.logits) and result.logits.equal(model(x).logits)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize(
    ("output", "stored"),
    [
        (torch.tensor([1 + 2j]).conj(), [[1, -2]]),
        (torch.tensor([1.5]).to(torch.float8_e4m3fn), [1.5]),
        (torch.eye(2).to_sparse(), [[1, 0], [0, 1]]),
        (torch.tensor([True]).expand(2), [True, True]),
    ],
    ids=["complex", "float8", "sparse", "expanded"],
)
def test_unusual_tensors_are_stored_as_plain_ones(output, stored):
    model = nn.Identity()
    with lk.record(model, "a.safetensors"):
        model(output)
    assert loaded()["(model)"].tolist() == stored


def test_a_model_that_is_already_compiled_gives_the_same_names():
    model = torch.compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), backend="eager")
    model(torch.ones(2))
    with lk.record(model, "a.safetensors"):
        model(torch.ones(2))
    assert list(loaded()) == ["0", "1", "(model)"]


def test_after_an_error_no_hook_stays_and_the_old_file_does():
    model = Model()
    Path("a.safetensors").write_bytes(VERSION_1)
    with pytest.raises(RuntimeError, match="shapes"), lk.record(model, "a.safetensors"):
        model(torch.ones(3, 3))
    with pytest.raises(lk.ValueError, match="no tensor"), lk.record(model, "a.safetensors"):
        pass
    with pytest.raises(lk.ValueError, match="path is 'no/a'"), lk.record(model, "no/a"):
        pytest.fail("the model need not run to find that out")
    with pytest.raises(lk.TypeError, match="model is a str"), lk.record("a.safetensors", model):
        pass
    assert Path("a.safetensors").read_bytes() == VERSION_1
    assert not any(module._forward_hooks for module in model.modules())


def test_torch_is_not_imported_for_the_name():
    code = "import sys, logitkit._cli.main; logitkit.record; assert 'torch' not in sys.modules"
    done = run_python(code, PYTHONPATH=str(Path(lk.__file__).parents[1]))
    assert done.returncode == 0, done.stderr
