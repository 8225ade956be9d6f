"""The sampler's Python interface, and its filters beside those of transformers."""

import itertools
import json
import math
import os

import numpy as np
import pytest
import torch

import logitkit as lk

NAN, INF = math.nan, math.inf
X = [[1, NAN, 2, 0.5], [NAN, 0, 5, 0.5]]


@pytest.fixture(params=["array", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def make(request):
    """Makes NumPy arrays, or tensors on a device."""
    if request.param == "array":
        return np.array
    return lambda values: torch.from_numpy(np.array(values)).to(request.param)


def softmax_of(logits):
    return pytest.approx(torch.tensor(logits, dtype=torch.float64).softmax(-1).numpy(), rel=1e-5)


def test_nan_is_an_error_with_its_place(make):
    with pytest.raises(lk.ValueError, match=r"logits\[0, 1\] is NaN: row 0 has 1 NaN") as caught:
        lk.sample(make(X), temperature=0)
    assert (caught.value.op, caught.value.position) == ("sample", (0, 1))


def test_flagged_rows_have_a_status(make):
    logits = make([[0, 1.0], [NAN, 0], [INF, 0], [0, 1], [0, 1], [-INF, -INF]])
    result = lk.sample_with_logprobs(
        logits,
        on_invalid="flag",
        top_logprobs=2,
        temperature=[0, 1, 1, -1, 1, 1],
        output_ids=[[], None, [0], [], [0, 2], []],
    )
    assert result.tokens.tolist() == [1, -1, -1, -1, -1, -1]
    assert result.status.tolist() == list(lk.SampleStatus)
    assert result.top_ids.tolist() == [[1, 0]] + [[-1, -1]] * 5
    assert result.top_logprobs[0].tolist() == pytest.approx([-0.3132617, -1.3132617])
    assert type(result.logprobs) is type(logits)


def test_every_kind_of_input_draws_the_pinned_tokens(make):
    row = np.arange(128256) * 7919 % 4093 / 256 - 8
    logits = make([row] * 3)
    options = {"temperature": 0.7, "top_k": 50, "top_p": 0.9}
    assert lk.sample(logits, seed=42, step=7, **options).tolist() == [38232, 30046, 125534]
    per_row = {name: make([value] * 3) for name, value in options.items()}
    assert lk.sample(logits, seed=[42] * 3, step=make(7), **per_row).tolist() == [38232] * 3
    for seed in 2**64 - 1, -1, np.uint64(2**64 - 1):
        assert lk.sample(logits, seed=seed, step=2**40, top_p=0.9).tolist() == [115984, 3419, 70885]


def test_lists_maps_and_masks_may_be_shared_or_ragged(make):
    logits = make([[2.0, -1, 0], [2, -1, 0]])

    def probs(**filters):
        return np.array(lk.sampling_probs(logits, **filters).tolist())

    for bias in {1: 3}, json.loads('{"1": 3}'), [{"1": 3}, {1: 3}]:
        assert probs(logit_bias=bias) == softmax_of([[2, 2, 0]] * 2)
    for bias in [{}, {2: 1, 0: -INF}], (make([[-1, -1], [2, 0]]), make([[9, 9], [1, -INF]])):
        assert probs(logit_bias=bias) == softmax_of([[2, -1, 0], [-INF, -1, 1]])
    for prompt in [[0, 1], [0]], make([[0, 1], [-1, 0]]), [make([0, 1]), make([0])]:
        assert probs(prompt_ids=prompt, repetition_penalty=2) == softmax_of(
            [[1, -2, 0], [1, -1, 0]]
        )
    assert probs(output_ids=[2, 2], frequency_penalty=[1, None]) == softmax_of(
        [[2, -1, -2], [2, -1, 0]]
    )
    assert probs(output_ids=[], logit_bias={}, top_k=[None, 1]) == softmax_of(
        [[2, -1, 0], [0, -INF, -INF]]
    )
    for allowed in [False, True], make(np.array([[2], [2]], np.int32)):
        assert probs(allowed=allowed).tolist() == [[0, 1, 0]] * 2


def test_a_prompt_id_past_the_width_is_skipped(make):
    probs = lk.sampling_probs(make([4.0, 2, 1]), prompt_ids=[3, 0, 151655], repetition_penalty=2)
    assert np.array(probs.tolist()) == softmax_of([2, 2, 1])


@pytest.mark.parametrize("key", [-1, "-1", np.int8(-1), -2, 2, 2**70])
def test_a_bad_key_of_a_bias_flags_its_row(make, key):
    result = lk.sample_with_logprobs(
        make([[0.0, 1]] * 2), on_invalid="flag", temperature=0, logit_bias=[{key: 1}, {0: 5}]
    )
    assert result.tokens.tolist() == [-1, 0]
    assert result.status.tolist() == [lk.SampleStatus.BAD_ID, lk.SampleStatus.OK]


def test_settings_follow_rows_of_any_shape(make):
    logits = make(np.tile([0.0, 1.0, 2.0], (2, 2, 1)))
    probs = lk.sampling_probs(logits, top_k=[[1, 2], [3, 1]])
    assert (probs > 0).sum(-1).tolist() == [[1, 2], [3, 1]]
    assert lk.sample(logits, temperature=0).tolist() == [[2, 2], [2, 2]]
    assert lk.sample(logits[0, 0], temperature=0).shape == ()


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"seed": 1}, lk.ValueError, "a seed needs a step"),
        ({"seed": 2**64, "step": 0}, lk.ValueError, "seed is 18446744073709551616"),
        ({"seed": 1.5, "step": 0}, lk.TypeError, "seed is 1.5"),
        ({"temperature": "hot"}, lk.TypeError, "temperature is 'hot'"),
        ({"temperature": [1, NAN]}, lk.ValueError, r"temperature\[1\] is nan"),
        ({"top_p": [0.5] * 3}, lk.ValueError, r"top_p has shape \(3,\)"),
        ({"top_k": 0.9}, lk.TypeError, "top_k is 0.9"),
        ({"on_invalid": "skip"}, lk.ValueError, "on_invalid is 'skip'"),
        ({"top_logprobs": 4}, lk.ValueError, "asks for 4 tokens"),
        ({"top_logprobs": -1}, lk.ValueError, "top_logprobs is -1"),
        ({"logit_bias": {3: 1.0}}, lk.IndexError, "is 3, outside the vocabulary"),
        ({"logit_bias": {-1: 1.0}}, lk.IndexError, "has the id -1"),
        ({"logit_bias": {"-1": 1.0}}, lk.IndexError, "has the id -1"),
        ({"logit_bias": {"the": 1.0}}, lk.TypeError, "has the key 'the'"),
        ({"logit_bias": {1.5: 1.0}}, lk.TypeError, "must be an integer"),
        ({"logit_bias": [1.0, 2.0, 3.0]}, lk.TypeError, "a map from id to bias"),
        ({"allowed": [0, 2]}, lk.TypeError, "not a list of ids"),
        ({"prompt_ids": [[0], [7, -2]]}, lk.IndexError, r"prompt_ids\[1, 1\] is -2"),
        ({"output_ids": [[0], [1, 7]]}, lk.IndexError, r"output_ids\[1, 1\] is 7"),
        ({"prompt_ids": [[0], 1]}, lk.TypeError, "mixes lists with 1"),
        ({"output_ids": [0.5]}, lk.TypeError, "output_ids is float64"),
    ],
)
def test_bad_arguments_are_named(make, options, error, words):
    with pytest.raises(error, match=words):
        lk.sample_with_logprobs(make(np.zeros((2, 3))), **options)


def test_a_sampler_counts_its_steps_and_names_them(make):
    logits = make(np.zeros((2, 500)))
    sampler = lk.Sampler(3, top_p=0.8)
    for step in range(3):
        expected = lk.sample(logits, seed=3, step=step, top_p=0.8)
        assert sampler.sample(logits).tolist() == expected.tolist()
    with pytest.raises(lk.ValueError, match=r"NaN \(at step 3\)"):
        sampler.sample(make(X))
    with pytest.raises(lk.TypeError, match="topp is no filter"):
        sampler.sample(logits, topp=1)
    assert sampler.sample_with_logprobs(logits, allowed=[False, True]).tokens.tolist() == [1, 1]
    assert sampler.step == 4


def test_without_a_seed_tensors_follow_manual_seed(device):
    logits = torch.zeros(8, 1000, device=device)
    torch.manual_seed(1)
    first, second = lk.sample(logits), lk.sample(logits)
    torch.manual_seed(1)
    assert torch.equal(lk.sample(logits), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_none_among_seeds_follows_manual_seed(device, compiles):
    logits = torch.zeros(4, 100_000, device=device)

    def draw():
        return lk.sample(logits, seed=[None, 3, None, 2**64 - 1], step=0)

    draw = torch.compile(draw, fullgraph=True, backend="aot_eager") if compiles else draw
    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw(), first)
    assert first[0] != first[2] and (first != second).tolist() == [True, False, True, False]
    assert torch.equal(first[1::2], lk.sample(logits[:2], seed=[3, 2**64 - 1], step=0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_takes_its_own_entropy():
    logits = np.zeros((8, 1000), np.float32)
    lk.sample(logits)
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writer, lk.sample(logits).tobytes())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        theirs = pipe.read()
    os.waitpid(child, 0)
    ours = lk.sample(logits).tobytes()
    assert len(theirs) == len(ours)
    assert theirs != ours


def test_a_thread_that_flushes_subnormals_draws_the_same():
    logits = torch.tensor([[1e-42, 3e-42, 2e-42] * 20])
    torch.set_flush_denormal(True)
    try:
        results = lk.sample(logits, temperature=0), lk.argmax(logits), lk.topk(logits, 1).indices
    finally:
        torch.set_flush_denormal(False)
    assert [result.item() for result in results] == [1, 1, 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_compiles_and_still_sees_nan(device, dynamic):
    def step(logits, count, history):
        options = {"top_k": 5, "top_p": [0.9, 0.5], "logit_bias": {1: 2.0}, "output_ids": history}
        result = lk.sample_with_logprobs(logits, seed=1, step=count, top_logprobs=2, **options)
        return *result, lk.sampling_probs(logits, **options), lk.sample(logits, top_k=1)

    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    logits = torch.randn(2, 30, device=device, requires_grad=True)
    history = torch.tensor([[1, 2], [3, -1]], device=device)
    for count in 0, 1, torch.tensor(2, device=device):
        torch.testing.assert_close(compiled(logits, count, history), step(logits, count, history))
    with pytest.raises(lk.ValueError, match="NaN"):
        compiled(logits * NAN, 1, history)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), list(itertools.product([None, 40], [None, 0.3, 0.9], [None, 0.02]))
)
def test_kept_sets_equal_those_of_transformers(device, top_k, top_p, min_p):
    transformers = pytest.importorskip("transformers")
    logits = 3 * torch.randn(24, 5000, device=device)
    history = logits.topk(10).indices[:, ::2]

    def warped(nudge):
        warpers = [
            transformers.RepetitionPenaltyLogitsProcessor(1.3),
            transformers.TemperatureLogitsWarper(1.25),
            *([transformers.TopKLogitsWarper(top_k)] if top_k else []),
            *([transformers.TopPLogitsWarper(top_p + nudge)] if top_p else []),
            *([transformers.MinPLogitsWarper(min_p)] if min_p else []),
        ]
        return transformers.LogitsProcessorList(warpers)(history, logits.double()).softmax(-1)

    filters = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    probs = lk.sampling_probs(
        logits, temperature=1.25, prompt_ids=history, repetition_penalty=1.3, **filters
    )
    # A row whose running sum meets top_p within float32's precision is a tie.
    expected = warped(-1e-6)
    clear = ((expected > 0) == (warped(1e-6) > 0)).all(-1)
    assert clear.sum() >= 22
    assert torch.equal(probs[clear] > 0, expected[clear] > 0)
    torch.testing.assert_close(probs[clear].double(), expected[clear], rtol=1e-5, atol=2**-40)


@pytest.mark.gpu
def test_a_graph_draws_anew_at_each_replay():
    logits = torch.randn(4, 9000, device="cuda")
    step = torch.zeros((), dtype=torch.int64, device="cuda")
    lk.sample(logits, seed=1, step=step, top_p=0.9)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tokens = lk.sample(logits, seed=1, step=step, top_p=0.9)
        step += 1
    for count in range(3):
        graph.replay()
        assert tokens.tolist() == lk.sample(logits.cpu(), seed=1, step=count, top_p=0.9).tolist()
    lk.check()


def test_verify_draft_takes_ragged_drafts_and_compiles(device):
    logits = torch.randn(2, 4, 50, device=device)
    settings = {"seed": [3, 4], "top_p": 0.9}
    text = torch.stack([lk.sample(logits[:, i], step=7 + i, **settings) for i in range(4)], -1)
    first, second = text.tolist()
    expected = [first, [*second[:2], -1, -1]], [4, 2]
    for given in logits, logits.cpu().numpy():
        results = lk.verify_draft(given, [first[:3], second[:1]], step=7, **settings)
        assert tuple(result.tolist() for result in results) == expected
    for empty in [], np.zeros(0, int):
        assert lk.verify_draft(logits[:, :1], [empty] * 2, step=7, **settings)[1].tolist() == [1, 1]

    # A draft that was drawn from the target's own probabilities is always accepted.
    probs = lk.sampling_probs(logits[:, :3])
    compiled = torch.compile(lk.verify_draft, fullgraph=True, backend="aot_eager")
    tokens, counts = compiled(logits, text[:, :3], draft_probs=probs, seed=1, step=0)
    assert counts.tolist() == [4, 4] and torch.equal(tokens[:, :3], text[:, :3])


def test_each_row_may_ban_n_grams_of_its_own_size():
    probs = lk.sampling_probs(
        np.zeros((3, 8)), prompt_ids=[5, 7], output_ids=[5], no_repeat_ngram_size=[None, 1, 2]
    )
    assert [np.flatnonzero(row == 0).tolist() for row in probs] == [[], [5, 7], [7]]
