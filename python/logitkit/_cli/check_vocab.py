"""logitkit check-vocab: whether every id of a model's tokenizer has a row in its embedding."""

import argparse
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from logitkit import _errors
from logitkit._check_indices import check_indices
from logitkit._cli import files, gguf_file, model_files, nested, vocabulary
from logitkit._cli.model_files import ADAPTER_WEIGHTS, Folder, ModelFiles, Shapes
from logitkit._cli.report import Report, UnusableError, reworded, table

# What transformers' architectures, the models' own releases and GGUF call these weights. peft puts
# a wrapper's name between the module and its weight.
_WEIGHT = r"(\.(token_adapter|base_layer|modules_to_save))*\.weight$"
_EMBEDDING = re.compile(
    rf"(^|\.)(embed_tokens|embed_in|embeddings?|shared|wte|(word|tok|token|tokens)_emb\w*){_WEIGHT}"
)
_HEAD = re.compile(rf"((^|\.)(lm_head|embed_out)|^output){_WEIGHT}")
_NOT_TOKENS = re.compile(r"position|token_type|vision|visual|audio")
# A model replaces these ids with features before the lookup, so many give them no row.
_PLACEHOLDER = re.compile(r"(image|img|video|audio|vision|speech|media)\w*$")
# Tables are padded to a multiple of 64 to 1024. Phi-2's 905 spare rows of 51200 are many.
_SPARE_ROWS, _SPARE_SHARE = 128, 0.05
_MOST_LISTED = 5


@dataclass
class _Model:
    shapes: Shapes
    tokenizer: vocabulary.Vocabulary | None
    named_ids: list[tuple[str, int]]
    warnings: list[str] = field(default_factory=list)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        metavar="MODEL",
        help="a model's or adapter's folder, one of its files, or a hub name",
    )
    add("--ids", metavar="FILE", help="also check these ids")
    add("--ignore-index", type=int, metavar="ID", help="an id in FILE that needs no row")
    add("--table", metavar="NAME", help="the embedding's weight (default: found by its name)")


def run(flags: argparse.Namespace) -> Report:
    model = _read(flags)
    name = _table_name(model.shapes, flags)
    rows = model.shapes[name][0]
    lines: list[tuple[str, object]] = [("table", f"{name}, {rows} rows")]
    warnings = model.warnings + (model.tokenizer.warnings if model.tokenizer else [])

    tokens = model.tokenizer.tokens if model.tokenizer else {}
    if not tokens and flags.ids is None:
        raise UnusableError(
            f"{flags.folder}: holds no tokenizer.json, vocab.json, vocab.txt or SentencePiece "
            "model. Save the tokenizer there with save_pretrained, or pass --ids."
        )
    largest = max(tokens, default=None)
    if largest is not None:
        spare = rows - largest - 1
        is_padding = spare <= max(_SPARE_ROWS, _SPARE_SHARE * rows)
        padding = f"; {spare} rows are padding" if spare > 0 and is_padding else ""
        lines.append(("tokenizer", f"largest id {largest}, {tokens[largest]!r}{padding}"))
        if not is_padding:
            warnings.append(
                f"{spare} rows have no token, which is more than padding explains. The tokenizer "
                "and the weights may not belong together."
            )
        warnings += _short_heads(model.shapes, name, largest)

    outside = sorted(id for id in tokens if not 0 <= id < rows)
    problems = _token_problems({id: tokens[id] for id in outside})
    named_outside: dict[str, list[int]] = {}
    for place, id in dict.fromkeys(model.named_ids):
        if not 0 <= id < rows:
            named_outside.setdefault(place, []).append(id)
    for place, ids in named_outside.items():
        problem = f"no row for {_listed(list(map(str, ids)))}, which {place} names."
        if _PLACEHOLDER.search(place):
            warnings.append(f"{problem} That is fine if the model replaces it before the lookup.")
        else:
            problems.append(problem)
    if flags.ids is not None:
        if found := _check_ids(flags, rows):
            problems.append(found)
        else:
            lines.append(("ids", f"every id of {flags.ids} has a row"))

    lines += [("warning", warning) for warning in warnings]
    lines += [("FAILED", problem) for problem in problems] or [("result", "ok")]
    facts = {
        "table": name,
        "rows": rows,
        "largest_id": largest,
        "tokens_without_a_row": [{"id": id, "token": tokens[id]} for id in outside],
        "problems": problems,
        "warnings": warnings,
    }
    return Report(facts, table(lines), passed=not problems)


def _read(flags: argparse.Namespace) -> _Model:
    source, picked = model_files.locate(flags.folder or ".")
    if isinstance(source, Folder):
        ggufs = sorted(name for name in source.names if name.lower().endswith(".gguf"))
        if not picked and len(ggufs) == 1 and not source.weight_files():
            picked = ggufs[0]
        if picked in ggufs:
            return _Model(*gguf_file.read(source.path(picked)))
    if picked and not picked.endswith((".safetensors", ".json", ".txt", ".model", ".spm")):
        raise UnusableError(
            f"{flags.folder}: is not a .safetensors, .gguf, config or tokenizer file. A pickle is "
            "never read."
        )

    def is_table(name: str) -> bool:
        return bool(name == flags.table if flags.table else _matches(_EMBEDDING, [name]))

    def shapes_of(source: ModelFiles, picked: str | None) -> Shapes:
        weights = picked if picked in source.weight_files() else None
        return source.shapes(lambda name: is_table(name) or bool(_HEAD.search(name)), weights)

    model = _Model({}, None, vocabulary.named_ids(source))
    base: ModelFiles | None = None
    if "adapter_config.json" not in source.names or picked in source.weight_files():
        model.shapes = shapes_of(source, picked)
    else:
        # A resized table is saved with the adapter, and replaces the base model's.
        if ADAPTER_WEIGHTS in source.names:
            model.shapes = source.shapes_in(ADAPTER_WEIGHTS)
        has_table = any(map(is_table, model.shapes))
        try:
            base = source if source.weight_files() else _base_of(source)
        except UnusableError as error:
            if not has_table:
                raise
            model.warnings.append(f"{error} Only the adapter's own files are checked.")
        if base is not None:
            model.named_ids += vocabulary.named_ids(base)
            if not has_table:
                model.shapes = shapes_of(base, None) | model.shapes
    try:
        model.tokenizer = vocabulary.of_tokenizer(source, picked)
        if model.tokenizer is None and base is not None:
            model.tokenizer = vocabulary.of_tokenizer(base, None)
    except model_files.MissingExtraError as error:
        if flags.ids is None:
            raise
        model.warnings.append(f"{error} The tokenizer is not checked.")
    return model


def _base_of(adapter: ModelFiles) -> ModelFiles:
    name, revision = adapter.from_json(
        "adapter_config.json", lambda it: (it.get("base_model_name_or_path"), it.get("revision"))
    )
    if not name:
        raise UnusableError(f"{adapter.label}: is an adapter that names no base model.")
    try:
        return model_files.locate(str(name), revision)[0]
    except UnusableError as error:
        raise UnusableError(f"{adapter.label}: is an adapter, whose base model {error}") from None


def _matches(pattern: re.Pattern[str], names: Iterable[str]) -> list[str]:
    return [name for name in sorted(names) if pattern.search(name) and not _NOT_TOKENS.search(name)]


def _table_name(shapes: Shapes, flags: argparse.Namespace) -> str:
    rows = {name: shape[0] for name, shape in shapes.items() if len(shape) == 2}
    if flags.table is not None:
        if flags.table not in rows:
            raise UnusableError(f"--table is {flags.table}, but {flags.folder} has no such matrix.")
        return str(flags.table)
    # Of tied weights only one is saved, which may be the head.
    for pattern in (_EMBEDDING, _HEAD):
        found = _matches(pattern, rows)
        if len({rows[name] for name in found}) > 1:
            choices = ", ".join(f"{name} ({rows[name]} rows)" for name in found)
            raise UnusableError(f"{flags.folder}: holds {choices}. Pick one with --table.")
        if found:
            return found[0]
    raise UnusableError(f"{flags.folder}: no weight is named as an embedding. Pass --table NAME.")


def _short_heads(shapes: Shapes, embedding: str, largest: int) -> list[str]:
    return [
        f"{name} has only {shapes[name][0]} rows, so later ids cannot be labels or be generated."
        for name in _matches(_HEAD, shapes)
        if len(shapes[name]) == 2 and shapes[name][0] <= largest < shapes[embedding][0]
    ]


def _token_problems(outside: dict[int, str]) -> list[str]:
    problems = []
    negative, beyond = [id for id in outside if id < 0], [id for id in outside if id >= 0]
    for ids in filter(None, (negative, beyond)):
        resize = f"Call model.resize_token_embeddings({ids[-1] + 1}) and save the model again."
        advice = "An id cannot be negative." if ids is negative else resize
        listed = _listed([f"{outside[id]!r} ({id})" for id in ids])
        problems.append(f"no row for {listed}. {advice}")
    return problems


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MOST_LISTED} more" if len(items) > _MOST_LISTED else ""
    return ", ".join(items[:_MOST_LISTED]) + more


def _check_ids(flags: argparse.Namespace, rows: int) -> str | None:
    ids = files.read_ragged_ids(flags.ids)
    values = ids.values if isinstance(ids, nested.Ragged) else ids
    try:
        check_indices(values, rows, ignore_index=flags.ignore_index)
    except _errors.IndexError as error:
        if isinstance(ids, nested.Ragged):
            [index] = error.position
            error.args = (str(error).replace(f"[{index}]", str(ids.position(index) or ""), 1),)
        return str(reworded(error, flags.ids))
    except _errors.Error as error:
        raise UnusableError(str(reworded(error, flags.ids))) from None
    return None
