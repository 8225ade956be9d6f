"""Draws the README's chart, speed.svg, from the CPU tables of the page that lies beside it."""

import argparse
import math
import re
import textwrap
from collections.abc import Iterator, Mapping
from html import escape
from pathlib import Path
from typing import NamedTuple


class Pick(NamedTuple):
    """A row of the page, as the chart shows it."""

    label: str
    table: str  # Its title, which ends with the unit.
    row: tuple[str, ...]  # Its first cells.
    peers: Mapping[str, str]  # For each column, the name to show. The fastest is taken.
    ours: tuple[str, ...] = ("logitkit",)  # The first of these columns that the table has.


class Bar(NamedTuple):
    label: str
    ours: str
    theirs: str
    peer: str
    unit: str
    machine: str

    @property
    def speed_up(self) -> float:
        return float(self.theirs) / float(self.ours)


class Table(NamedTuple):
    machine: str
    columns: list[str]
    rows: list[list[str]]


_TORCH = {"eager": "PyTorch", "compiled": "torch.compile"}
_PEER_NAMES = {
    **_TORCH,
    "compiled, u20": "torch.compile",
    "NumPy": "NumPy",
    "onnxruntime": "onnxruntime",
}
_HEADS = {"unfused": "PyTorch", "PyTorch chunked": "torch, chunked", "TRL chunked": "TRL"}
# These tables name each row's peer in the column "fastest peer".
_NAMED_BY_THE_ROW = {"its time": ""}
_FORWARD, _BACKWARD = "Forward (ms)", "With the gradient (ms)"
_IDS, _IDS_BACKWARD = "Ids and masks, forward (ms)", "Ids and masks, with backward (ms)"
_EMBEDDING = ("embedding, 8192 ids in 49152 × 576 f32",)
_ONE_ROW, _BATCH = "1 × 128256 f32", "64 × 128256 f32"


def _along_a_row(label: str, *row: str) -> Pick:
    return Pick(label, "Along a row, ms", row, _NAMED_BY_THE_ROW)


def _sampling(label: str, filters: str) -> Pick:
    """Where llama.cpp is installed, it and logitkit are timed on the same array."""
    peers = {"PyTorch recipe": "PyTorch", "llama.cpp": "llama.cpp"}
    ours = "logitkit on an array", "logitkit"
    return Pick(label, "Sampling, ms", (_ONE_ROW, filters), peers, ours)


# Each family's usual case, and the cases where the gain is smallest.
GROUPS = {
    "Cross-entropy": [
        Pick("2048 × 49152", _FORWARD, ("2048 × 49152 f32",), _NAMED_BY_THE_ROW),
        Pick("2048 × 49152, with backward", _BACKWARD, ("2048 × 49152 f32",), _NAMED_BY_THE_ROW),
        Pick("1024 × 128256 bf16", _FORWARD, ("1024 × 128256 bf16",), _NAMED_BY_THE_ROW),
        Pick(
            "soft targets, with backward",
            _BACKWARD,
            ("1024 × 32768 f32, soft targets",),
            _NAMED_BY_THE_ROW,
        ),
        Pick(
            "fused head, with backward",
            "linear_cross_entropy with backward (ms)",
            ("2048 × 576 → 49152 f32",),
            _HEADS,
        ),
        Pick(
            "3 × 4 tensors: the cost of a call",
            "One call on a 3 × 4 float32 tensor (µs)",
            ("cross_entropy",),
            {"PyTorch": "PyTorch"},
        ),
    ],
    "Ids and masks": [
        Pick("embedding, 8192 ids", _IDS, _EMBEDDING, _PEER_NAMES),
        Pick("embedding, bf16", _IDS, ("embedding, the same in bf16",), _PEER_NAMES),
        Pick("embedding, with backward", _IDS_BACKWARD, _EMBEDDING, _TORCH),
        Pick("gather", _IDS, ("gather, 1024 a row of 2048 × 4096",), _PEER_NAMES),
        Pick(
            "masked_select, half of 16M", _IDS, ("masked_select, 16M f32, half true",), _PEER_NAMES
        ),
    ],
    "Decoding, 128256 tokens": [
        _along_a_row("argmax, one row of an array", "argmax of an array", _ONE_ROW),
        _along_a_row("softmax, 64 rows", "softmax", _BATCH),
        _along_a_row("top-k 50, 64 rows", "topk 50", _BATCH),
        _sampling("sample, top-k 50 and top-p 0.9", "top_k 50, top_p .9"),
        _sampling("sample, top-p 0.9", "top_p .9"),
    ],
}

_WIDTH, _MARGIN, _LINE = 840, 16, 22
_PLOT_LEFT, _PLOT_RIGHT, _OURS_RIGHT, _THEIRS_RIGHT = 255, 520, 635, 715
# The chart brings its own background, so that it reads on a page of either colour.
_STYLE = """
text { font: 13px sans-serif; fill: #1f2328 }
.page { fill: #ffffff } .strong { font-weight: bold } .faint { font-size: 12px; fill: #59636e }
.grid { stroke: #d8dee4 } .level { stroke: #59636e }
.faster { fill: #2a72c8 } .slower { fill: #c8570f }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .page { fill: #0d1117 } .faint { fill: #9ba5b0 }
  .grid { stroke: #30363d } .level { stroke: #9ba5b0 }
  .faster { fill: #58a0f0 } .slower { fill: #f08a45 }
}
"""


def read_tables(page: str) -> dict[str, Table]:
    tables = {}
    for section in re.findall(r"<!-- cpu \w+ -->\n(.*?)<!-- end of", page, re.DOTALL):
        machine = section.partition("\n")[0]
        for title, body in re.findall(r"^### (.+)\n\n((?:\|.*\n)+)", section, re.MULTILINE):
            lines = [[cell.strip() for cell in line[1:-1].split("|")] for line in body.splitlines()]
            tables[title] = Table(machine, lines[0], lines[2:])
    return tables


def find_bar(tables: Mapping[str, Table], pick: Pick) -> Bar | None:
    """None if the page lacks the row or its peers, as after a partial run."""
    table = tables.get(pick.table, Table("", [], []))
    for row in table.rows:
        cells = dict(zip(table.columns, row, strict=True))
        timed = [column for column in pick.peers if cells.get(column, "")[:1].isdigit()]
        if tuple(row[: len(pick.row)]) == pick.row and timed:
            best = min(timed, key=lambda column: float(cells[column]))
            peer = pick.peers[best] or _PEER_NAMES.get(cells["fastest peer"], cells["fastest peer"])
            unit = pick.table.rstrip(")")[-2:]
            ours = next(cells[column] for column in pick.ours if column in cells)
            return Bar(pick.label, ours, cells[best], peer, unit, table.machine)
    return None


class Scale:
    """Logarithmic, so that twice as slow is as long a bar as twice as fast."""

    def __init__(self, speed_ups: list[float]) -> None:
        self._low, self._high = min(0.5, *speed_ups), max(2.0, *speed_ups)
        steps = [step * 10.0**power for power in range(-2, 4) for step in (1, 3)]
        self.ticks = [step for step in steps if self._low <= step <= self._high]

    def x(self, speed_up: float) -> float:
        share = math.log(speed_up / self._low) / math.log(self._high / self._low)
        return _PLOT_LEFT + share * (_PLOT_RIGHT - _PLOT_LEFT)


def _text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    styled = f' class="{style}"' if style else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{styled}>{escape(words)}</text>'


def _axis(scale: Scale, top: int, bottom: int) -> Iterator[str]:
    for tick in scale.ticks:
        x, style = scale.x(tick), "level" if tick == 1 else "grid"
        yield f'<line class="{style}" x1="{x:.1f}" x2="{x:.1f}" y1="{top + 6}" y2="{bottom}"/>'
        yield _text(x, top, f"{tick:g}×", "middle", "faint")
    yield _text(_OURS_RIGHT, top, "logitkit", "end", "faint")
    yield _text(_THEIRS_RIGHT, top, "peer", "end", "faint")


def _row(scale: Scale, y: int, bar: Bar) -> Iterator[str]:
    left, right = sorted([scale.x(1), scale.x(bar.speed_up)])
    style = "faster" if bar.speed_up >= 1 else "slower"
    decimals = 2 if bar.speed_up < 2 else 1 if bar.speed_up < 10 else 0
    yield _text(_MARGIN + 12, y, bar.label)
    yield (
        f'<rect class="{style}" x="{left:.1f}" y="{y - 11}" width="{right - left:.1f}" '
        'height="13"/>'
    )
    yield _text(right + 5, y, f"{bar.speed_up:.{decimals}f}×", style="strong")
    yield _text(_OURS_RIGHT, y, f"{bar.ours} {bar.unit}", "end", "faint")
    yield _text(_THEIRS_RIGHT, y, f"{bar.theirs} {bar.unit}", "end", "faint")
    yield _text(_THEIRS_RIGHT + 8, y, bar.peer, style="faint")


def draw(page: str) -> str:
    tables = read_tables(page)
    groups = {
        title: [bar for pick in picks if (bar := find_bar(tables, pick))]
        for title, picks in GROUPS.items()
    }
    bars = [bar for group in groups.values() for bar in group]
    scale = Scale([1.0, *(bar.speed_up for bar in bars)])
    title = "Speed-up over the fastest peer, on the CPU"
    note = "Logarithmic scale: left of 1× logitkit is slower. Values are float32 unless named."
    parts = [_text(_MARGIN, 26, title, style="strong"), _text(_MARGIN, 44, note, style="faint")]
    top = y = 70
    rows = []
    for heading, group in groups.items():
        y += _LINE
        rows.append(_text(_MARGIN, y, heading, style="strong"))
        for bar in group:
            y += _LINE
            rows += _row(scale, y, bar)
        y += 6
    parts += [*_axis(scale, top, y), *rows]
    y += 6
    for machine in dict.fromkeys(bar.machine for bar in bars):
        for line in textwrap.wrap(machine, 120):
            y += 16
            parts.append(_text(_MARGIN, y, line, style="faint"))
    size = f'width="{_WIDTH}" height="{y + _MARGIN}"'
    start = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {_WIDTH} {y + _MARGIN}">',
        f"<title>{title}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="page" {size} rx="6"/>',
    ]
    return "\n".join([*start, *parts, "</svg>\n"])


def update(page: Path) -> None:
    page.with_name("speed.svg").write_text(draw(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", type=Path, help="docs/benchmarks.md")
    update(parser.parse_args().page)
