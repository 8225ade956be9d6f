"""The shapes, the tokens and the special ids of a GGUF file, whose weights are only mapped."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from logitkit._cli import files, vocabulary
from logitkit._cli.model_files import Shapes, library

_MAX_ITEMS = 1 << 22  # The longest lists, of merges, have about half a million.
_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})\.gguf")


def read(path: Path) -> tuple[Shapes, vocabulary.Vocabulary | None, list[tuple[str, int]]]:
    """Any part of a split model stands for all of them. The first has the metadata."""
    paths = [path]
    if part := _PART.fullmatch(path.name):
        numbers = range(1, max(int(part[2]), 1) + 1)
        paths = [path.with_name(f"{part[1]}-{n:05}-of-{part[2]}.gguf") for n in numbers]
    readers = [_open(path) for path in paths]
    shapes = {
        tensor.name: tensor.shape[::-1].tolist() for reader in readers for tensor in reader.tensors
    }
    fields = readers[0].fields
    with files.blaming(paths[0]):
        named = [
            (key, int(field.contents()))
            for key, field in fields.items()
            if key.endswith("_token_id")
        ]
        if (tokens := fields.get("tokenizer.ggml.tokens")) is None:
            return shapes, None, named
        # A piece of a byte-level vocabulary need not be whole UTF-8.
        pieces = [bytes(tokens.parts[i]).decode(errors="backslashreplace") for i in tokens.data]
        return shapes, vocabulary.of_list(pieces), named


def _open(path: Path) -> Any:
    gguf: Any = library("gguf", "gguf", f"{path}: a GGUF file")

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        """gguf's own reads on past the end of a damaged file, for as long as a count says."""

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
                raise ValueError(f"it ends at byte {len(self.data)}")
            self.data: Any = np.asarray(self.data)  # A memmap is several times slower to slice.
            return super()._get(offset, dtype, count, override_order)

        def _get_field_parts(self, offset: int, kind: int) -> Any:
            is_list = int(kind) == gguf.GGUFValueType.ARRAY
            if is_list and (count := self._get(offset + 4, np.uint64)[0]) > _MAX_ITEMS:
                raise ValueError(f"a list has {count} items, and the limit is {_MAX_ITEMS}")
            return super()._get_field_parts(offset, kind)

    with files.blaming(path):
        try:
            return Reader(path)
        except ValueError as error:
            raise ValueError(
                f"is truncated, or not a GGUF file that gguf reads: {error}."
            ) from None
