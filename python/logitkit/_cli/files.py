"""Reads tensors from .npy, .npz, .safetensors, JSON and text files. Nothing is ever unpickled."""

import json
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import ml_dtypes  # Importing it also teaches NumPy, and so safetensors, the name "bfloat16".
import numpy as np
import safetensors

from logitkit._arrays import NumpyArray
from logitkit._cli import text_files
from logitkit._cli.report import UnusableError

UNNAMED = ""

_PICKED = re.compile(r"(.+?\.(?:npz|safetensors|json|jsonl)):(.+)", re.IGNORECASE)
_PICKLES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_MOST_NAMES_LISTED = 8

Readers = dict[str, Callable[[], NumpyArray]]


@dataclass(frozen=True)
class Source:
    """The tensors of FILE or FILE:NAME, each read on request. A lone one may be UNNAMED."""

    label: str
    readers: Readers

    def read(self, name: str) -> NumpyArray:
        with blaming(f"{self.label}:{name}" if name else self.label):
            return self.readers[name]()

    def only_name(self) -> str:
        if len(self.readers) > 1:
            raise UnusableError(
                f"{self.label}: holds {len(self.readers)} tensors ({_listed(self.readers)}). "
                f"Pick one, as in {self.label}:{next(iter(self.readers))}."
            )
        return next(iter(self.readers))


def open_source(argument: str, **text_options: bool) -> Source:
    """`text_options` are those of text_files.to_array."""
    picked = _PICKED.fullmatch(argument)
    path = Path(picked[1] if picked else argument)
    with blaming(path):
        readers = _readers(path, text_options)
        if not readers:
            raise ValueError("holds no tensors.")
        if picked and picked[2] not in readers:
            raise ValueError(f"has no tensor {picked[2]!r}; it holds {_listed(readers)}.")
    return Source(argument, {UNNAMED: readers[picked[2]]} if picked else readers)


def read_tensor(argument: str, **text_options: bool) -> NumpyArray:
    source = open_source(argument, **text_options)
    return source.read(source.only_name())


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
    except OSError as error:
        raise UnusableError(f"{file}: {error.strerror or error}.") from None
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


def _readers(path: Path, text_options: dict[str, bool]) -> Readers:
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise ValueError(
            "is named as a pickle, which can run code and is never read. Save the tensors with "
            "safetensors.torch.save_file or numpy.save."
        )
    if suffix == ".npy":
        return {UNNAMED: partial(_read_npy, path)}
    if suffix == ".npz":
        archive = zipfile.ZipFile(path)
        return {
            member.filename.removesuffix(".npy"): partial(_read_member, archive, member)
            for member in archive.infolist()
        }
    if suffix == ".safetensors":
        file = _open_safetensors(path)
        return {name: partial(_read_safetensor, file, name) for name in file.keys()}  # noqa: SIM118
    lists = text_files.parse(text_files.read(path), suffix)
    named = lists if isinstance(lists, dict) else {UNNAMED: lists}
    return {
        name: partial(text_files.to_array, rows, **text_options) for name, rows in named.items()
    }


def _read_npy(path: Path) -> NumpyArray:
    with path.open("rb") as file:
        _check_npy_header(file, path.stat().st_size)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns about headers that Python 2 wrote.
        return _with_bfloat16(np.asarray(np.load(path, mmap_mode="r", allow_pickle=False)))


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NumpyArray:
    with archive.open(member) as file:
        _check_npy_header(file, member.file_size)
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


def _with_bfloat16(array: NumpyArray) -> NumpyArray:
    """NumPy saves bfloat16 as two anonymous bytes."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == np.dtype("V2") else array


def _open_safetensors(path: Path) -> Any:
    path.open("rb").close()  # This gives a clearer error than safetensors for a missing file.
    return safetensors.safe_open(path, framework="numpy")


def _read_safetensor(file: Any, name: str) -> NumpyArray:
    dtype = file.get_slice(name).get_dtype()
    if dtype.startswith(("F4", "F6_", "F8_")):
        raise ValueError(f"is {dtype}, which logitkit does not compute with. Save it wider.")
    array: NumpyArray = file.get_tensor(name)
    return array


def _listed(readers: Readers) -> str:
    names = [name or "one without a name" for name in readers]
    more = ", ..." if len(names) > _MOST_NAMES_LISTED else ""
    return ", ".join(names[:_MOST_NAMES_LISTED]) + more
