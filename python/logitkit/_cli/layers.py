"""The order in which a model computed its tensors, and the layer that each belongs to."""

import re
from typing import get_args

from logitkit._cli import files

_LAYER = re.compile(r"(.*?[._/][0-9]+)(?=$|[./#\[])")
_LAYER_MODULES, _MODEL_MODULES = 4, 400
_CALL = re.compile(r"#[0-9]+")
_EMBEDDING = re.compile(r"emb(?!ed_out)|wte|wpe|input")
_HEAD = re.compile(r"head|logits|embed_out|loss")
# What a transformer's modules are called, in the order in which they run among their siblings.
_SIBLINGS = [
    re.compile(pattern)
    for pattern in (
        r"^(input_layernorm|ln_?1|norm_?1|att\w*_norm)$",
        r"^([qkv]_proj|w[qkv]|c_attn|gate_proj|c_fc|fc1)$|att(n|ention)$",
        r"norm|^ln|^act|^up_proj",
    )
]


def in_order(*sources: files.Source) -> tuple[files.Order, list[str]]:
    """Every name, in the most telling order that a file has. The first file wins a tie."""
    ranked = sorted(sources, key=lambda source: get_args(files.Order).index(source.order))
    names = list(dict.fromkeys(name for source in ranked for name in source.readers))
    order = ranked[0].order
    return order, sorted(names, key=_guessed_place) if order == "names" else names


def layer_of(name: str) -> str:
    """`model.layers.7` for `model.layers.7.mlp`, and `h.7#2` for `h.7.attn#2[1]`."""
    layer, call = _LAYER.match(name), _CALL.search(name)
    return layer[1] + (call[0] if call else "") if layer else name


def modules_between(previous: str, name: str) -> int:
    """About how many modules ran from one saved tensor to the next, as far as their names tell."""
    if _LAYER.match(name):
        return _LAYER_MODULES if name == layer_of(name) != layer_of(previous) else 1
    is_whole_model = _HEAD.search(name) and (not previous or _EMBEDDING.search(previous))
    return _MODEL_MODULES if is_whole_model else 1


def _guessed_place(name: str) -> tuple[int, list[tuple[int, list[str | int]]]]:
    """Embeddings, numbered layers, the rest, and the head. A module returns after its children."""
    if _LAYER.match(name):
        stage = 1
    else:
        stage = 0 if _EMBEDDING.search(name) else 3 if _HEAD.search(name) else 2
    parts = [(_rank(part), _natural(part)) for part in name.split(".")]
    return stage, [*parts, (len(_SIBLINGS) + 1, [])]


def _rank(part: str) -> int:
    ranks = (rank for rank, pattern in enumerate(_SIBLINGS) if pattern.search(part))
    return next(ranks, len(_SIBLINGS))


def _natural(part: str) -> list[str | int]:
    """2 comes before 10."""
    return [int(run) if i % 2 else run for i, run in enumerate(re.split(r"([0-9]{1,18})", part))]
