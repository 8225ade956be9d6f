"""logitkit info: what this build can do on this machine."""

import argparse
import dataclasses

from logitkit._cli.report import Report, table
from logitkit._runtime import info


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command has no arguments."""


def run(flags: argparse.Namespace) -> Report:
    facts = info()
    gpus = ", ".join(facts.cuda_devices) or "built in; no usable GPU found"
    rows = [
        ("version", facts.version),
        ("SIMD target", f"{facts.simd_target} (of {', '.join(facts.simd_targets)})"),
        ("threads", facts.num_threads),
        ("CUDA", gpus if facts.built_with_cuda else "not built in"),
    ]
    return Report(dataclasses.asdict(facts), table(rows))
