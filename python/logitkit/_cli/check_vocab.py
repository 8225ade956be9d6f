"""logitkit check-vocab: whether every id of a model's tokenizer has a row in its embedding."""

import argparse
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from logitkit import _errors
from logitkit._check_indices import check_indices
from logitkit._cli import files, text_files
from logitkit._cli.report import Report, UnusableError, table

Tokens = Iterable[tuple[str, int]]

# What transformers' architectures, and the models' own releases, call these weights.
_EMBEDDING = re.compile(
    r"(^|\.)(embed_tokens|embed_in|embeddings?|shared|wte|(word|tok|token|tokens)_emb\w*)\.weight$"
)
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$|^output\.weight$")
_NOT_TOKENS = re.compile(r"position|token_type|vision|visual|audio")
_MOST_TOKENS_LISTED = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="MODEL_DIR", type=Path, help="holds a tokenizer and safetensors weights")
    add("--ids", metavar="FILE", help="also check these ids")
    add("--ignore-index", type=int, metavar="ID", help="an id in FILE that needs no row")
    add("--table", metavar="NAME", help="the embedding's weight (default: found by its name)")


def run(flags: argparse.Namespace) -> Report:
    with files.blaming(flags.folder):
        names = {path.name for path in flags.folder.iterdir()}
    shapes = _weight_shapes(flags.folder, names)
    name = _table_name(shapes, flags)
    rows = shapes[name][0]
    lines: list[tuple[str, object]] = [("table", f"{name}, {rows} rows")]
    problems = []

    tokens = _tokens(flags.folder, names)
    if not tokens and flags.ids is None:
        raise UnusableError(
            f"{flags.folder}: holds no tokenizer.json, vocab.json or vocab.txt. Save the tokenizer "
            "there with save_pretrained, or pass --ids."
        )
    largest = max(tokens, default=None)
    beyond = sorted(id for id in tokens if id >= rows)
    if largest is not None:
        spare = f"; {rows - largest - 1} rows are padding" if largest + 1 < rows else ""
        lines.append(("tokenizer", f"largest id {largest}, {tokens[largest]!r}{spare}"))
    if beyond:
        listed = [f"{tokens[id]!r} ({id})" for id in beyond[:_MOST_TOKENS_LISTED]]
        more = f" and {len(beyond) - len(listed)} more" if len(beyond) > len(listed) else ""
        problems.append(
            f"no row for {', '.join(listed)}{more}. Call "
            f"model.resize_token_embeddings({beyond[-1] + 1}) and save the model again."
        )
    if flags.ids is not None:
        if problem := _check_ids(flags, rows):
            problems.append(problem)
        else:
            lines.append(("ids", f"every id of {flags.ids} has a row"))

    lines += [("FAILED", problem) for problem in problems] or [("result", "ok")]
    facts = {
        "table": name,
        "rows": rows,
        "largest_id": largest,
        "tokens_without_a_row": [{"id": id, "token": tokens[id]} for id in beyond],
        "problems": problems,
    }
    return Report(facts, table(lines), passed=not problems)


def _check_ids(flags: argparse.Namespace, rows: int) -> str | None:
    ids = files.read_tensor(flags.ids, ids=True, ragged=True)
    try:
        check_indices(ids, rows, ignore_index=flags.ignore_index)
    except _errors.IndexError as error:
        return f"{flags.ids}: {error}"
    except _errors.Error as error:
        raise UnusableError(f"{flags.ids}: {error}") from None
    return None


def _weight_shapes(folder: Path, names: set[str]) -> dict[str, list[int]]:
    """As transformers does, this prefers one whole file to an index of shards."""
    index = "model.safetensors.index.json"
    if "model.safetensors" in names:
        shards = {"model.safetensors"}
    elif index in names:
        shards = _from_json(folder / index, lambda it: set(map(str, it["weight_map"].values())))
    else:
        shards = {name for name in names if name.endswith(".safetensors")}
    if not shards:
        raise UnusableError(
            f"{folder}: holds no .safetensors weights. A pickle, such as pytorch_model.bin, is "
            "never read."
        )
    shapes = {}
    for shard in sorted(shards):
        shapes.update(files.safetensors_shapes(folder / shard))
    return shapes


def _table_name(shapes: dict[str, list[int]], flags: argparse.Namespace) -> str:
    rows = {name: shape[0] for name, shape in shapes.items() if len(shape) == 2}
    if flags.table is not None:
        if flags.table not in rows:
            raise UnusableError(f"--table is {flags.table}, but {flags.folder} has no such matrix.")
        return str(flags.table)
    # Of tied weights only one is saved, which may be the head.
    for pattern in (_EMBEDDING, _HEAD):
        found = [name for name in sorted(rows) if pattern.search(name)]
        found = [name for name in found if not _NOT_TOKENS.search(name)]
        if len({rows[name] for name in found}) > 1:
            choices = ", ".join(f"{name} ({rows[name]} rows)" for name in found)
            raise UnusableError(f"{flags.folder}: holds {choices}. Pick one with --table.")
        if found:
            return found[0]
    raise UnusableError(f"{flags.folder}: no weight is named as an embedding. Pass --table NAME.")


def _tokens(folder: Path, names: set[str]) -> dict[int, str]:
    """Every token by its id, or nothing if the folder has only added tokens and no vocabulary."""
    if "tokenizer.json" in names:
        tokens = _tokens_of(folder / "tokenizer.json", _of_fast_tokenizer)
    elif "vocab.json" in names:
        tokens = _tokens_of(folder / "vocab.json", lambda vocab: vocab.items())
    elif "vocab.txt" in names:
        with files.blaming(folder / "vocab.txt"):
            tokens = dict(enumerate(text_files.read(folder / "vocab.txt").rstrip("\n").split("\n")))
    else:
        return {}
    if "added_tokens.json" in names:
        tokens |= _tokens_of(folder / "added_tokens.json", lambda added: added.items())
    if "tokenizer_config.json" in names:
        tokens |= _tokens_of(folder / "tokenizer_config.json", _of_tokenizer_config)
    return tokens


def _of_fast_tokenizer(tokenizer: Any) -> Tokens:
    vocab = tokenizer["model"]["vocab"]
    if isinstance(vocab, dict):
        yield from vocab.items()
    else:  # A unigram model lists (piece, score).
        yield from ((piece, id) for id, (piece, _) in enumerate(vocab))
    for added in tokenizer.get("added_tokens") or ():
        yield added["content"], added["id"]


def _of_tokenizer_config(config: Any) -> Tokens:
    for id, added in (config.get("added_tokens_decoder") or {}).items():
        yield added["content"], id


def _tokens_of(path: Path, tokens: Callable[[Any], Tokens]) -> dict[int, str]:
    found: dict[int, str] = _from_json(path, lambda it: {int(id): text for text, id in tokens(it)})
    return found


def _from_json(path: Path, extract: Callable[[Any], Any]) -> Any:
    with files.blaming(path):
        content = json.loads(text_files.read(path))
        try:
            return extract(content)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            cause = f"it has no field {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"is not laid out as transformers saves it: {cause}.") from None
