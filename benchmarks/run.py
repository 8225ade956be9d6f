"""Runs every bench_*.py of this folder and prints its tables.

Each defines `cpu(settings)` and `gpu(settings)`, which check their results and yield Tables.
"""

import argparse
import importlib
import os
import platform
import re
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
from harness import Settings


def describe_machine(device: str) -> str:
    versions = f"logitkit {lk.__version__}, PyTorch {torch.__version__}, NumPy {np.__version__}"
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}; {versions}."
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    name = facts.get("model name", platform.machine())
    if "cpu family" in facts:
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    if not pick_vec_isa():
        raise SystemExit("torch.compile does not vectorise here, so it would be no fair peer.")
    return (
        f"{name}, {torch.get_num_threads()} threads; logitkit on {lk.info().simd_target}, "
        f"torch.compile on {pick_vec_isa()}; {versions}."
    )


def main() -> None:
    families = sorted(
        p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py")
    )
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help=", ".join(families))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the rows to run")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--update", type=Path, help="rewrite this page's tables, and the chart")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(families):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")

    lk.set_num_threads(torch.get_num_threads())
    machine = describe_machine(arguments.device)
    print(machine, end="\n\n", flush=True)
    for family in arguments.families or families:
        module = importlib.import_module(f"bench_{family}")
        torch.manual_seed(0)
        section = f"{machine}\n\n"
        run = module.gpu if arguments.device == "cuda" else module.cpu
        for table in run(Settings(arguments.repeats, arguments.only)):
            if table.rows:
                print(table.markdown(), flush=True)
                section += f"{table.markdown()}\n"
        if arguments.update and "|" in section:  # A family may have no table for this device.
            replace_section(arguments.update, f"{arguments.device} {family}", section)
            chart.update(arguments.update)


def replace_section(page: Path, name: str, section: str) -> None:
    """Puts `section` between the page's markers for `name`, which are added if it has none."""
    begin, end = f"<!-- {name} -->\n", f"<!-- end of {name} -->\n"
    before, found, rest = page.read_text().partition(begin)
    after = rest.partition(end)[2]
    page.write_text(before + ("" if found else "\n") + begin + section + end + after)


if __name__ == "__main__":
    main()
