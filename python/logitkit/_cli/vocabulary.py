"""Every id that a model's tokenizer can produce, and every id that its configs name."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from logitkit._cli import files, text_files
from logitkit._cli.model_files import ModelFiles, library

_SENTENCEPIECE_SUFFIXES = (".model", ".spm")
_PLAIN_CLASSES = (None, "PreTrainedTokenizerFast", "TokenizersBackend")
_MAX_SENTINELS = 1 << 20  # T5 has 100. Any table is too small for more than these.
_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_ID_FIELD = re.compile(
    r".*_token_(ids?|index|indices)|.*suppress_tokens|.*_words_ids|(lang|task)_to_id"
)
# Other sections, such as audio_config, describe other tables.
_TEXT_SECTION = re.compile(r"decoder|(text|llm|language|thinker)\w*_config")


@dataclass
class Vocabulary:
    """`tokens` has each token by its id, and `size` is the id that the next new token gets."""

    tokens: dict[int, str]
    size: int
    known: set[str] = field(init=False)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.known = set(self.tokens.values())

    def add(self, token: Any, id: Any = None) -> None:
        """As in `tokenizers`, a new token gets the next id, whichever id its file states."""
        text = str(token["content"] if isinstance(token, dict) else token)
        if text not in self.known:
            self.known.add(text)
            self.tokens.setdefault(self.size, text)
            self.size += 1
        if id is not None:
            self.tokens[int(id)] = text


def of_list(pieces: list[str]) -> Vocabulary:
    return Vocabulary(dict(enumerate(pieces)), len(pieces))


def of_tokenizer(model: ModelFiles, picked: str | None) -> Vocabulary | None:
    """None if there is no vocabulary. `picked` is a file that the user named."""
    vocabulary = _base(model, picked)
    if vocabulary is None:
        return None
    # Tokens with ids come first, because they decide which ids are left for the others.
    for name, add in (
        ("added_tokens.json", _add_by_id),
        ("tokenizer_config.json", _add_from_config),
        ("special_tokens_map.json", _add_from_config),
    ):
        if name in model.names:
            model.from_json(name, partial(add, vocabulary))
    if "tokenizer_config.json" in model.names:
        _add_from_class(vocabulary, model)
    return vocabulary


def named_ids(model: ModelFiles) -> list[tuple[str, int]]:
    """Each id, after the file and the field that name it."""
    return [
        (f"{name}'s {key}", id)
        for name in _CONFIGS
        if name in model.names
        for key, id in model.from_json(name, lambda config: list(_ids_in(config)))
    ]


def _base(model: ModelFiles, picked: str | None) -> Vocabulary | None:
    pieces = sorted(name for name in model.names if name.endswith(_SENTENCEPIECE_SUFFIXES))
    choices = ["tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model", *pieces]
    name = picked if picked in choices else next((it for it in choices if it in model.names), None)
    if name is None:
        return None
    if name == "tokenizer.json":
        return model.from_json(name, _of_fast_tokenizer)
    if name == "vocab.json":
        return model.from_json(name, _of_vocab)
    path = model.path(name)
    with files.blaming(path):
        if name == "vocab.txt":
            return of_list(text_files.read(path).rstrip("\n").split("\n"))
        sentencepiece = library("sentencepiece", "sentencepiece", f"{path}: a SentencePiece model")
        try:
            processor = sentencepiece.SentencePieceProcessor(model_file=str(path))
        except RuntimeError as error:
            raise ValueError(f"is truncated, or not a SentencePiece model: {error}") from None
        return of_list(processor.id_to_piece(list(range(len(processor)))))


def _of_vocab(vocab: Any) -> Vocabulary:
    if isinstance(vocab, list):  # A unigram model lists (piece, score).
        return of_list([piece for piece, _ in vocab])
    vocabulary = Vocabulary({int(id): text for text, id in vocab.items()}, len(vocab))
    vocabulary.known.update(vocab)  # Two tokens may share an id.
    return vocabulary


def _of_fast_tokenizer(tokenizer: Any) -> Vocabulary:
    vocabulary = _of_vocab(tokenizer["model"]["vocab"])
    for added in tokenizer.get("added_tokens") or ():
        vocabulary.add(added, added["id"])
    # These ids are emitted as they stand, whether or not the vocabulary has them.
    inserted = list(_inserted_by(tokenizer.get("post_processor") or {}))
    if padding := tokenizer.get("padding"):
        inserted.append((padding["pad_token"], padding["pad_id"]))
    for text, id in inserted:
        vocabulary.tokens.setdefault(int(id), text)
    return vocabulary


def _inserted_by(processor: Any) -> Iterator[tuple[str, int]]:
    for inner in processor.get("processors", ()):
        yield from _inserted_by(inner)
    for text, special in processor.get("special_tokens", {}).items():
        yield from ((text, id) for id in special["ids"])
    yield from (processor[key] for key in ("cls", "sep") if key in processor)


def _add_by_id(vocabulary: Vocabulary, added: Any) -> None:
    for text in sorted(added, key=added.get):
        vocabulary.add(text, added[text])


def _add_from_config(vocabulary: Vocabulary, config: Any) -> None:
    """transformers adds each special token that the vocabulary lacks, in this order."""
    added = config.get("added_tokens_decoder") or {}
    for id in sorted(added, key=int):
        vocabulary.add(added[id], id)
    standard = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
    tokens = [config.get(key) for key in (*standard, *config) if key.endswith("_token")]
    for key in "extra_special_tokens", "additional_special_tokens":
        more = config.get(key) or ()
        tokens += more.values() if isinstance(more, dict) else more
    tokens += (f"<extra_id_{n}>" for n in range(min(config.get("extra_ids") or 0, _MAX_SENTINELS)))
    for token in tokens:
        if token and isinstance(token, (str, dict)):  # add_bos_token, for one, is a flag.
            vocabulary.add(token)


def _add_from_class(vocabulary: Vocabulary, model: ModelFiles) -> None:
    """Code Llama's class adds tokens that no file names, and XLM-R's renumbers SentencePiece's."""
    name = model.from_json("tokenizer_config.json", lambda config: config.get("tokenizer_class"))
    if name in _PLAIN_CLASSES:
        return
    logging.disable(logging.WARNING)
    try:
        transformers = library("transformers", "transformers", "it")
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            model.label, revision=model.revision, trust_remote_code=False
        )
        vocabulary.tokens.update((id, text) for text, id in tokenizer.get_vocab().items())
    except Exception as error:  # Each class fails in its own way, and the files still tell most.
        cause = str(error).strip().partition("\n")[0]
        vocabulary.warnings.append(f"tokens that {name} itself adds are not checked: {cause}")
    finally:
        logging.disable(logging.NOTSET)


def _ids_in(config: Any, section: str = "") -> Iterator[tuple[str, int]]:
    for key, value in config.items():
        if _TEXT_SECTION.fullmatch(key) and isinstance(value, dict):
            yield from _ids_in(value, f"{section}{key}.")
            continue
        if key == "forced_decoder_ids":
            value = [id for _position, id in value or ()]
        elif key == "sequence_bias" and isinstance(value, list):
            value = [ids for ids, _bias in value]
        elif not _ID_FIELD.fullmatch(key):
            continue
        yield from ((section + key, id) for id in _integers_in(value))


def _integers_in(value: Any) -> Iterator[int]:
    if isinstance(value, (list, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _integers_in(item)
    elif re.fullmatch(r"-?[0-9]+(\.0)?", str(value)):
        yield int(str(value).removesuffix(".0"))
