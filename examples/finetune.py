"""Fine-tunes a causal language model on a text file, without and with logitkit's patch."""

import argparse
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class Outcome(NamedTuple):
    first_loss: float
    last_loss: float
    step_seconds: float
    peak_bytes: int


def examples(ids: list[int], length: int) -> list[dict[str, list[int]]]:
    """Sequences of one length. The last one's padding is labelled -100."""
    rows = []
    for start in range(0, len(ids) - 1, length):
        tokens = ids[start : start + length]
        padding = length - len(tokens)
        rows.append(
            {
                "input_ids": tokens + [0] * padding,
                "attention_mask": [1] * len(tokens) + [0] * padding,
                "labels": tokens + [-100] * padding,
            }
        )
    return rows


def train(options: argparse.Namespace, text: str, patched: bool) -> Outcome:
    # Imported here, because only the two training processes need them.
    import torch
    import transformers

    import logitkit as lk

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.start)

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ids = transformers.AutoTokenizer.from_pretrained(options.model)(text).input_ids
    if len(ids) < 2:
        raise SystemExit(f"{options.file} needs at least two tokens.")
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    if options.length > getattr(model.config, "max_position_embeddings", options.length):
        raise SystemExit(f"--length may be at most {model.config.max_position_embeddings}.")
    if patched:
        print(f"lk.hf.patch(model): {lk.hf.patch(model)}", flush=True)

    seconds: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        rows = examples(ids, options.length)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Outcome(losses[0], losses[-1], statistics.median(seconds[1:] or seconds), peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8, help="sequences in a step")
    parser.add_argument("--length", type=int, default=256, help="tokens in a sequence")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    try:
        text = options.file.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {options.file}: {error}")

    outcomes = {}
    for name in "unpatched", "patched":
        # A process each, so that neither sees the other's peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            outcomes[name] = process.submit(train, options, text, name == "patched").result()
    print(f"{'':10}{'first loss':>12}{'last loss':>12}{'step (s)':>12}{'peak (MiB)':>12}")
    for name, (first, last, seconds, peak) in outcomes.items():
        print(f"{name:10}{first:12.5f}{last:12.5f}{seconds:12.3f}{peak >> 20:12}")


if __name__ == "__main__":
    main()
