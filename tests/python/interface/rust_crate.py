"""The crates' public items. rustfmt starts each item in the first column, which this relies on.

Items that a macro declares are recorded by their exported name alone.
"""

import re

from interface.facts import Fact

# An item with its attributes, and then its members if it has any.
_ITEM = re.compile(
    r"^((?:#\[[^\n]*\n)*)((?:pub |impl\b)[^{;]*)(?:;|\{\}|\{\n(.*?)^\})", re.M | re.S
)


def without_comments(path):
    return re.sub(r"^ *//.*\n", "", path.read_text(), flags=re.M)


def _one_line(text):
    return " ".join(text.split()).replace("( ", "(").replace(", )", ")")


def facts(root):
    yield from _crate(root / "rust/src")
    for fact in _crate(root / "rust/logitkit-candle/src"):
        yield fact._replace(name=f"logitkit_candle::{fact.name}")


def _crate(folder):
    lib = without_comments(folder / "lib.rs")
    exports = re.findall(r"^pub use (\w+)::([^;]*);", lib, re.M)
    names = {name for _, listed in exports for name in re.findall(r"\w+", listed)}
    yield from (Fact(name, "exported") for name in sorted(names))
    modules = re.findall(r"^pub mod (\w+);", lib, re.M)
    for path in sorted(set(folder.glob("*.rs")) - {folder / "ffi.rs"}):
        for attributes, head, body in _ITEM.findall(without_comments(path)):
            name = re.search(r"(?:.* for|impl(?:<.*?>)?|pub \w+) (\w+)", head)[1]
            if name in names:
                yield from _item(name, attributes, _one_line(head), body)
            elif path.stem in modules and head.startswith("pub "):
                yield from _item(f"{path.stem}::{name}", attributes, _one_line(head), body)


def _item(name, attributes, head, body):
    if head.startswith("impl") and " for " not in head:
        for method, rest in re.findall(r"^    pub (?:const )?fn (\w+)([^{]*)", body, re.M):
            yield Fact(f"{name}::{method}", _one_line(rest))
        return
    # The fields of a tuple struct are private unless they say otherwise.
    yield Fact(name, re.sub(r"^(pub struct \w+)\((?!pub).*", r"\1", head))
    for derived in re.findall(r"derive\((.*)\)", attributes):
        yield from (Fact(name, f"derives {one}") for one in derived.split(", "))
    if head.startswith("pub struct"):
        for field, kind in re.findall(r"^    pub (\w+): (.*),", body, re.M):
            yield Fact(f"{name}.{field}", kind)
    elif head.startswith("pub enum"):
        variants = re.findall(r"^    (#\[default\]\s*)?(\w+)(\(.*\))?", body, re.M)
        for place, (default, variant, payload) in enumerate(variants):
            text = f"variant {place}{payload}" + ", the default" * bool(default)
            yield Fact(f"{name}::{variant}", text)
