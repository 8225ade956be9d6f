"""Parses the command line, runs a command, and turns its outcome into an exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from logitkit import _errors, _native
from logitkit._cli import check_vocab, compare, info, loss
from logitkit._cli.report import UnusableError, as_json, escaped

FINE, CHECK_FAILED, UNUSABLE = 0, 1, 2

_COMMANDS = {
    "loss": (loss, "the cross-entropy and perplexity of saved logits"),
    "compare": (
        compare,
        "how far each tensor of a port is from the reference, and where it diverges",
    ),
    "check-vocab": (check_vocab, "whether every id of a tokenizer has a row in the model"),
    "info": (info, "the version, SIMD target, threads and GPUs"),
}
_EPILOG = """\
Files are .npy, .npz, .safetensors, JSON, CSV or printed text; FILE:NAME picks one tensor.
Exit status: 0 fine, 1 a check failed, 2 a file or flag cannot be used."""
# What a shell reports for a program that these signals ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(UNUSABLE, f"{self.prog}: {escaped(message)}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A token may be in any script.
    try:
        status = _run(flags)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    return status


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="logitkit", description="Checks a port of a model.", epilog=_EPILOG)
    parser.add_argument("--version", action="version", version=f"logitkit {_native.version}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=f"Shows {summary}.", epilog=_EPILOG
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=module.run)
    return parser


def _run(flags: argparse.Namespace) -> int:
    try:
        report = flags.run(flags)
    except (UnusableError, _errors.Error, MemoryError) as error:
        message = str(error) or "out of memory."
        print(f"logitkit {flags.command}: {escaped(message)}", file=sys.stderr)
        facts = {"passed": False, "error": message}
        if isinstance(error, _errors.IndexError):
            facts |= {"position": error.position, "value": error.value, "bound": error.bound}
        if flags.json:
            print(as_json(facts))
        return CHECK_FAILED if isinstance(error, _errors.IndexError) else UNUSABLE
    print(as_json({"passed": report.passed, **report.facts}) if flags.json else report.text)
    return FINE if report.passed else CHECK_FAILED
