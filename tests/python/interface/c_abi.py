"""The C interface: declarations as clang parses them, and numbers as a compiled program prints."""

import functools
import re
import tempfile
from typing import NamedTuple

from interface.facts import Fact, signature
from interface.syntax_tree import Header, children, clang, output_of


class Abi(NamedTuple):
    typedefs: dict[str, str]
    functions: dict[str, tuple[str, dict[str, str]]]  # The result's type, and each parameter's.
    structs: dict[str, dict[str, str]]  # Each field's type. A union's members are `union.member`.
    constants: list[str]
    numbers: dict[str, int]  # Each constant's value, struct's size and `struct.field`'s offset.

    def may_grow(self, struct):
        return next(iter(self.structs[struct])) == "size"


def _type(node):
    spelled = re.sub(r" ?\* ?(?!const)", "*", node["type"]["qualType"])
    return spelled.replace(" *", "*").replace("*const", "* const").replace("_Bool", "bool")


def _fields(record):
    fields, nested = {}, {}
    for node in children(record, "Decl"):
        if node["kind"] == "RecordDecl":
            nested = _fields(node)
        elif nested:
            fields |= {f"{node['name']}.{member}": kind for member, kind in nested.items()}
            nested = {}
        else:
            fields[node["name"]] = _type(node)
    return fields


def _numbers(root, constants, structs):
    expressions = {name: name for name in constants}
    for struct, fields in structs.items():
        expressions[struct] = f"sizeof({struct})"
        expressions |= {f"{struct}.{field}": f"offsetof({struct}, {field})" for field in fields}
    prints = "".join(f'printf("%lld ", (long long)({one}));\n' for one in expressions.values())
    program = f'#include <stdio.h>\n#include "logitkit/c_api.h"\nint main(void) {{\n{prints}}}\n'
    with tempfile.TemporaryDirectory() as folder:
        clang(root, "-xc", "-", "-o", f"{folder}/numbers", input=program)
        values = output_of(f"{folder}/numbers").split()
    return dict(zip(expressions, map(int, values), strict=True))


@functools.cache
def read(root):
    (unit,) = Header(root, "c_api.h", ["-xc", "-std=c11"]).trees

    def ours(kind):
        return [node for node in children(unit, kind) if node.get("name", "").startswith("lk_")]

    typedefs = {node["name"]: _type(node) for node in ours("TypedefDecl")}
    functions = {
        node["name"]: (
            _type(node).partition("(")[0].strip(),
            {one["name"]: _type(one) for one in children(node, "ParmVarDecl")},
        )
        for node in ours("FunctionDecl")
    }
    structs = {node["name"]: _fields(node) for node in ours("RecordDecl") if children(node)}
    constants = [one["name"] for enum in children(unit, "EnumDecl") for one in children(enum)]
    macros = clang(root, "-xc", "-E", "-dM", f"{root}/include/logitkit/c_api.h")
    constants += sorted(re.findall(r"#define (LK_\w+) ", macros))
    return Abi(typedefs, functions, structs, constants, _numbers(root, constants, structs))


def facts(root):
    abi = read(root)
    for name, kind in abi.typedefs.items():
        if name not in abi.structs:
            yield Fact(name, kind)
    for name in abi.constants:
        yield Fact(name, str(abi.numbers[name]))
    for name, fields in abi.structs.items():
        if not abi.may_grow(name):
            yield Fact(name, f"{abi.numbers[name]} bytes, fields {' '.join(fields)}")
        for field, kind in fields.items():
            yield Fact(f"{name}.{field}", f"{kind} at {abi.numbers[f'{name}.{field}']}")
    for name, (result, parameters) in abi.functions.items():
        spelled = [f"{kind} {parameter}" for parameter, kind in parameters.items()]
        yield signature(name, spelled, 0, f" -> {result}")
