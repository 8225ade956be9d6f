"""Estimates the hot CUDA kernels from their machine code, without a GPU.

It prints a Markdown table. docs/benchmarks.md says how to read it.
"""

import argparse
import functools
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# What a multiprocessor of an H100 holds.
REGISTERS = 65536
MOST_WARPS = 64
SHARED_BYTES = 227 << 10
WARP = 32
PACK_BYTES = 16
SPAN_BYTES = 8 << 10  # Spans::kSpanPacks packs.

TYPES = {"bf16": ("BFloat16", 2), "f32": ("float", 4)}


@dataclass(frozen=True)
class Hot:
    """A row of the table."""

    label: str
    source: str
    pattern: str  # Finds the kernel's demangled name. {} stands for the element type.
    # The most exponentials an element in one loop. It rules out the branches of other options.
    exps: int = 1
    inputs: int = 1
    block_warps: int = 8
    has_spans: bool = True


def loss(label: str, kernel: str, variant: int, exps: int = 1) -> Hot:
    return Hot(label, "cross_entropy", rf"{kernel}<LossRow<{{}}, \(Variant\){variant}>", exps)


HOT = [
    loss("loss", "scan_spans", 0),
    loss("loss, smoothing", "scan_spans", 1),
    loss("loss, softcap", "scan_spans", 2, exps=3),
    loss("backward", "write_spans", 0),
    loss("backward, softcap", "write_spans", 2, exps=3),
    loss("loss with gradient", "staged_rows", 0),
    loss("loss with gradient, smoothing", "staged_rows", 1),
    loss("loss with gradient, softcap", "staged_rows", 2, exps=3),
    Hot("entropy", "token_logprobs", "scan_spans<EntropyRow<{}>"),
    Hot("softmax", "softmax", "staged_rows<SoftmaxRow<{}, 1>"),
    Hot("softmax backward", "softmax", "staged_rows<SoftmaxRow<{}, 2>", inputs=2, block_warps=4),
    Hot("sample", "sample", "sample_rows<{}, false>", block_warps=16, has_spans=False),
    Hot("topk", "topk", "rank_rows<{}>", block_warps=16, has_spans=False),
]


class Instruction(NamedTuple):
    opcode: str
    is_conditional: bool
    target: int | None  # The index of the instruction that a branch goes to.

    @property
    def loads_pack(self) -> bool:
        return re.match(r"LD[GS]?\..*128", self.opcode) is not None and not self.is_conditional

    @property
    def stores_pack(self) -> bool:
        return re.match(r"STG?\..*128", self.opcode) is not None


class Work(NamedTuple):
    """What a path through the code does."""

    exps: int = 0
    stores: int = 0
    loads: int = 0

    def after(self, instruction: Instruction) -> "Work":
        return Work(
            self.exps + (instruction.opcode == "MUFU.EX2"),
            self.stores + instruction.stores_pack,
            self.loads + instruction.loads_pack,
        )


class Cost(NamedTuple):
    instructions: int = 0
    special: int = 0  # Of those, on the special function unit: exponentials and reciprocals.

    def after(self, instruction: Instruction) -> "Cost":
        return Cost(self.instructions + 1, self.special + instruction.opcode.startswith("MUFU"))


class Loop(NamedTuple):
    first: int
    last: int
    packs: int  # Loaded back to back, and so in flight together.


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int
    code: Sequence[Instruction]

    def paths(self, first: int, last: int) -> dict[Work, Cost]:
        """The cheapest path from `first` through `last` for each kind of work. None goes back."""
        reaching: dict[int, dict[Work, Cost]] = {first: {Work(): Cost()}}
        for index in range(first, last + 1):
            instruction = self.code[index]
            done = {
                work.after(instruction): cost.after(instruction)
                for work, cost in reaching.pop(index, {}).items()
            }
            if index == last:
                return done
            leaves = instruction.target is not None or instruction.opcode == "EXIT"
            successors = [] if leaves and not instruction.is_conditional else [index + 1]
            if instruction.target is not None and instruction.target > index:
                successors.append(instruction.target)
            for successor in successors:
                known = reaching.setdefault(successor, {})
                for work, cost in done.items():
                    known[work] = min(cost, known.get(work, cost))
        return {}

    def loops(self) -> list[Loop]:
        """The innermost loops that load whole packs."""
        ends = {
            instruction.target: index
            for index, instruction in enumerate(self.code)
            if instruction.target is not None and instruction.target < index
        }
        found = []
        for first, last in sorted(ends.items()):
            run = longest = 0
            for instruction in self.code[first:last]:
                run = 0 if instruction.target is not None else run + instruction.loads_pack
                longest = max(longest, run)
            if longest:
                found.append(Loop(first, last, longest))
        return [
            outer
            for outer in found
            if not any(outer.first < inner.first <= outer.last for inner in found)
        ]


def parse_code(listing: str) -> Iterator[Instruction]:
    pattern = r"/\*[0-9a-f]{4,}\*/ +(@!?U?P\w+ +)?([\w.]+)([^;]*);"
    for predicate, opcode, operands in re.findall(pattern, listing):
        address = re.search(r"0x([0-9a-f]+)\s*$", operands) if opcode.startswith("BRA") else None
        # A branch with an operand before its address, such as BRA.DIV, has a condition too.
        is_conditional = bool(predicate) or (address is not None and "," in operands)
        yield Instruction(opcode, is_conditional, int(address[1], 16) // 16 if address else None)


@functools.cache
def read_kernels(path: Path) -> list[Kernel]:
    def dump(option: str) -> str:
        command = ["cuobjdump", option, "--gpu-architecture", "sm_90", str(path)]
        mangled = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        plain = subprocess.run(["c++filt"], input=mangled, check=True, stdout=subprocess.PIPE)
        return re.sub(r"logitkit::|cuda::|\(anonymous namespace\)::", "", plain.stdout.decode())

    registers = dict(re.findall(r"Function (.+):\n +REG:(\d+)", dump("--dump-resource-usage")))
    sections = (part.partition("\n") for part in dump("--dump-sass").split("Function : ")[1:])
    return [Kernel(name, int(registers[name]), [*parse_code(text)]) for name, _, text in sections]


def cost_of_element(kernel: Kernel, hot: Hot, element_bytes: int) -> tuple[float, float]:
    """Instructions and special functions an element, for aligned rows that fill their spans."""
    instructions = special = 0.0
    outside = start = 0
    for loop in kernel.loops():
        elements = loop.packs // hot.inputs * PACK_BYTES // element_bytes
        most_exps = hot.exps * elements + loop.packs
        paths = {
            work: cost
            for work, cost in kernel.paths(loop.first, loop.last).items()
            if work.loads >= loop.packs and elements <= work.exps <= most_exps
        }
        if elements == 0 or not paths:  # Such a loop merges statistics, and reads no row.
            continue
        # The most exponentials include the rescaling to a new maximum, which some lane of a warp
        # needs for nearly every pack.
        _, _, cost = min((-work.exps, -work.stores, cost) for work, cost in paths.items())
        instructions += cost.instructions / elements
        special += cost.special / elements
        outside += min(kernel.paths(start, loop.first).values()).instructions
        start = loop.last
    if not instructions:
        raise SystemExit(f"{kernel.name} has no loop over packs.")
    return instructions + outside / (SPAN_BYTES // element_bytes // WARP), special


def bytes_in_flight(kernel: Kernel, hot: Hot) -> int:
    """On one multiprocessor, while all its warps wait for their loads."""
    warp_registers = -(-kernel.registers // 8) * 8 * WARP
    warps = min(REGISTERS // warp_registers, MOST_WARPS)
    if any(instruction.opcode.startswith("LDGSTS") for instruction in kernel.code):
        of_warp = hot.inputs * SPAN_BYTES
        warps = min(warps, SHARED_BYTES // of_warp)
    else:
        of_warp = kernel.loops()[0].packs * PACK_BYTES * WARP
    return warps // hot.block_warps * hot.block_warps * of_warp


def table_row(hot: Hot, dtype: str, objects: Path) -> str:
    type_name, element_bytes = TYPES[dtype]
    kernels = read_kernels(objects / f"{hot.source}.cu.o")
    kernel = next((k for k in kernels if re.search(hot.pattern.format(type_name), k.name)), None)
    if kernel is None:
        raise SystemExit(f"{hot.source}.cu.o has no {dtype} kernel '{hot.label}' for sm_90.")
    cells = [hot.label, dtype, str(kernel.registers), "", ""]
    if hot.has_spans:
        instructions, special = cost_of_element(kernel, hot, element_bytes)
        cells[3:] = f"{instructions:.1f}", f"{special:.1f}"
    return f"| {' | '.join(cells)} | {bytes_in_flight(kernel, hot) >> 10} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a build folder with kernels for sm_90")
    objects = parser.parse_args().build / "src/CMakeFiles/logitkit_objects.dir/backends/cuda"
    print(
        "| kernel | dtype | registers | instructions an element | special functions an element "
        "| KiB in flight |\n|---|---|--:|--:|--:|--:|"
    )
    for hot in HOT:
        for dtype in TYPES:
            print(table_row(hot, dtype, objects))
    wide_atomics = sum(
        re.match(r"ATOMS\..*64", instruction.opcode) is not None
        for source in {hot.source for hot in HOT}
        for kernel in read_kernels(objects / f"{source}.cu.o")
        for instruction in kernel.code
    )
    print(f"\n64-bit atomics on shared memory in these kernels' files: {wide_atomics}")


if __name__ == "__main__":
    main()
