"""Fine-tunes a causal language model on a text file, without and with logitkit's patch."""

import argparse
import tempfile
from pathlib import Path

from training_runs import Outcome, measure, read_text, side_by_side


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
        return measure(transformers.Trainer(model, arguments, train_dataset=rows))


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
    side_by_side(train, options, read_text(parser, options.file))


if __name__ == "__main__":
    main()
