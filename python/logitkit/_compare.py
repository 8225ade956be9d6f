"""Measures how far a result is from the one that it should equal."""

from dataclasses import dataclass

from logitkit import _arrays, _errors, _options
from logitkit._arrays import ArrayLike
from logitkit._definition import Definition
from logitkit._kinds import ARRAY, FLAG, INTEGER, NUMBER, optional

RULES = ("close", "cann")  # In the order of C++'s CompareRule.

_COMPARE = Definition(
    "compare",
    {
        "actual": ARRAY,
        "golden": ARRAY,
        "rule": INTEGER,
        "atol": optional(NUMBER),
        "rtol": optional(NUMBER),
        "equal_nan": FLAG,
    },
    results=["fields"],
)


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. It is true if it passed.

    A NaN that matches nothing makes `mere`, `mare` and `max_abs` NaN.

    Attributes:
        mere: The mean of |actual - golden| / (|golden| + 1e-7).
        mare: The largest of the same.
        max_abs: The largest |actual - golden|.
        worst_index: The first position of `max_abs`; empty if there are no elements.
        count: Elements on each side.
        mismatch_count: Elements beyond the tolerance, or beyond the limit of MARE.
        nan_count: NaNs in `actual`.
        inf_count: Infinities in `actual`.
    """

    passed: bool
    mere: float
    mare: float
    max_abs: float
    worst_index: tuple[int, ...]
    count: int
    mismatch_count: int
    nan_count: int
    inf_count: int
    golden_nan_count: int
    golden_inf_count: int

    def __bool__(self) -> bool:
        return self.passed


def compare(
    actual: ArrayLike,
    golden: ArrayLike,
    *,
    rule: str = "close",
    atol: float | None = None,
    rtol: float | None = None,
    equal_nan: bool = False,
) -> Comparison:
    """Compares two arrays or tensors of one shape by value, in float64.

    Each has any float, integer or bool dtype. Equal infinities match, and one NaN fails.

    Args:
        rule: "close" wants every |actual - golden| to be at most atol + rtol * |golden|. "cann" is
            CANN Bench's: MERE < t and MARE < 10 t, with t = 2**-13 for float32 and float64, 2**-10
            for float16 and 2**-7 for bfloat16. Correct values near 0 fail it.
        atol: By default torch.testing.assert_close's for the coarser dtype; 0 between integers.
        rtol: Likewise.
        equal_nan: Lets a NaN match a NaN at the same position.

    Raises:
        TypeError: A side has another dtype.
        ValueError: The shapes or devices differ, or an option is wrong.
    """
    op = "compare"
    if not isinstance(rule, str) or rule not in RULES:
        why = f'is {rule!r}, but must be "close" or "cann".'
        raise _errors.refusal(_errors.ValueError, op, "rule", rule, why)
    actual, golden = _off_metal(actual, golden), _off_metal(golden, actual)
    like = actual if _arrays.is_tensor(actual) else golden
    fields = _COMPARE.run(
        atol=None if atol is None else _options.number(op, "atol", atol),
        rtol=None if rtol is None else _options.number(op, "rtol", rtol),
        actual=_side("actual", actual, like),
        golden=_side("golden", golden, like),
        rule=RULES.index(rule),
        equal_nan=bool(equal_nan),
    )
    assert isinstance(fields, dict)
    return Comparison(**fields)


def _off_metal(value: ArrayLike, other: object) -> ArrayLike:
    """Beside an array, a tensor on Metal goes to the CPU. Metal would round a float64 array."""
    if _arrays.is_tensor(value) and value.is_mps and not _arrays.is_tensor(other):
        return value.detach().cpu()
    return value


def _side(name: str, value: ArrayLike, like: object) -> object:
    """An array goes to the GPU if `like` is there. On the CPU each side is read where it lies."""
    if not (_arrays.is_tensor(like) and (like.is_cuda or _arrays.is_tensor(value))):
        return _arrays.as_array("compare", name, value)
    import logitkit._torch.tensors as tensors

    return tensors.as_tensor("compare", name, value, like).resolve_neg()
