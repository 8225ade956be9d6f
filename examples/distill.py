"""Distils gpt2 into distilgpt2 with TRL's trainer, without and with logitkit's patch."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from training_runs import Outcome, measure, read_text, side_by_side

PROMPT_WORDS = 8


def distill(options: argparse.Namespace, text: str, patched: bool) -> Outcome:
    # Imported here, because only the two training processes need them.
    import datasets
    import torch
    import transformers
    import trl

    import logitkit as lk

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if patched:
        lk.trl.patch()

    words = text.split()
    prompts = [" ".join(words[i : i + PROMPT_WORDS]) for i in range(0, len(words), PROMPT_WORDS)]
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.student)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        # The student continues each prompt, and learns the teacher's distribution at each token.
        config = trl.DistillationConfig(
            folder,
            beta=options.beta,
            max_completion_length=options.length,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=1e-5,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            bf16=False,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = trl.DistillationTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(options.student),
            teacher_model=transformers.AutoModelForCausalLM.from_pretrained(options.teacher),
            args=config,
            train_dataset=datasets.Dataset.from_dict({"prompt": prompts * options.batch}),
            processing_class=tokenizer,
        )
        return measure(trainer)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="UTF-8 text, which is cut into prompts")
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument(
        "--beta", type=float, default=0.5, help="0 is the forward KL, 1 the reverse"
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=16, help="sequences in a step")
    parser.add_argument("--length", type=int, default=64, help="tokens in a completion")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")
    side_by_side(distill, options, read_text(parser, options.file))


if __name__ == "__main__":
    main()
