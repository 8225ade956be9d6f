"""The C++ interface: each public declaration as the headers spell it, without its body."""

import re

from interface.facts import Fact, signature
from interface.syntax_tree import Header, children

_FUNCTIONS = (
    "FunctionDecl",
    "CXXMethodDecl",
    "CXXConstructorDecl",
    "CXXDestructorDecl",
    "CXXConversionDecl",
)


def facts(root):
    header = Header(root, "logitkit.h", ["-xc++", "-std=c++20"], "-ast-dump-filter=logitkit")
    for namespace in header.trees:
        if namespace["kind"] == "NamespaceDecl":
            yield from _members(header, namespace, "")


def _members(header, parent, scope):
    is_public, place = parent.get("tagUsed") != "class", 0
    for node in children(parent, "Decl"):
        if node["kind"] == "AccessSpecDecl":
            is_public = node["access"] == "public"
        elif is_public and node["kind"] == "FieldDecl":
            # Initializers in braces rely on the order of the fields.
            yield Fact(scope + node["name"], f"field {place}, {header.text(node)}")
            place += 1
        elif is_public:
            yield from _declaration(header, node, scope)


def _declaration(header, node, scope, template=""):
    kind, name = node["kind"], scope + re.sub(r"<.+>$", "", node.get("name", ""))
    if kind == "FriendDecl":
        for friend in children(node, "Decl"):
            yield from _declaration(header, friend, scope)
    elif kind.endswith("TemplateDecl"):
        inner = next(one for one in children(node, "Decl") if "Parm" not in one["kind"])
        template = header.text(node, before=inner["range"]["begin"]) + " "
        yield from _declaration(header, inner, scope, template)
    elif kind in _FUNCTIONS:
        yield _function(header, node, name, template)
    elif kind == "CXXRecordDecl" and node.get("completeDefinition"):
        bases = [f"{base['access']} {base['type']['qualType']}" for base in node.get("bases", [])]
        # A new pure virtual function would break every subclass.
        pure = [f"pure {one['name']}" for one in children(node) if one.get("pure")]
        text = ", ".join([template + node["tagUsed"], *bases, *pure])
        # Releases of clang differ in whether they print a type's namespace.
        yield Fact(name, text.replace("logitkit::", ""))
        yield from _members(header, node, f"{name}::")
    elif kind == "EnumDecl":
        yield Fact(name, header.text(node).partition(" {")[0])
        for place, constant in enumerate(children(node, "EnumConstantDecl")):
            value = header.text(constant).partition(" = ")[2] or f"enumerator {place}"
            yield Fact(f"{name}::{constant['name']}", value)
    elif kind == "NamespaceDecl" and node["name"] != "detail":
        yield from _members(header, node, f"{name}::")
    elif kind in ("TypeAliasDecl", "VarDecl"):
        yield Fact(name, template + header.text(node))


def _function(header, node, name, template):
    parameters = children(node, "ParmVarDecl")
    before_name = template + header.text(node, before=node["loc"])
    # clang adds the noexcept that it has deduced, which the header does not promise.
    qualifiers = node["type"]["qualType"].rpartition(")")[2].split()
    qualifiers = [word for word in qualifiers if word in header.text(node)]
    qualifiers += ["= delete"] * node.get("explicitlyDeleted", False)
    result = f" -> {before_name.strip()}" if before_name else ""
    return signature(
        name,
        [header.text(one) for one in parameters],
        sum("init" in one for one in parameters),
        "".join(f" {word}" for word in qualifiers) + result,
    )
