"""The CPU peers beside eager PyTorch, each at its best setting."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from harness import Job

Function = Callable[..., Any]

_ONNX_TYPES = {
    torch.float32: "float",
    torch.float16: "float16",
    torch.int64: "int64",
    torch.bool: "bool",
}


def compiled(function: Function, on_cpu: bool = True) -> dict[str, Function]:
    """torch.compile's versions. On a CPU the second has Inductor's faster, 20-ulp exponential."""
    torch.compiler.reset()
    versions: dict[str, Function] = {"compiled": torch.compile(function, dynamic=False)}
    if on_cpu:
        options: dict[str, Any] = {"cpp.vec_exp_u20": True}
        versions["compiled, u20"] = torch.compile(function, dynamic=False, options=options)
    return versions


def onnxruntime(node: str, expected: Tensor, **inputs: Tensor) -> dict[str, Job]:
    """One ONNX operator, or nothing if onnxruntime lacks the inputs' dtype or layout.

    `node` is in ONNX's text format, and computes `y` from the named inputs. The result is written
    into existing memory, and must be close to `expected`.
    """
    # A machine that only runs the GPU's tables need not have these.
    import onnx.parser
    import onnxruntime as ort

    if not all(x.is_contiguous() and x.dtype in _ONNX_TYPES for x in inputs.values()):
        return {}
    out = torch.empty_like(expected)

    def declared(name: str, x: Tensor) -> str:
        return f"{_ONNX_TYPES[x.dtype]}{list(x.shape) if x.dim() else ''} {name}"

    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> graph '
        f"({', '.join(declared(*named) for named in inputs.items())}) => ({declared('y', out)}) "
        f"{{ {node} }}"
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3
    # Its threads would otherwise keep spinning while the next contender runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for name, x in inputs.items():
        binding.bind_cpu_input(name, x.numpy())
    binding.bind_output("y", "cpu", 0, out.numpy().dtype, list(out.shape), out.data_ptr())

    def job() -> Tensor:
        session.run_with_iobinding(binding)
        return out

    torch.testing.assert_close(job(), expected, rtol=1e-2, atol=1e-5)
    return {"onnxruntime": job}


def onednn_softmax(logits: Tensor) -> dict[str, Job]:
    """The softmax of the oneDNN that torch carries, on a tensor that is already in its format."""
    if not torch.backends.mkldnn.is_available():
        return {}
    converted = logits.to_mkldnn()
    return {"oneDNN": lambda: converted.softmax(-1)}
