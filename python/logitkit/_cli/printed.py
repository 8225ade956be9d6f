"""Reads lists and tensors as Python, NumPy, torch, JAX, MLX and candle print them.

Nothing is evaluated. A ValueError's message follows the file's name.
"""

import re
from typing import Any, NoReturn

from logitkit._cli import nested
from logitkit._cli.report import shortened

_INTEGER = re.compile(r"[-+]?[0-9]+")
_FLOAT = re.compile(r"[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?|nan|inf|infinity)", re.I)
_NAMED = re.compile(r"([^\W\d][\w ]*)[:=]")
_START = re.compile(rf"\s*({_NAMED.pattern}\s*)?[\w.]*[\[({{]")
_TOKEN = re.compile(r"""'[^'\\\n]*(?:\\.[^'\\\n]*)*'|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|[-+\w.]+|\S""")
_CONSTRUCTOR = re.compile(r"(\w+\.)*(\w*(tensor|array)|list|(u?int|b?float)[0-9]*)", re.I)
_CLOSER = {"[": "]", "(": ")", "{": "}"}
# candle's {} puts `Tensor[[2, 3], u32]` below the values, and its {:?} is `Tensor[1, 2; u32]`.
_CANDLE_FOOTER = re.compile(r"^Tensor\[\[[0-9, ]*\], [\w, :]+\]$", re.MULTILINE)
_CANDLE_DEBUG = re.compile(r"Tensor\[([^\[\];]*); [\w, :]+\]")


def number(word: str) -> int | float | None:
    """None for any other word, also for those that only Python would take, such as 1_000."""
    if _INTEGER.fullmatch(word):
        return int(word)
    return float(word) if _FLOAT.fullmatch(word) else None


def begins(text: str) -> bool:
    return _START.match(text) is not None


def parse(text: str) -> Any:
    """Nested lists, or a dict of them. Several values in a row are a list of those."""
    return _Parser(_CANDLE_DEBUG.sub(r"[\1]", _CANDLE_FOOTER.sub("", text))).file()


class _Parser:
    """Recursive descent. `word` is the next token, and empty at the end."""

    def __init__(self, text: str) -> None:
        self.text, self.tokens = text, _TOKEN.finditer(text)
        self.word, self.offset = "", 0
        self.take()

    def take(self) -> str:
        taken, found = self.word, next(self.tokens, None)
        self.word, self.offset = (found[0], found.start()) if found else ("", self.offset)
        return taken

    def skip(self, *words: str) -> bool:
        return self.word in words and bool(self.take())

    def refuse(self, why: str) -> NoReturn:
        line = self.text.count("\n", 0, self.offset) + 1
        if not self.word:
            raise ValueError(f"ends on line {line}, before its last bracket closes.")
        raise ValueError(f"line {line} has {shortened(self.word)!r}{why}")

    def file(self) -> Any:
        """Values, each with or without `name =` or `name:` before it."""
        values: dict[str, list[Any]] = {}
        while self.word:
            name = ""
            if label := _NAMED.match(self.text, self.offset):
                name = label[1].strip()
                while self.take() not in (":", "="):
                    pass
            values.setdefault(name, []).append(self.value(0))
            self.skip(",", ";")
        named = {name: rows[0] if len(rows) == 1 else rows for name, rows in values.items()}
        return named[""] if list(named) == [""] else named

    def value(self, depth: int) -> Any:
        if depth > nested.MAX_DEPTH + 2:  # A dict and a constructor may surround the lists.
            raise ValueError(nested.TOO_DEEP)
        word = self.word
        if (found := number(word)) is not None:
            self.take()
            return found
        if word in _CLOSER:
            return self.items(self.take(), depth + 1)
        if word in ("...", "…"):
            self.refuse(
                ", so values were left out when it was printed. Print x.tolist(), or save the "
                "tensor with numpy.save."
            )
        if len(word) > 1 and word[0] in "'\"":
            return self.take()[1:-1]
        if word in ("None", "True", "False", "null", "true", "false"):
            return self.take()
        if _CONSTRUCTOR.fullmatch(word) and self.text.startswith("(", self.offset + len(word)):
            return self.constructed(depth + 1)
        self.refuse(" in place of a number.")

    def items(self, opener: str, depth: int) -> Any:
        keys, values = [], []
        while not self.skip(_CLOSER[opener]):
            if opener == "{":
                keys.append(str(self.value(depth)))
                if not self.skip(":"):
                    self.refuse(" in place of a colon.")
            values.append(self.value(depth))
            self.skip(",")  # NumPy prints none.
        return dict(zip(keys, values, strict=True)) if opener == "{" else values

    def constructed(self, depth: int) -> Any:
        """The first argument of a call such as `tensor([1], device='cuda:0')`."""
        self.take()
        self.skip("(")
        value = self.value(depth)
        self.skip(",")
        if self.word != ")" and not _NAMED.match(self.text, self.offset):
            self.refuse(" in place of a closing bracket.")
        unclosed = 1
        while unclosed:
            if not self.word:
                self.refuse("")
            unclosed += {"(": 1, ")": -1}.get(self.take(), 0)
        return value
