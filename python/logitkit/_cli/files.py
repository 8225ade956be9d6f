"""Reads tensors from .npy, .npz, .safetensors, JSON and text files. Nothing is ever unpickled."""

import errno
import json
import math
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any, Literal

import ml_dtypes  # Importing it also teaches NumPy, and so safetensors, the name "bfloat16".
import numpy as np
import safetensors

from logitkit._arrays import NumpyArray
from logitkit._cli import nested, text_files
from logitkit._cli.report import UnusableError
from logitkit._cli.text_tables import Content
from logitkit._record import recorded_order

UNNAMED = ""

_PICKED = re.compile(
    r"(.+?\.(?:npz|safetensors|jsonl?|[ct]sv|txt)):(.+)", re.IGNORECASE | re.DOTALL
)
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_MOST_NAMES_LISTED = 8

Readers = dict[str, Callable[[], NumpyArray | nested.Ragged]]
# Whether a file's tensors are in the order of execution, in the writer's, or only sorted by name.
Order = Literal["recorded", "file", "names"]


@dataclass(frozen=True)
class Source:
    """The tensors of FILE or FILE:NAME, each read on request. A lone one may be UNNAMED."""

    label: str
    readers: Readers
    order: Order

    def label_of(self, name: str) -> str:
        return f"{self.label}:{name}" if name else self.label

    def read(self, name: str) -> NumpyArray:
        with blaming(self.label_of(name)):
            found = self.readers[name]()
            return found.rectangle() if isinstance(found, nested.Ragged) else found

    def only_name(self) -> str:
        if len(self.readers) > 1:
            raise UnusableError(
                f"{self.label}: holds {len(self.readers)} tensors ({_listed(self.readers)}). "
                f"Pick one, as in {self.label}:{next(iter(self.readers))}."
            )
        return next(iter(self.readers))


def open_source(argument: str, content: Content = "any") -> Source:
    picked = None if os.path.exists(argument) else _PICKED.fullmatch(argument)
    path = Path(picked[1] if picked else argument)
    with blaming(path):
        readers, order = _readers(path, content)
        if not readers:
            raise ValueError("holds no tensors.")
        if picked and picked[2] not in readers:
            raise ValueError(f"has no tensor {picked[2]!r}; it holds {_listed(readers)}.")
    return Source(argument, {UNNAMED: readers[picked[2]]} if picked else readers, order)


def read_tensor(argument: str, content: Content) -> NumpyArray:
    source = open_source(argument, content)
    return source.read(source.only_name())


def read_ragged_ids(argument: str) -> nested.Ragged | NumpyArray:
    """Rows of text may differ in length."""
    source = open_source(argument, "ids")
    name = source.only_name()
    with blaming(source.label_of(name)):
        found = source.readers[name]()
    if isinstance(found, nested.Ragged):
        return nested.Ragged(as_ids(found.values, argument, found.position), found.lengths)
    return as_ids(found, argument)


def as_ids(
    array: NumpyArray,
    label: str,
    position: Callable[[int], list[int]] | None = None,
    advice: str = "",
) -> NumpyArray:
    """Takes 12.0 for 12. `position` turns an index of the flattened array into its place."""
    if array.dtype.kind != "f":
        return array
    with np.errstate(invalid="ignore"):
        ids = array.astype(np.int64)
    wrong = (ids != array) | (np.abs(array) >= np.float64(2**63))
    if wrong.any():
        index = int(wrong.argmax())
        place = position(index) if position else [*map(int, np.unravel_index(index, array.shape))]
        value = json.dumps(float(array.flat[index]))
        raise UnusableError(f"{label}: holds {value} at {place}, which is not an id.{advice}")
    return ids


def safetensors_shapes(path: Path) -> dict[str, list[int]]:
    """Reads the header alone."""
    with blaming(path):
        file = _open_safetensors(path)
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Turns any failure to read `file` into an UnusableError that names it."""
    try:
        yield
    except UnusableError:
        raise
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise UnusableError(f"{file}: {error.strerror or error}.") from None
        detail = f" ({error})" if str(error) else ""
        raise UnusableError(f"{file}: does not fit in memory{detail}.") from None
    except UnicodeDecodeError as error:
        raise UnusableError(
            f"{file}: is not UTF-8 text (at byte {error.start}). Save text as UTF-8, and give a "
            "tensor file its suffix: .npy, .npz or .safetensors."
        ) from None
    except json.JSONDecodeError as error:
        raise UnusableError(f"{file}: is not valid JSON: {error}.") from None
    except zipfile.BadZipFile as error:
        raise UnusableError(f"{file}: is truncated, or not an .npz archive: {error}.") from None
    except safetensors.SafetensorError as error:
        raise UnusableError(f"{file}: is truncated, or not a safetensors file: {error}.") from None
    except ValueError as error:
        raise UnusableError(f"{file}: {error}") from None
    except Exception as error:  # Decoders meet damaged bytes with exceptions of every kind.
        raise UnusableError(f"{file}: is damaged: {type(error).__name__}: {error}") from None


def _readers(path: Path, content: Content) -> tuple[Readers, Order]:
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise ValueError(
            "is named as a pickle, which can run code and is never read. Save the tensors with "
            "safetensors.torch.save_file or numpy.save."
        )
    if suffix == ".npy":
        return {UNNAMED: partial(_read_npy, path)}, "file"
    if suffix == ".npz":
        archive = zipfile.ZipFile(path)
        return {
            member.filename.removesuffix(".npy"): partial(_read_member, archive, member)
            for member in archive.infolist()
        }, "file"
    if suffix == ".safetensors":
        file = _open_safetensors(path)
        names, order = _safetensors_order(file)
        return {name: partial(_read_safetensor, file, name) for name in names}, order
    lists = text_files.parse(text_files.read(path), suffix, content)
    named = lists if isinstance(lists, dict) else {UNNAMED: lists}
    return {name: partial(_read_lists, rows, content) for name, rows in named.items()}, "file"


def _read_lists(lists: Any, content: Content) -> nested.Ragged:
    found = nested.flatten(lists)
    if content == "floats":  # Text has no dtype, and writes 2.0 as 2.
        return nested.Ragged(found.values.astype(np.float64), found.lengths)
    return found


def _read_npy(path: Path) -> NumpyArray:
    with path.open("rb") as file:
        _check_npy_header(file, path.stat().st_size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns about headers that Python 2 wrote.
        return _with_bfloat16(np.asarray(np.load(path, mmap_mode="r", allow_pickle=False)))


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NumpyArray:
    with archive.open(member) as file:
        _check_npy_header(file, member.file_size)
        _check_fits(member.file_size)
        file.seek(0)
        return _with_bfloat16(np.lib.format.read_array(file, allow_pickle=False))


def _check_npy_header(file: IO[bytes], file_bytes: int) -> None:
    """NumPy would allocate what the header claims before it finds the data missing."""
    npy = np.lib.format
    try:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except ValueError as error:
        raise ValueError(f"is truncated, or not in NumPy's .npy format: {error}") from None
    if dtype.hasobject:
        raise ValueError("holds pickled Python objects, which are never read. Save numbers.")
    claimed, held = math.prod(shape) * dtype.itemsize, file_bytes - file.tell()
    if claimed > held:
        raise ValueError(
            f"is truncated: its header claims {claimed} bytes ({dtype.name}, shape {shape}), "
            f"but {held} follow."
        )


def _check_fits(size: int) -> None:
    """Linux may grant more than it has and then kill us, and safetensors panics on a refusal."""
    if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise MemoryError(f"it takes {size} bytes")
    np.empty(size, np.uint8)


def _with_bfloat16(array: NumpyArray) -> NumpyArray:
    """NumPy saves bfloat16 as two anonymous bytes."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


def _open_safetensors(path: Path) -> Any:
    path.open("rb").close()  # This gives a clearer error than safetensors for a missing file.
    return safetensors.safe_open(path, framework="numpy")


def _safetensors_order(file: Any) -> tuple[list[str], Order]:
    names = file.offset_keys()
    if (recorded := recorded_order(file.metadata() or {}, names)) is not None:
        return recorded, "recorded"
    # The safetensors library sorts by dtype and name as it writes, so that order says nothing.
    runs = [list(run) for _, run in groupby(names, lambda name: file.get_slice(name).get_dtype())]
    dtypes = {file.get_slice(run[0]).get_dtype() for run in runs}
    is_sorted = len(dtypes) == len(runs) and all(run == sorted(run) for run in runs)
    return names, "names" if is_sorted else "file"


def _read_safetensor(file: Any, name: str) -> NumpyArray:
    dtype, shape = file.get_slice(name).get_dtype(), file.get_slice(name).get_shape()
    if dtype.startswith(("F4", "F6_", "F8_")):
        raise ValueError(f"is {dtype}, which logitkit does not compute with. Save it wider.")
    bits = int(re.sub(r"\D", "", dtype) or 8)  # BOOL alone has no number.
    _check_fits(math.prod(shape) * bits // 8)
    array: NumpyArray = file.get_tensor(name)
    return array


def _listed(readers: Readers) -> str:
    names = [name or "one without a name" for name in readers]
    more = ", ..." if len(names) > _MOST_NAMES_LISTED else ""
    return ", ".join(names[:_MOST_NAMES_LISTED]) + more
