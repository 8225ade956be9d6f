"""The `logitkit` command: its subcommands, their arguments and their flags."""

import argparse

from interface.facts import Fact, signature
from logitkit._cli.main import _parser


def facts(_root):
    return _command("logitkit", _parser())


def _command(name, parser):
    """The arguments that a call must give are one fact, so that a new one is a break."""
    required = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subcommand, inner in action.choices.items():
                yield from _command(f"{name} {subcommand}", inner)
        elif not isinstance(action, argparse._HelpAction):
            spellings = action.option_strings or [action.dest]
            if action.required:
                required.append(spellings[-1])
            values = 1 if action.nargs is None else action.nargs
            for flag in spellings:
                yield Fact(f"{name} {flag}", f"takes {values}, default {action.default!r}")
                for choice in action.choices or ():
                    yield Fact(f"{name} {flag} {choice}", "a choice")
    yield signature(name, required, 0)
