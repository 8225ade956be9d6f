"""Finds what Metal's compiler would refuse, on a machine that does not have it.

clang reads the source as C++ for OpenCL, which checks its types and address spaces. Rules on the
syntax tree and on the preprocessed text then refuse what OpenCL allows and Metal does not.
"""

import json
import re
import subprocess

from manual import ROOT

_EXTENSIONS = "-all,+cl_khr_fp16,+__cl_clang_non_portable_kernel_param_types"
_CLANG = [
    *("clang", "-xclcpp", "-cl-std=clc++2021", "--target=spir64", "-cl-no-stdinc"),
    *("-Xclang", f"-cl-ext={_EXTENSIONS},+__opencl_c_generic_address_space"),
    f"-isystem{ROOT}/tests/metal/language",
    *("-Wall", "-Werror", "-Wno-unknown-attributes", "-Wno-unknown-pragmas"),
    "-Wno-bitwise-instead-of-logical",
    *("-Wpre-c++17-compat", "-Wc++20-extensions", "-Wc99-designator"),
]

_MISSING_WORDS = r"double|long\s+long|goto|new|delete|throw|try|virtual|typeid|thread_local|asm"
# Metal's keywords and types that are plain names in OpenCL.
_RESERVED_WORDS = r"vertex|fragment|ray_data|object_data|threadgroup_imageblock|bfloat"
_ATTRIBUTES = {
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "thread_index_in_threadgroup",
}
_MOST_BUFFERS = 31
_MOST_THREADGROUP_BYTES = 32 << 10
_REFUSED_NODES = {
    "LambdaExpr": "a lambda",
    # Metal 4.1 changed the address space of `this`.
    **dict.fromkeys(
        ["CXXMethodDecl", "CXXConstructorDecl", "CXXDestructorDecl", "CXXConversionDecl"],
        "a member function",
    ),
}


def complaints(source):
    text = _clang(source, "-E").stdout
    # What follows the return from the header is the source's own.
    found = list(_in_text(re.sub(r"^#.*", "", text.rpartition('"<stdin>" 2')[2], flags=re.M)))
    parsed = _clang(source, "-fsyntax-only", "-Xclang", "-ast-dump=json")
    if parsed.returncode != 0:
        return found + re.findall(r".*error: .*", parsed.stderr)
    ours = [node for node in json.loads(parsed.stdout)["inner"] if not node.get("isImplicit")]
    calls = {}
    found += [one for node in ours for one in _in_tree(node, None, calls)]
    return found + [f"{name} is recursive" for name in _recursive(calls)]


def _clang(source, *flags):
    return subprocess.run([*_CLANG, *flags, "-"], input=source, capture_output=True, text=True)


def _in_text(text):
    yield from (f"Metal has no {word}" for word in re.findall(rf"\b({_MISSING_WORDS})\b", text))
    yield from (f"{word} is reserved" for word in re.findall(rf"\b({_RESERVED_WORDS})\b", text))
    for literal in re.findall(
        r"(?<![\w.])(\d+\.\d*(?:e[-+]?\d+)?|\d+e[-+]?\d+|\w*\dU?LL)(?![\w.])", text
    ):
        yield f"the literal {literal} is a double or a long long"
    for parameters in re.findall(r"__kernel void \w+\((.*?)\) *\{", text, re.S):
        attributes = re.findall(r"\[\[(.*?)\]\]", parameters)
        slots = [
            int(found[1]) for one in attributes if (found := re.fullmatch(r"buffer\((\d+)\)", one))
        ]
        if len(attributes) != parameters.count(",") + 1:
            yield "a kernel's parameter lacks its attribute"
        if len(slots) + len(_ATTRIBUTES & set(attributes)) != len(attributes):
            yield f"an attribute is unknown or repeated: {attributes}"
        # torch binds a kernel's arguments in the order of its call.
        if slots != list(range(len(slots))) or len(slots) > _MOST_BUFFERS:
            yield f"the buffer indices are {slots}"


def _in_tree(node, function, calls):
    """`function` is the declaration that `node` lies in. `calls` gathers what each one names."""
    kind, name, spelled = (
        node.get("kind"),
        node.get("name"),
        node.get("type", {}).get("qualType", ""),
    )
    if node.get("isImplicit") or node.get("explicitlyDeleted"):
        return
    if kind in _REFUSED_NODES:
        yield f"{_REFUSED_NODES[kind]}: {name}"
    if node.get("bases"):
        yield f"{name} is a derived class"
    declares = kind in (
        "VarDecl",
        "ParmVarDecl",
        "FieldDecl",
        "FunctionDecl",
        "CXXReinterpretCastExpr",
    )
    if declares and "__generic" in spelled:
        yield f"{name}, of type {spelled}, names no address space"
    if kind == "VarDecl":
        if "__constant" not in spelled and (
            function is None or node.get("storageClass") == "static"
        ):
            yield f"{name} outlives a kernel, and is not constant"
        array = re.fullmatch(r"__local (\w+) ?\[(\d+)\]", spelled)
        if array and 8 * int(array[2]) > _MOST_THREADGROUP_BYTES:
            yield f"{name} may not fit in threadgroup memory"
    if kind == "FunctionDecl":
        function = node["id"], name
    if function and (callee := node.get("referencedDecl", {})).get("kind") == "FunctionDecl":
        calls.setdefault(function, set()).add((callee["id"], callee["name"]))
    for child in node.get("inner", []):
        yield from _in_tree(child, function, calls)


def _recursive(calls):
    """Leaves out the functions that call only finished ones, until only the circles remain."""
    while finished := [one for one, callees in calls.items() if not callees & calls.keys()]:
        for one in finished:
            del calls[one]
    return sorted({name for _, name in calls})
