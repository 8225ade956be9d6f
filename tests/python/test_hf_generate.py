"""transformers' generate, with and without lk.hf.generate."""

import functools

import pytest
import torch

import logitkit as lk
from tiny_models import tiny, transformers

tokenizers = pytest.importorskip("tokenizers")

PROMPTS = torch.tensor([[0, 0, 5, 9, 5], [7, 8, 7, 8, 7], [0, 3, 4, 4, 4]])
BATCH = {"input_ids": PROMPTS, "attention_mask": (PROMPTS != 0).long(), "max_new_tokens": 12}


@pytest.fixture(scope="module", params=["llama", "t5"])
def model(request):
    if request.param == "llama":
        return tiny().eval()
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=97, decoder_start_token_id=0, initializer_factor=3.0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def ours(model, **keywords):
    return model.generate(**{**BATCH, **keywords}, custom_generate=lk.hf.generate)


class Reverse(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.flip(-1)


class AtAHighScore(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores):
        return scores[-1].softmax(-1).amax(-1) > 0.5


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"repetition_penalty": 1.7},
        {"no_repeat_ngram_size": 2},
        {"repetition_penalty": 1.7, "no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "min_new_tokens": 4, "eos_token_id": list(range(40, 70))},
        {"repetition_penalty": 3.0, "logits_processor": [Reverse()]},
        {"stopping_criteria": [AtAHighScore()], "renormalize_logits": True},
        {"max_time": 0.0},
        {"use_cache": False},
    ],
    ids=lambda keywords: ",".join(keywords),
)
def test_greedy_output_is_generates_own(model, keywords):
    wanted = ["return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states"]
    keywords = {**keywords, **dict.fromkeys(wanted, True)}
    expected, actual = model.generate(**BATCH, **keywords), ours(model, **keywords)
    assert type(actual) is type(expected) and list(actual) == list(expected)
    for name in set(expected) - {"cache", "past_key_values"}:
        torch.testing.assert_close(actual[name], expected[name], rtol=0, atol=0)


class Recorder(transformers.generation.BaseStreamer):
    def __init__(self):
        self.calls = []

    def put(self, value):
        self.calls.append(value.tolist())

    def end(self):
        self.calls.append("end")


def test_a_streamer_and_stop_strings_work_as_without_us():
    model = tiny().eval()
    words = tokenizers.Tokenizer(tokenizers.models.BPE({chr(32 + i): i for i in range(97)}, []))
    words.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    whole = model.generate(**BATCH)
    stops = {"tokenizer": tokenizer, "stop_strings": [tokenizer.decode(x[8:10]) for x in whole]}
    streamers = Recorder(), Recorder(), Recorder()
    expected = model.generate(**BATCH, **stops, streamer=streamers[0])
    assert torch.equal(ours(model, **stops, streamer=streamers[1]), expected)
    seeded = functools.partial(lk.hf.generate, seed=1)
    model.generate(**BATCH, **stops, streamer=streamers[2], custom_generate=seeded)
    assert expected.shape[1] < whole.shape[1]
    assert streamers[2].calls == streamers[1].calls == streamers[0].calls


@pytest.mark.parametrize(
    ("keywords", "unfused"),
    [
        ({"temperature": 1.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1}, 0),
        ({"top_k": 0, "top_p": 0.6, "repetition_penalty": 4.0, "renormalize_logits": True}, 0),
        ({"top_k": 8, "no_repeat_ngram_size": 1, "logits_processor": [Reverse()]}, 2),
        ({"top_k": 0, "temperature": 2.0, "typical_p": 0.5}, 2),
    ],
)
def test_sampled_tokens_have_generates_distribution(model, keywords, unfused, monkeypatch):
    count, lists = 1000, []
    run = transformers.LogitsProcessorList.__call__
    keywords = {**keywords, "do_sample": True, "max_new_tokens": 1}
    scores = model.generate(**BATCH | keywords, return_dict_in_generate=True, output_scores=True)
    expected = count * scores.scores[0].softmax(-1)
    monkeypatch.setattr(
        transformers.LogitsProcessorList, "__call__", lambda *a: lists.append(a[0]) or run(*a)
    )
    tokens = ours(model, **keywords, num_return_sequences=count, seed=1)[:, -1].view(3, count)
    assert [len(processors) for processors in lists] == [unfused]
    counts = torch.nn.functional.one_hot(tokens, 97).sum(1)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()


@pytest.mark.parametrize(("width", "k"), [(97, 1), (97, 3), (30000, 2), (30000, 50)])
def test_top_k_keeps_its_ties_as_in_transformers(width, k):
    row = -torch.rand(width) - 1
    row[torch.randperm(width)[: k + 3]] = 0
    draw = lk.hf._generate._Draw([transformers.TopKLogitsWarper(k)], True, 0, False)
    tokens = draw(PROMPTS, row.expand(20 * (k + 3), width)).argmax(-1)
    assert torch.equal(tokens.unique(), (row == 0).nonzero()[:, 0])


def test_a_seed_repeats_whatever_is_returned(model):
    text = ours(model, do_sample=True, temperature=5.0, seed=1)
    scored = {"return_dict_in_generate": True, "output_scores": True}
    assert torch.equal(
        ours(model, do_sample=True, temperature=5.0, seed=1, **scored).sequences, text
    )
    assert not torch.equal(ours(model, do_sample=True, temperature=5.0, seed=2), text)
    texts = [(torch.manual_seed(3), ours(model, do_sample=True))[1] for _ in range(2)]
    assert torch.equal(*texts)


def test_nan_names_the_row_and_the_step_unless_the_row_has_stopped():
    model = tiny().eval()

    def spoil(input_ids, scores):
        return (
            scores.index_fill(0, torch.tensor(1), torch.nan) if input_ids.shape[1] > 6 else scores
        )

    with pytest.raises(lk.ValueError, match=r"hf.generate: logits\[1, 0\] is NaN \(at step 2\)"):
        ours(model, logits_processor=[spoil])
    keywords = {"logits_processor": [spoil], "eos_token_id": int(model.generate(**BATCH)[1, 5])}
    assert torch.equal(ours(model, **keywords), model.generate(**BATCH, **keywords))


@pytest.mark.parametrize(
    "keywords",
    [
        {"suppress_tokens": [9]},
        {"renormalize_logits": True},
        {"do_sample": True, "eta_cutoff": 0.1},
    ],
)
def test_no_processor_hides_or_spreads_the_models_nan(keywords):
    model = tiny().eval()
    model.lm_head.register_forward_hook(
        lambda _, __, x: x.index_fill(-1, torch.tensor(9), torch.nan)
    )
    with pytest.raises(lk.ValueError, match=r"logits\[0, 9\] is NaN \(at step 0\)"):
        ours(model, **keywords)
    repaired = {"remove_invalid_values": True}
    assert torch.equal(ours(model, **repaired), model.generate(**BATCH, **repaired))


def test_other_modes_are_refused_by_name():
    model = tiny().eval()
    for name, keywords in {
        "beam search": {"num_beams": 2},
        "beam sample": {"num_beams": 2, "do_sample": True},
        "assisted generation": {"assistant_model": model},
        "contrastive search": {"penalty_alpha": 0.5, "top_k": 3},
    }.items():
        with pytest.raises(lk.ValueError, match=f"asks for {name}"):
            ours(model, **keywords)
