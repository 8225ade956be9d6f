"""Measures a training run without and with logitkit, for finetune.py and distill.py."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    first_loss: float
    last_loss: float
    step_seconds: float
    peak_bytes: int


def read_text(parser: argparse.ArgumentParser, file: Path) -> str:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {file}: {error}")
    if not text.strip():
        parser.error(f"{file} is empty")
    return text


def measure(trainer: Any) -> Outcome:
    """Runs one of transformers' trainers, which must log at every step."""
    import torch
    import transformers

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.start)

    seconds: list[float] = []
    trainer.add_callback(Clock())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Outcome(losses[0], losses[-1], statistics.median(seconds[1:] or seconds), peak)


def side_by_side(train: Callable[..., Outcome], *arguments: object) -> None:
    """Prints the outcomes of `train(*arguments, patched)`."""
    outcomes = {}
    for name in "unpatched", "patched":
        # A process each, so that neither sees the other's peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            outcomes[name] = process.submit(train, *arguments, name == "patched").result()
    print(f"{'':10}{'first loss':>12}{'last loss':>12}{'step (s)':>12}{'peak (MiB)':>12}")
    for name, (first, last, seconds, peak) in outcomes.items():
        print(f"{name:10}{first:12.5f}{last:12.5f}{seconds:12.3f}{peak >> 20:12}")
