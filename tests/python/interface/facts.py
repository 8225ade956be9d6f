"""What a record consists of, and when a later interface breaks it."""

import collections
from typing import NamedTuple


class Fact(NamedTuple):
    name: str
    text: str
    # What an earlier release may have recorded, such that its users' code still works.
    earlier_texts: tuple[str, ...] = ()


def signature(name, parameters, optional, result=""):
    """A function whose last `optional` parameters have defaults, and so may have been added."""
    counts = range(len(parameters), len(parameters) - optional - 1, -1)
    text, *shorter = [f"({', '.join(parameters[:count])}){result}" for count in counts]
    return Fact(name, text, tuple(shorter))


def as_record(facts):
    return "".join(f"{fact.name}: {fact.text}\n" for fact in facts)


def breaks(record, facts):
    """A message for each line of `record` that `facts` no longer bear out."""
    today = collections.defaultdict(list)
    for fact in facts:
        today[fact.name].append(fact)
    messages = []
    for line in record.splitlines():
        name, text = line.split(": ", 1)
        if not any(text in (fact.text, *fact.earlier_texts) for fact in today[name]):
            now = " or ".join(f"`{fact.text}`" for fact in today[name]) or "gone"
            messages.append(f"{name} was released as `{text}`, and is now {now}.")
    return messages
