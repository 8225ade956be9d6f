"""Runs the heads of TRL's trainers on logitkit's kernels.

TRL's SFT, DPO, KTO, GRPO and RLOO trainers get their log-probabilities from one private autograd
function, and its distillation trainer gets its divergence from another. Each is looked up at every
call, so `patch` replaces these two, and every loss keeps TRL's own formula.
"""

import importlib
import warnings

from logitkit.trl._agreement import disagreement
from logitkit.trl._hooks import HOOKS, Hook

__all__ = ["patch", "unpatch"]

_KNOWN_VERSION = "1.20"

_installed: list[Hook] = []


def patch() -> bool:
    """Patches TRL for the whole process, trainers that already exist included.

    It first compares each of TRL's functions with its replacement on a tiny input. If one is
    missing, has other parameters or gives other results, it warns and changes nothing. A later call
    that logitkit cannot serve as TRL would, as under ZeRO-3, is left to TRL with a warning.

    Returns:
        Whether TRL is now patched.
    """
    if _installed:
        return True
    version = importlib.import_module("trl").__version__
    hooks = []
    for kind in HOOKS:
        try:
            hooks.append(kind(getattr(importlib.import_module(kind.module), kind.name)))
            why = disagreement(hooks[-1])
        except (ImportError, AttributeError) as error:
            why = f"is missing ({error})"
        if why is not None:
            warnings.warn(
                f"logitkit.trl.patch changed nothing: it knows TRL {_KNOWN_VERSION}, and in TRL "
                f"{version} {kind.module}.{kind.name} {why}.",
                stacklevel=2,
            )
            return False
    for hook in hooks:
        setattr(importlib.import_module(hook.module), hook.name, hook)
    _installed.extend(hooks)
    return True


def unpatch() -> None:
    """Gives TRL its own functions back. It does nothing if TRL is not patched."""
    while _installed:
        hook = _installed.pop()
        setattr(importlib.import_module(hook.module), hook.name, hook.original)
