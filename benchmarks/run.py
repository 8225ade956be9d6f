"""Runs every bench_*.py of this folder and prints its tables.

Each defines some of `cpu(settings)`, `gpu(settings)` for CUDA and `mps(settings)` for Metal, which
check their results and yield Tables.
"""

import argparse
import importlib
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

# Compiling in this process leaves no pool of workers to disturb the timings.
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
# Peers get their best setting: without huge pages torch spends most of its time in page faults.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import numpy as np
import torch
from torch._inductor.cpu_vec_isa import pick_vec_isa

import chart
import logitkit as lk
from harness import Settings, Table


def processor_name() -> str:
    if platform.system() == "Darwin":
        command = ["sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.check_output(command, text=True).strip()
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name: str = facts.get("model name", platform.machine())
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    return name


def describe_machine(device: str) -> str:
    versions = f"logitkit {lk.__version__}, PyTorch {torch.__version__}, NumPy {np.__version__}"
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}; {versions}."
    if device == "mps":
        return f"{processor_name()}, macOS {platform.mac_ver()[0]}; {versions}."
    if not pick_vec_isa():
        raise SystemExit("torch.compile does not vectorise here, so it would be no fair peer.")
    return (
        f"{processor_name()}, {torch.get_num_threads()} threads; "
        f"logitkit on {lk.info().simd_target}, torch.compile on {pick_vec_isa()}; {versions}."
    )


def main() -> None:
    families = sorted(
        p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py")
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(families))
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--update", type=Path, help="rewrite this page's tables, and the chart")
    parser.add_argument(
        "--report", type=Path, help="with --update: take the tables from gpu-check's report"
    )
    parser.add_argument(
        "--compile-only", action="store_true", help="only fill torch.compile's cache, quickly"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(families):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")

    if arguments.report:
        if not arguments.update:
            parser.error("--report needs --update")
        return update_page(arguments.update, arguments.report.read_text("utf-8"))

    lk.set_num_threads(torch.get_num_threads())
    machine = describe_machine(arguments.device)
    settings = Settings(1 if arguments.compile_only else arguments.repeats, arguments.only)
    for family in arguments.families or families:
        module = importlib.import_module(f"bench_{family}")
        torch.manual_seed(0)
        run = getattr(module, "gpu" if arguments.device == "cuda" else arguments.device, None)
        if run is None:
            continue
        section = ""
        for text, for_manual in section_of(f"{arguments.device} {family}", machine, run(settings)):
            section += text if for_manual else ""
            if not arguments.compile_only:
                print(text, end="", flush=True)
        if arguments.update:
            update_page(arguments.update, section)


def section_of(name: str, machine: str, tables: Iterator[Table]) -> Iterator[tuple[str, bool]]:
    """Yields each table as soon as it is measured, and whether it belongs in the manual.

    The tables stand between the markers that the manual's page has too.
    """
    yield f"<!-- {name} -->\n{machine}\n\n", True
    yield from ((f"{table.markdown()}\n", table.for_manual) for table in tables if table.rows)
    yield f"<!-- end of {name} -->\n", True


def update_page(page: Path, output: str) -> None:
    """Puts each whole section of `output` in the place of the page's, or else at its end."""
    text = page.read_text("utf-8")
    for found in re.finditer(r"(<!-- (\w+ \w+) -->\n).*?(<!-- end of \2 -->\n)", output, re.DOTALL):
        if "|" in found[0]:  # A family may have no table for this device.
            before, begin, rest = text.partition(found[1])
            text = before + ("" if begin else "\n") + found[0] + rest.partition(found[3])[2]
    page.write_text(text, "utf-8")
    chart.update(page)


if __name__ == "__main__":
    main()
