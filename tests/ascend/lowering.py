"""Compiles a launch for an Ascend 910B2, as far as the tools go without the CANN toolkit."""

import subprocess
from pathlib import Path
from unittest import mock

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget

CHIP = "Ascend910B2"
BISHENGIR = Path(ascendnpuir.__file__).parent / "bin/bishengir-compile"
# The options that Triton-Ascend passes on the device.
OPTIONS = ["auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile"]
OPTIONS += ["triton-kernel-compile"]
# Without this one, the compiler answers an overflow by giving up double buffering.
OPTIONS += ["tuning-mode"]


def linalg_of(launch):
    """Triton's own JIT binds and specialises the arguments, with a stand-in for the driver."""
    target = GPUTarget("npu", CHIP, 0)
    driver = mock.Mock(**{"active.get_current_target.return_value": target})
    with (
        mock.patch("triton.runtime.jit.driver", driver),
        mock.patch("triton.compiler.compile", return_value=None) as compile,
    ):
        launch.kernel.binder = None  # It would keep the last call's `compile`.
        launch.kernel.warmup(grid=(launch.programs,), **launch.arguments)
    (source,) = compile.call_args.args
    backend, context = compiler.AscendBackend(target), ir.context()
    options = backend.parse_options(compile.call_args.kwargs["options"])
    ir.load_dialects(context)
    module = source.make_ir(
        options, backend.get_codegen_implementation(), backend.get_module_map(), context
    )
    metadata = dict(vars(options))
    module = compiler.make_ttir(module, metadata, options)
    linalg = compiler.ttir_to_linalg(module, metadata, options, named_ops=True)
    return compiler._parse_linalg_metadata(linalg, metadata)[0]


def compiler_log(linalg, folder):
    """It includes the code that the last pass leaves. The exit status is always a failure."""
    (folder / "kernel.mlir").write_text(linalg)
    command = [BISHENGIR, "kernel.mlir", f"--target={CHIP}", "-o", "kernel"]
    command += ["--mlir-print-ir-after=convert-hivm-to-std"]
    command += [f"--enable-{option}=true" for option in OPTIONS]
    return subprocess.run(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
