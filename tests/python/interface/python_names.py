"""The Python interface. Annotations are left out, since no call depends on them."""

import dataclasses
import enum
import inspect
from inspect import Parameter

import logitkit
import logitkit.distributed
import logitkit.hf
import logitkit.nn
from interface.facts import Fact, signature


def facts(_root):
    for module in logitkit, logitkit.nn, logitkit.hf, logitkit.distributed:
        # The package keeps the names that would shadow a builtin out of __all__.
        shadows = ["max", "min", "IndexError", "TypeError", "ValueError"] * (module is logitkit)
        for name in [*module.__all__, *filter(vars(module).__contains__, shadows)]:
            value = getattr(module, name)
            describe = _class if inspect.isclass(value) else _function
            yield from describe(f"{module.__name__}.{name}".removeprefix("logitkit."), value)


def _spelled(parameter):
    only_by_position = parameter.kind is Parameter.POSITIONAL_ONLY
    return str(parameter.replace(annotation=Parameter.empty)) + " by position" * only_by_position


def _function(name, function):
    """Keywords with defaults are facts of their own, because their order means nothing."""
    listed, keywords, optional = [], [], 0
    for one in inspect.signature(function).parameters.values():
        has_default = one.default is not Parameter.empty
        if one.kind is Parameter.VAR_KEYWORD:
            keywords.append(Fact(f"{name}(**)", "any keyword"))
            continue
        # One that may also be passed by position still serves those who pass it by name.
        if has_default and one.kind is not Parameter.POSITIONAL_ONLY:
            keywords.append(Fact(f"{name}({one.name}=)", repr(one.default)))
        if not (has_default and one.kind is Parameter.KEYWORD_ONLY):
            listed.append(_spelled(one) + " by name" * (one.kind is Parameter.KEYWORD_ONLY))
            optional = optional + 1 if has_default else 0
    return [_with_later_defaults(name, listed, optional), *keywords]


def _with_later_defaults(name, listed, optional):
    """A parameter that was required may have gained a default."""
    texts = []
    for required in range(len(listed) - optional, len(listed) + 1):
        spelled = [_without_default(one) for one in listed[:required]] + listed[required:]
        fact = signature(name, spelled, len(listed) - required)
        texts += [fact.text, *fact.earlier_texts]
    return Fact(name, texts[0], tuple(texts[1:]))


def _without_default(spelled):
    name, has_default, default = spelled.partition("=")
    return name + " by position" * bool(has_default and default.endswith(" by position"))


def _class(name, cls):
    for base in cls.__mro__[1:-1]:
        package = base.__module__.partition(".")[0]
        # The bases of an enum differ between releases of Python.
        if package != "enum" and not base.__name__.startswith("_"):
            yield Fact(name, f"a {package}.{base.__name__}")
    if issubclass(cls, enum.Enum):
        yield from (Fact(f"{name}.{member.name}", repr(member.value)) for member in cls)
    elif issubclass(cls, tuple):
        # A new field would break the callers that unpack it.
        yield Fact(name, f"tuple of {' '.join(cls._fields)}")
    elif dataclasses.is_dataclass(cls):
        for place, field in enumerate(dataclasses.fields(cls)):
            yield Fact(f"{name}.{field.name}", f"field {place}")
    elif inspect.isfunction(cls.__init__):
        yield from _function(name, cls.__init__)
    for member in dir(cls):
        value = inspect.getattr_static(cls, member)
        function = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        is_ours = inspect.isfunction(function) and function.__module__.startswith("logitkit")
        if is_ours and not member.startswith("_"):
            if isinstance(value, property):
                yield Fact(f"{name}.{member}", "property")
            else:
                yield from _function(f"{name}.{member}", function)
