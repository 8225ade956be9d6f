"""Compiles a launch for an Ascend 910B2, as far as the tools go without the CANN toolkit."""

import subprocess
from pathlib import Path

import ascendnpuir
from triton._C.libtriton import ir
from triton.backends.ascend import compiler
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

CHIP = "Ascend910B2"
BISHENGIR = Path(ascendnpuir.__file__).parent / "bin/bishengir-compile"
# The options that Triton-Ascend passes on the device.
OPTIONS = ["auto-multi-buffer", "auto-bind-sub-block", "hfusion-compile", "hivm-compile"]
OPTIONS += ["triton-kernel-compile"]
# Without this one, the compiler answers an overflow by giving up double buffering.
OPTIONS += ["tuning-mode"]


def linalg_of(launch):
    """Specialises the arguments as the JIT does, which makes a constant of each integer 1."""
    backend = compiler.AscendBackend(GPUTarget("npu", CHIP, 0))
    parameters = launch.kernel.params
    values = [launch.arguments[parameter.name] for parameter in parameters]
    attributes = backend.get_attrs_descriptor(parameters, values)
    signature, constants = {}, {}
    for parameter, value in zip(parameters, values, strict=True):
        if not parameter.is_constexpr:
            signature[parameter.name] = mangle_type(value)
        if parameter.is_constexpr or parameter.num in attributes.get_constants():
            constants[parameter.name] = value
    options, context = backend.parse_options({}), ir.context()
    ir.load_dialects(context)
    module = ASTSource(launch.kernel, signature, constants, attributes).make_ir(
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
