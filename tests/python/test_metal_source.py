"""The Metal source passes the language check, and both that check and the stand-in can fail."""

import os
import subprocess

import pytest

from metal_language import complaints

pytestmark = [pytest.mark.metal, pytest.mark.linux]


@pytest.fixture(scope="module")
def source(build):
    return (build / "metal/logitkit.metal").read_text()


def mutated(source, old, new):
    assert source.count(old) == 1
    return source.replace(old, new)


def test_the_source_passes_the_language_check(source):
    assert complaints(source) == []


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("const float u = 1 + x;", "const double u = 1 + x;", "Metal has no double"),
        ("1.44269504F", "1.44269504", "the literal 1.44269504"),
        ("const uint64_t none", "const unsigned long long none", "Metal has no long long"),
        ("device FaultBlock* block", "thread FaultBlock* block", "cannot initialize"),
        ("device FaultBlock* block", "FaultBlock* block", "names no address space"),
        ("bool is_given(constant Place&", "bool is_given(const Place&", "is_given"),
        ("metal::precise::log(u)", "metal::precise::log1p(x)", "log1p"),
        ("shuffle_xor(static_cast<uint32_t>(value), mask)", "shuffle_xor(value, mask)", "deleted"),
        ("  if (u == 1 ||", "  if constexpr (true) {}\n  if (u == 1 ||", "C++17"),
        ("struct Pack {", "struct Pack { void clear() {}", "a member function"),
        (
            "struct Offsets {",
            "struct Base {};\nstruct More : Base {};\nstruct Offsets {",
            "derived",
        ),
        ("inline float log2_e()", "float shared_sum = 0;\ninline float log2_e()", "constant"),
        ("return a < b ? a : b;", "return a < b ? a : lesser(b, b + 1);", "lesser is recursive"),
        ("const uint64_t none = ~0UL;", "const uint64_t none = ~0UL, fragment = 0;", "reserved"),
        ("[[threadgroups_per_grid]]", "[[threadgroup_per_grid]]", "an attribute is unknown"),
        (" [[threadgroups_per_grid]]", "", "lacks its attribute"),
        ("[[buffer(16)]]", "[[buffer(15)]]", "the buffer indices"),
        ("shared[logitkit", "shared[4096 + logitkit", "threadgroup memory"),
    ],
)
def test_the_language_check_refuses(source, old, new, complaint):
    assert complaint in "\n".join(complaints(mutated(source, old, new)))


@pytest.mark.parametrize(
    ("old", "new", "cases", "symptom"),
    [
        pytest.param(
            "= value;\n  wait_for_group();",
            "= value;",
            "On/CheckIndices.*/metal",
            "failed their self-test",
            id="a removed barrier",
        ),
        pytest.param(
            "    if (index < 0) continue;\n",
            "",
            "On/Topk.*/metal",
            "a guard was overwritten",
            id="a removed bounds check",
        ),
    ],
)
def test_the_cases_fail_on_the_stand_in_with(build, source, old, new, cases, symptom):
    (build / "tests/metal/mutant/logitkit.metal").write_text(mutated(source, old, new))
    subprocess.run(["cmake", "--build", build, "--target", "metal_mutant"], check=True)
    done = subprocess.run(
        [build / "tests/logitkit_tests", f"--gtest_filter={cases}"],
        env={**os.environ, "LOGITKIT_METAL_LAUNCHER": f"{build}/tests/metal/libmetal_mutant.so"},
        capture_output=True,
        text=True,
    )
    assert done.returncode != 0
    assert symptom in done.stdout
