"""Reads numbers under an optional header. A ValueError's message follows the file's name."""

import csv
import io
import re
from typing import Any, Literal

from logitkit._cli import printed
from logitkit._cli.report import shortened

# What the caller expects. Whole numbers may have thousands separators, and floats decimal commas.
Content = Literal["ids", "floats", "any"]

_COMMENT = re.compile(r"#([^\S\n].*)?$", re.MULTILINE)  # Not a spreadsheet's #N/A.
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_FIRST_LINE = re.compile(r"^(?:[^\S\n]|[,;])*[^\s,;].*", re.MULTILINE)
_NAME = re.compile(r"(?!(na|n/a|null|none|true|false)$)[^\W\d].*", re.IGNORECASE)
_NUMBERED = re.compile(r"(\D*)[0-9]+")
_INDEX_NAMES = ("", "Unnamed: 0")  # What pandas writes above its row numbers.
_DOTTED_THOUSAND = re.compile(r"(?<![\w.])[0-9]{1,3}\.000(?!\w)")
_FRACTION = re.compile(r"\.0*[1-9]")
_CELL = re.compile(r"[^\s;]+")
_COMMA_THOUSANDS = re.compile(r'"?[-+]?[0-9]{1,3},[0-9]{3}"?')  # No id has two.
_DECIMAL_COMMA = re.compile(r'"?[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?"?')


def parse(original: str, content: Content) -> Any:
    """Nested lists of numbers, or a dict of them by the header's names."""
    text = _COMMENT.sub("", original)
    if printed.begins(text):
        return printed.parse(text)
    first = _FIRST_LINE.search(text)
    if first is None:
        raise ValueError("is empty.")
    delimiter = next((mark for mark in "\t;," if mark in first[0]), " ")
    names = [name.strip() for name in next(_reader(first[0].strip(" "), delimiter))]
    while not names[-1] and len(names) > 1:
        names.pop()
    if not _is_header(names):
        return _rows(text, content)

    body = text[: first.start()] + text[first.end() :]  # The lines keep their numbers.
    row = _FIRST_LINE.search(body, first.start())
    if row is None:
        raise ValueError(f"holds no numbers, only {shortened(first[0].strip())!r}.")
    if delimiter == " " and (printed.begins(body) or len(row[0].split()) != len(names)):
        names = [" ".join(names)]
    if len(names) == 1 and not row[0].startswith('"['):
        return {names[0]: printed.parse(body) if printed.begins(body) else _rows(body, content)}
    # Beside the numbers there may be prose, in which a # is no comment.
    above = text.count("\n", 0, first.end()) + 1
    return _columns(names, "\n" * above + original.split("\n", above)[-1], delimiter, content)


def _reader(text: str, delimiter: str) -> Any:
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole sequence.
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _is_header(names: list[str]) -> bool:
    if names == ["", *map(str, range(len(names) - 1))]:  # A DataFrame that was made of an array.
        return len(names) > 1
    named = names[1:] if names[0] == "" else names
    return all(_NAME.fullmatch(name) and printed.number(name) is None for name in named)


def _rows(text: str, content: Content) -> list[Any]:
    _refuse_ambiguous(text, content)
    rows = [
        [_number(word, line, content) for word in _SEPARATOR.split(stripped)]
        for line, whole in enumerate(text.split("\n"), start=1)
        if (stripped := whole.strip().rstrip(",; \t"))
    ]
    if all(len(row) == 1 for row in rows):
        return [row[0] for row in rows]
    return rows[0] if len(rows) == 1 else rows


def _number(word: str, line: int, content: Content) -> int | float:
    found = printed.number(word[1:-1] if word[:1] == word[-1:] == '"' else word)
    if found is None:
        raise ValueError(
            f"line {line} has {shortened(word)!r} in place of a number. Text holds numbers with "
            "spaces or commas between them, under at most one line of names. '# ' starts a comment."
        )
    # np.savetxt writes ids as floats, and integers are compared without a tolerance.
    return int(found) if content == "any" and found % 1 == 0 and abs(found) < 2**63 else found


def _refuse_ambiguous(text: str, content: Content) -> None:
    """Refuses 12.000 and 12,000 where they may mean 12000, and 0,5 where it may mean 0.5."""
    found, meaning = None, "a thousands separator"
    if "." in text:
        if content != "floats" and not _FRACTION.search(text):
            found = _DOTTED_THOUSAND.search(text)
    elif "," in text:
        pattern = _DECIMAL_COMMA if content == "floats" else _COMMA_THOUSANDS
        count = with_comma = 0
        for cell in _CELL.finditer(text):
            count += 1
            if "," in cell[0].rstrip(","):
                if not pattern.fullmatch(cell[0]):
                    return
                found, with_comma = found or cell, with_comma + 1
        if content == "floats":
            meaning = "a decimal comma"
        if count == 1 or (content != "floats" and with_comma == count):
            return
    if found:
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(
            f"line {line} has {shortened(found[0])!r}, which may hold {meaning}. Write numbers as "
            "12000 and 0.5, with a space after any comma between them."
        )


def _columns(names: list[str], body: str, delimiter: str, content: Content) -> Any:
    rows, reader = [], _reader(body, delimiter)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        if not any(cells):
            continue
        if len(cells) < len(names) or any(cells[len(names) :]):
            raise ValueError(
                f"line {reader.line_num} has {len(cells)} values, but the header, "
                f"{shortened(delimiter.join(names))!r}, has {len(names)} names."
            )
        rows.append([_cell(cell, content) for cell in cells[: len(names)]])
    if names[0] in _INDEX_NAMES:
        names, rows = names[1:], [row[1:] for row in rows]
    stems = {found[1] if (found := _NUMBERED.fullmatch(name)) else None for name in names}
    if len(names) > 1 and len(stems) == 1 and None not in stems:  # As in logit_0, logit_1.
        return rows
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"has two columns named {shortened(twice)!r}.")
    return {name: [row[column] for row in rows] for column, name in enumerate(names)}


def _cell(cell: str, content: Content) -> Any:
    """Any other text stays text. It is an error only if its column is read."""
    if content == "ids" and _DOTTED_THOUSAND.fullmatch(cell):
        return cell
    is_list = printed.begins(cell) and cell[0] != "("  # A spreadsheet may write -100 as (100).
    try:
        found = printed.parse(cell) if is_list else printed.number(cell)
    except ValueError:
        return cell
    return cell if found is None else found
