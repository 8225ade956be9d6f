"""A model's files, in a folder or on the Hugging Face Hub. Weights give only their shapes."""

import importlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from logitkit._cli import files, text_files
from logitkit._cli.report import UnusableError

Shapes = dict[str, list[int]]
_Found = TypeVar("_Found")

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(/\w[\w.-]*)?)(@(?P<revision>[\w./-]+))?", re.A)
_FILE_SUFFIXES = (".safetensors", ".gguf", ".model", ".spm", ".json", ".txt", ".bin")


class MissingExtraError(UnusableError):
    """A format whose library is not installed."""


def library(module: str, extra: str, needed_by: object) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingExtraError(
            f"{needed_by} needs the package {module}: pip install 'logitkit[{extra}]'."
        ) from None


class ModelFiles(ABC):
    def __init__(self, label: str, names: set[str], revision: str | None = None) -> None:
        self.label, self.names, self.revision = label, names, revision

    @abstractmethod
    def path(self, name: str) -> Path:
        """A small file, on this machine."""

    @abstractmethod
    def shapes_in(self, name: str) -> Shapes:
        """Reads the header of a safetensors file, and no more."""

    def shards_to_read(self, shard_of: dict[str, str], wanted: Callable[[str], bool]) -> set[str]:
        return set(shard_of.values())

    def from_json(self, name: str, extract: Callable[[Any], _Found]) -> _Found:
        path = self.path(name)
        with files.blaming(path):
            content = text_files.from_json(text_files.read(path))
            try:
                return extract(content)
            except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
                cause = f"it has no field {error}" if isinstance(error, KeyError) else error
                raise ValueError(f"is not laid out as transformers saves it: {cause}.") from None

    def weight_files(self) -> set[str]:
        return {name for name in self.names if name.endswith(".safetensors")} - {ADAPTER_WEIGHTS}

    def shapes(self, wanted: Callable[[str], bool], picked: str | None) -> Shapes:
        """As transformers does, this prefers one whole file to an index of shards.

        `picked` is a file that the user named. A shard stands for all of its index.
        """
        shards = {picked} if picked else {_WEIGHTS} & self.names
        if _INDEX in self.names and shards != {_WEIGHTS}:
            index = self.from_json(
                _INDEX, lambda it: {k: str(v) for k, v in it["weight_map"].items()}
            )
            if not picked or picked in index.values():
                shards = self.shards_to_read(index, wanted)
        elif not shards and not (shards := self.weight_files()):
            raise UnusableError(
                f"{self.label}: holds no .safetensors weights. A pickle, such as "
                "pytorch_model.bin, is never read, and a .gguf file is read only by its path."
            )
        return {
            name: shape for shard in sorted(shards) for name, shape in self.shapes_in(shard).items()
        }


class Folder(ModelFiles):
    def __init__(self, folder: Path) -> None:
        with files.blaming(folder):
            # macOS leaves a ._ file beside each one that it copies to another file system.
            names = {path.name for path in folder.iterdir() if not path.name.startswith("._")}
        super().__init__(str(folder), names)
        self.folder = folder

    def path(self, name: str) -> Path:
        return self.folder / name

    def shapes_in(self, name: str) -> Shapes:
        return files.safetensors_shapes(self.folder / name)


class Repository(ModelFiles):
    def __init__(self, name: str, revision: str | None, hub: ModuleType) -> None:
        self.api = hub.HfApi()
        with _asking(f"{name}: is no file or folder, and"):
            names = self.api.list_repo_files(name, revision=revision)
        super().__init__(name, {name for name in names if "/" not in name}, revision)

    def path(self, name: str) -> Path:
        with _asking(f"{self.label}: for {name},"):
            return Path(self.api.hf_hub_download(self.label, name, revision=self.revision))

    def shapes_in(self, name: str) -> Shapes:
        with _asking(f"{self.label}: for {name},"):
            header = self.api.parse_safetensors_file_metadata(
                self.label, name, revision=self.revision
            )
        return {name: list(tensor.shape) for name, tensor in header.tensors.items()}

    def shards_to_read(self, shard_of: dict[str, str], wanted: Callable[[str], bool]) -> set[str]:
        """Each header costs a request, and a model may have hundreds."""
        return {shard for name, shard in shard_of.items() if wanted(name)}


def locate(argument: str, revision: str | None = None) -> tuple[ModelFiles, str | None]:
    """The model, and the name of one of its files if that is what `argument` is."""
    path = Path(argument)
    with files.blaming(path):
        if path.is_file():
            return Folder(path.parent), path.name
        on_hub = None if path.exists() else _HUB_NAME.fullmatch(argument)
    if not on_hub or argument.lower().endswith(_FILE_SUFFIXES):
        return Folder(path), None
    name, revision = on_hub["repository"], on_hub["revision"] or revision
    hub = library("huggingface_hub", "hub", f"{argument}: is no file or folder, and a hub name")
    importlib.import_module("huggingface_hub.utils").disable_progress_bars()
    if importlib.import_module("huggingface_hub.constants").HF_HUB_OFFLINE:
        with _asking(f"{argument}: is no file or folder, and offline"):
            return Folder(
                Path(hub.snapshot_download(name, revision=revision, local_files_only=True))
            ), None
    return Repository(name, revision, hub), None


@contextmanager
def _asking(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Their classes are those of whichever HTTP client is in use.
        answer = " ".join(str(error).split()) or type(error).__name__
        raise UnusableError(f"{subject} huggingface_hub says: {answer}") from None
