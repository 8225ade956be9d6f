"""What was released stays. tests/released/ records it, and additions need no new record."""

import pytest

from interface.facts import as_record, breaks, signature
from interface.python_names import _function
from interface.records import DESCRIBERS, FOLDER
from manual import ROOT


@pytest.mark.parametrize("name", DESCRIBERS)
def test_everything_that_was_released_is_still_there(name):
    record = (FOLDER / name).read_text()
    assert record
    broken = breaks(record, DESCRIBERS[name](ROOT))
    assert not broken, "\n".join(broken)


def test_a_python_parameter_may_gain_a_default_or_a_position_but_lose_neither():
    record = as_record(_function("f", lambda a, b, c=1, *, d=2: None))
    assert breaks(record, _function("f", lambda a, b=0, c=1, d=2: None)) == []
    for changed in (
        lambda a, b, c, *, d=2: None,
        lambda a, b, *, c=1, d=2: None,
        lambda a, b, c=1, d=3: None,
        lambda a, b, c=1, d=2, /: None,
    ):
        assert breaks(record, _function("f", changed))
    assert breaks(as_record(_function("f", lambda a: None)), _function("f", lambda a=0, /: None))


def test_a_function_may_gain_only_last_parameters_with_defaults():
    record = as_record([signature("f", ["a", "b=1"], 1)])
    assert breaks(record, [signature("f", ["a", "b=1", "c=2"], 2), signature("g", [], 0)]) == []
    assert breaks(record, []) == ["f was released as `(a, b=1)`, and is now gone."]
    for changed, optional in (["a"], 0), (["a", "b=2"], 1), (["a", "c=2", "b=1"], 2):
        assert breaks(record, [signature("f", changed, optional)]) == [
            f"f was released as `(a, b=1)`, and is now `({', '.join(changed)})`."
        ]
