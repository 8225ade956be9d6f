"""The divergence of a student's distribution over tokens from a teacher's, for distillation."""

import math
from typing import TYPE_CHECKING, Literal, TypedDict, overload

from logitkit import _fakes, _head, _native, _operands
from logitkit._arrays import Array, ArrayLike, DTypeLike
from logitkit._definition import Gradients
from logitkit._kinds import FLAG, FLOATS, INTEGER, LOSS_PARAMETERS, MASK, NUMBER, optional
from logitkit._operator import Operator, Results

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import Unpack


def divergence(
    student: Array,
    teacher: ArrayLike,
    *,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: "ArrayLike | None" = None,
    reduction: str = "mean",
    normalizer: "ArrayLike | None" = None,
    vocab_size: int | None = None,
) -> Array:
    """The KL or Jensen-Shannon divergence of two rows of logits at each position, in nats.

    q is the student's softmax and p the teacher's, both at the temperature. There is no factor of
    the squared temperature. Only the student gets a gradient.

    Args:
        student: Logits of shape (..., V), with any strides.
        teacher: The same, in any float type.
        beta: 0 gives KL(p || q), and 1 gives KL(q || p). In between it is beta * KL(p || m) +
            (1 - beta) * KL(q || m), with m = beta * p + (1 - beta) * q.
        temperature: Above 0.
        mask: bool, of shape (...). A position where it is false is neither read nor counted.
        reduction: "mean" over the counted positions, "sum" or "none".
        normalizer: A number or a one-element tensor that replaces the mean's denominator.
        vocab_size: The number of real tokens, if the two vocabularies are padded to different
            sizes. The classes from there on are not read, and their gradient is 0.

    Returns:
        float64 for a float64 student, and otherwise float32.

    Raises:
        TypeError: An argument has the wrong dtype.
        ValueError: A shape, an option or a device is wrong.
    """
    loss, _ = _DIVERGENCE.entry()(
        student,
        teacher=teacher,
        mask=mask,
        normalizer=normalizer,
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        vocab_size=vocab_size,
    )
    return loss


class _HeadOptions(TypedDict, total=False):
    student_bias: "ArrayLike | None"
    teacher_bias: "ArrayLike | None"
    student_logit_scale: float
    teacher_logit_scale: float
    student_softcap: float | None
    teacher_softcap: float | None
    beta: float
    temperature: float
    mask: "ArrayLike | None"
    reduction: str
    normalizer: "ArrayLike | None"
    vocab_size: int | None
    logits_dtype: DTypeLike
    workspace_bytes: int | None


@overload
def linear_divergence(
    student_hidden: Array,
    student_weight: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    entropy: Literal[False] = False,
    **options: "Unpack[_HeadOptions]",
) -> Array: ...
@overload
def linear_divergence(
    student_hidden: Array,
    student_weight: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    entropy: Literal[True],
    **options: "Unpack[_HeadOptions]",
) -> tuple[Array, Array]: ...
def linear_divergence(
    student_hidden: Array,
    student_weight: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_weight: ArrayLike,
    *,
    student_bias: "ArrayLike | None" = None,
    teacher_bias: "ArrayLike | None" = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_softcap: float | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: "ArrayLike | None" = None,
    reduction: str = "mean",
    normalizer: "ArrayLike | None" = None,
    vocab_size: int | None = None,
    logits_dtype: DTypeLike = None,
    workspace_bytes: int | None = None,
    entropy: bool = False,
) -> Array | tuple[Array, Array]:
    """`divergence` of two heads' logits, `hidden @ weight.T + bias`, which never exist in full.

    Each head has hidden states (..., H), a weight (V, H) and a bias (V) in one dtype. The two may
    differ in H and in dtype. Logits are scaled, capped, and then divided by the temperature. Masked
    tokens are dropped before the matmuls. For a mean or a sum the student's gradients are computed
    during this call, so evaluate under `torch.no_grad()`.

    Args:
        logits_dtype: float32 keeps the logits of half-precision heads from being rounded.
        workspace_bytes: As in `linear_cross_entropy`, for both heads together.
        entropy: Whether to return (loss, entropy), with the student's entropy at each position. It
            has no gradient.

    The other keywords, and the errors, are those of `divergence`.
    """
    loss, entropies, *_ = _LINEAR_DIVERGENCE.entry()(
        student_hidden,
        student_weight=student_weight,
        student_bias=student_bias,
        teacher_hidden=teacher_hidden,
        teacher_weight=teacher_weight,
        teacher_bias=teacher_bias,
        mask=mask,
        normalizer=normalizer,
        logits_dtype=logits_dtype,
        workspace_bytes=workspace_bytes,
        student_logit_scale=student_logit_scale,
        teacher_logit_scale=teacher_logit_scale,
        student_softcap=student_softcap,
        teacher_softcap=teacher_softcap,
        beta=beta,
        temperature=temperature,
        reduction=reduction,
        vocab_size=vocab_size,
        entropy=entropy,
    )
    return (loss, entropies) if entropy else loss


def _detached(op: str, name: str, value: object) -> object:
    return _operands.detached(value)


def _fake(student: "Tensor", reduction: object) -> "Tensor":
    shape = student.shape[:-1] if reduction == "none" else ()
    return _fakes.empty(student, shape, _fakes.real_dtype(student))


def _fake_of_logits(
    student: "Tensor", reduction: object, is_recorded: bool, **_: object
) -> tuple["Tensor", "Tensor | None"]:
    loss, shape = (
        _fake(student, reduction),
        (math.prod(student.shape[:-1]), _native.divergence_stats),
    )
    return loss, _fakes.empty(student, shape, loss.dtype) if is_recorded else None


def _fake_of_heads(**arguments: "Tensor") -> tuple["Tensor | None", ...]:
    hidden = arguments[_head.STUDENT.input]
    return (
        _fake(hidden, arguments["reduction"]),
        _fake(hidden, "none") if arguments["entropy"] else None,
        *_head.fake_grads(_head.STUDENT, "_grad_is_early", arguments),
    )


_TEACHER = FLOATS._replace(simplify=_detached)
_PARAMETERS = {
    "mask": optional(MASK),
    "normalizer": LOSS_PARAMETERS["normalizer"],
    "beta": NUMBER,
    "temperature": NUMBER,
    "reduction": LOSS_PARAMETERS["reduction"],
    "vocab_size": optional(INTEGER),
}
_DIVERGENCE = Operator[Results](
    "divergence",
    {"student": FLOATS, "teacher": _TEACHER, **_PARAMETERS},
    ["loss", "stats"],
    _fake_of_logits,
    Gradients(["student"], saved_results=["stats"]),
)
_LINEAR_DIVERGENCE = Operator[Results](
    "linear_divergence",
    {
        **_head.parameters(_head.STUDENT),
        _head.TEACHER.input: _TEACHER,
        _head.TEACHER.weight: _TEACHER,
        _head.TEACHER.bias: optional(_TEACHER),
        "student_logit_scale": NUMBER,
        "teacher_logit_scale": NUMBER,
        "student_softcap": optional(NUMBER),
        "teacher_softcap": optional(NUMBER),
        **_PARAMETERS,
        "entropy": FLAG,
        **_head.early_flags(_head.STUDENT),
    },
    ["loss", "entropy", *[f"{name}_grad" for name in _head.STUDENT]],
    _fake_of_heads,
    _head.gradients(_head.STUDENT),
    autocast_bytes=4,
)
