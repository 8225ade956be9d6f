"""The wheel, the errors, and the way from logitkit to the package."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cann_bench
import interpreter
import logitkit as lk

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for inf and NaN.
ASCEND = Path(__file__).parents[2] / "ascend"
LOGITS, LABELS = torch.arange(12.0).sin().reshape(3, 4), torch.tensor([2, -100, 1])


class OnNpu(torch.Tensor):
    """A CPU tensor with the attribute that torch_npu gives to its own."""

    is_npu = True
    __torch_function__ = torch._C._disabled_torch_function_impl


def on_npu(tensor):
    return tensor.as_subclass(OnNpu)


def test_the_wheel_installs_and_imports_without_logitkit(tmp_path):
    source = shutil.copytree(ASCEND, tmp_path / "source")
    subprocess.run(
        ["bash", source / "build.sh"], env={**os.environ, "PYTHON": sys.executable}, check=True
    )
    (wheel,) = source.glob("dist/cann_bench*.whl")
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
    subprocess.run([*install, tmp_path / "site", wheel], check=True)
    script = (
        "import sys, torch, cann_bench; assert 'logitkit' not in sys.modules;"
        "print(cann_bench.__file__); cann_bench.cross_entropy_loss(*[torch.zeros(1, 2)] * 2)"
    )
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    result = subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path / "site",
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith(str(tmp_path / "site"))
    assert "input is on cpu, but must be on npu." in result.stderr


@pytest.mark.parametrize("target", [LABELS, [2, -100, 1], [[0.5, 0, 0, 0.5]] * 3])
def test_logitkit_sends_npu_tensors_to_the_package(target):
    with interpreter.accesses() as accesses:
        loss = lk.cross_entropy_loss(on_npu(LOGITS), target, "none")
    assert accesses
    torch.testing.assert_close(loss, lk.cross_entropy_loss(LOGITS, target, "none"))


@pytest.mark.parametrize(
    "arguments",
    [
        (torch.tensor([0, 4, -1]),),
        (torch.tensor([0, -1, 4], dtype=torch.int32), "none", 7),
        (torch.tensor([0, 1, 2**32 - 100]), "sum"),
        (LABELS[:2],),
        (LABELS.float(),),
        (LABELS, "avg"),
        (LABELS, None),
        (LABELS, "mean", 1.5),
        (LABELS, "mean", 2**70),
        (LOGITS.to_sparse(),),
    ],
)
def test_an_npu_gives_the_errors_of_the_cpu(arguments):
    errors = []
    for logits in LOGITS, on_npu(LOGITS):
        with pytest.raises(lk.Error) as caught:
            lk.cross_entropy_loss(logits, *arguments)
        errors.append((caught.type, str(caught.value), vars(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("logits", "target", "kind", "message"),
    [
        (LOGITS.double(), LABELS, TypeError, "{} is float64, but must be float32, float16 or bf"),
        (LOGITS, LABELS.byte(), TypeError, "target is uint8, but must be int32, int64, float32"),
        (LOGITS[0], LABELS[0], ValueError, r"{} has shape \(4,\), but needs 2 to 8 axes"),
        (LOGITS[:, :0], LABELS, ValueError, r"{} has shape \(3, 0\)"),
        (LOGITS[:1].expand(2**31, 4), LABELS, ValueError, "{} has shape .* positions"),
        (LOGITS.cfloat().conj().imag, LABELS, ValueError, "{} is a lazily negated view"),
        (LOGITS, LABELS.to("meta"), ValueError, "target is on meta"),
        (LOGITS.clone().requires_grad_(), LABELS, ValueError, "{} requires a gradient"),
    ],
)
def test_what_the_kernels_lack_is_refused(logits, target, kind, message):
    with pytest.raises(kind, match=message.format("input")):
        cann_bench.cross_entropy_loss(logits, target)
    with pytest.raises(getattr(lk, kind.__name__), match=message.format("loss: x")):
        lk.cross_entropy_loss(on_npu(logits), target)


def test_without_the_package_logitkit_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cann_bench", None)
    with pytest.raises(lk.DeviceError, match="x is on an NPU, which needs Triton-Ascend and"):
        lk.cross_entropy_loss(on_npu(LOGITS), LABELS)
