"""rust/src/ffi.rs declares what c_api.h does. No library is built or linked to check that."""

import re

import pytest

from interface import c_abi
from interface.rust_crate import without_comments
from interface.syntax_tree import output_of
from manual import ROOT

SOURCE = without_comments(ROOT / "rust/src/ffi.rs")
# Without lifetimes, which C lacks.
PLAIN = re.sub(r"<'\w+>|'\w+,? ", "", SOURCE)

# The C types that are not lk_ and the Rust name in snake case.
C_TYPES = {
    **{
        f"{sign}{bits}": f"{c}{bits}_t"
        for sign, c in (("i", "int"), ("u", "uint"))
        for bits in (32, 64)
    },
    **{"f32": "float", "f64": "double", "usize": "size_t", "bool": "bool", "": "void"},
    **{"c_char": "char", "c_void": "void", "Status": "int32_t", "[i64; MAX_RANK]": "int64_t[8]"},
    **{"Context": "lk_context*", "Sampler": "lk_sampler*", "Info": "lk_build_info"},
    **{"In": "lk_const_view", "Out": "lk_view", "Failure": "const char*"},
    **{"Scalar<i64>": "lk_integer", "Scalar<u64>": "lk_unsigned"},
}
CALLBACKS = dict(re.findall(r"^pub type (\w+) = (unsafe extern .*);", PLAIN, re.M))
# The types that stand for each generic struct, with their type arguments.
INSTANCES = {
    "View": {"In": {"Data": "*const c_void"}, "Out": {"Data": "*mut c_void"}},
    "Scalar": {"Number": {"T": "f64"}, "Scalar<i64>": {"T": "i64"}, "Scalar<u64>": {"T": "u64"}},
}


@pytest.fixture(scope="module")
def abi():
    return c_abi.read(ROOT)


def c_type(rust):
    rust = CALLBACKS.get(rust, rust)
    if found := re.fullmatch(r'unsafe extern "C" fn\((.*)\)(?: -> |$)(.*)', rust):
        return f"{c_type(found[2])}(*)({', '.join(map(c_type, found[1].split(', ')))})"
    if found := re.fullmatch(rf"Option<(&.*|{'|'.join(CALLBACKS)})>", rust):
        return c_type(found[1])
    if found := re.fullmatch(r"(?:&mut |\*mut )(.*)", rust):
        return f"{c_type(found[1])}*"
    if found := re.fullmatch(r"(?:&|\*const )(.*)", rust):
        inner = c_type(found[1])
        return f"{inner} const*" if inner.endswith("*") else f"const {inner}*"
    return C_TYPES.get(rust) or "lk" + re.sub("[A-Z]", lambda c: "_" + c[0].lower(), rust)


def resolved(abi, kind):
    """Rust spells an enum as its integer, and has one type for constant and mutable handles."""
    integers = {name: to for name, to in abi.typedefs.items() if not to.startswith("struct")}
    kind = re.sub(r"\w+", lambda word: integers.get(word[0], word[0]), kind).replace(" (*)", "(*)")
    return re.sub(r"const (lk_context|lk_sampler)\*", r"\1*", kind)


def pairs(text):
    return re.findall(r"([\w#]+): ((?:\(.*?\)|[^,])+?)\s*(?:,|$)", text.strip())


def rust_structs():
    """The fields of each struct, by a Rust type that names it."""
    declared = re.findall(r"^#\[repr\(C\)\]\n(?:#.*\n)*pub struct (\w+).* \{([^}]*)", PLAIN, re.M)
    sized = re.findall(r"^sized!\(\s*\w+,\s*(\w+) \{([^}]*)", PLAIN, re.M)
    assert len(declared + sized) == len(re.findall(r"^(?:pub struct.*\{|sized!)", PLAIN, re.M))
    return {
        instance: [(field, arguments.get(kind, kind)) for field, kind in pairs(body)]
        for name, body in declared + [(name, f"size: usize,{body}") for name, body in sized]
        for instance, arguments in INSTANCES.get(name, {name: {}}).items()
    }


def as_c_fields(fields):
    """The C name, the C type and the path in Rust of each field that takes memory."""
    for field, kind in fields:
        if found := re.fullmatch(r"List<(.*)>", kind):
            yield field, c_type(f"&{found[1]}"), f"{field}.0"
            yield f"{field}_count", "size_t", f"{field}.1"
        elif union := re.search(rf"#\[repr\(C\)\]\npub union {re.escape(kind)} \{{([^}}]*)", PLAIN):
            yield from ((f"{field}.{name}", c_type(one), field) for name, one in pairs(union[1]))
        elif not kind.startswith("PhantomData"):
            yield field.removeprefix("r#"), c_type(kind), field


def test_structs_have_the_headers_fields(abi):
    for rust, fields in rust_structs().items():
        name = c_type(rust)
        ours = [(field, kind) for field, kind, _ in as_c_fields(fields)]
        theirs = [(field, resolved(abi, kind)) for field, kind in abi.structs[name].items()]
        # The library gives defaults to the fields past the size that it is told.
        assert ours == (theirs[: len(ours)] if abi.may_grow(name) else theirs), name


def test_functions_have_the_headers_signatures(abi):
    functions = re.findall(r"pub fn (lk_\w+)\(([^)]*)\)(?:\s+-> ([^;]*))?;", PLAIN)
    assert len(functions) == PLAIN.count("fn lk_") > 0
    for name, parameters, result in functions:
        ours = [(one, c_type(kind)) for one, kind in [*pairs(parameters), ("result", result)]]
        c_result, c_parameters = abi.functions[name]
        theirs = [*c_parameters.items(), ("result", c_result)]
        assert ours == [(one, resolved(abi, kind)) for one, kind in theirs], name


def test_each_struct_is_filled_by_its_own_init_function(abi):
    sized = re.findall(r"^sized!\(\s*(\w+),\s*(\w+)", PLAIN, re.M)
    assert sized
    for function, rust in sized:
        result, parameters = abi.functions[function]
        assert (result, *parameters.values()) == ("void", f"{c_type(rust)}*", "size_t"), function


def test_rustc_agrees_on_constants_offsets_and_sizes(abi, tmp_path):
    claims = {
        f"LK_{name}": (f"{name} as i64", abi.numbers[f"LK_{name}"])
        for name in re.findall(r"^pub const (\w+)", PLAIN, re.M)
    }
    for rust, fields in rust_structs().items():
        name, ours = c_type(rust), list(as_c_fields(fields))
        for field, _, path in ours:
            outer, _, inner = path.partition(".")
            offset = f"offset_of!({rust}, {outer})"
            offset += f" + offset_of!(List<u8>, {inner})" if inner else ""
            claims[f"the offset of {name}.{field}"] = offset, abi.numbers[f"{name}.{field}"]
        left_out = list(abi.structs[name])[len(ours) :]
        size = abi.numbers[f"{name}.{left_out[0]}" if left_out else name]
        claims[f"the size of {name}"] = f"size_of::<{rust}>()", size
    checks = "".join(
        f'const _: () = assert!({rust} == {number}, "{what} is {number} in C");\n'
        for what, (rust, number) in claims.items()
    )
    flags = "--edition=2021", "--crate-type=lib", "--emit=metadata", "--cap-lints=allow"
    program = f"{SOURCE}use std::mem::offset_of;\n{checks}"
    assert output_of("rustc", *flags, f"--out-dir={tmp_path}", "-", input=program) == ""
