"""Under torch.compile, a float keyword may change at each step."""

import pytest
import torch

import logitkit as lk

IDS = [1, 0, 3]


def loss_keywords(x):
    return {"label_smoothing": x, "logit_scale": x, "softcap": 9 * x, "z_loss": x, "normalizer": x}


def logprobs_keywords(x):
    return {"temperature": x, "logit_scale": 1 + x, "softcap": 9 * x}


def sampler_keywords(x):
    penalties = {"repetition_penalty": 1 + x, "presence_penalty": x, "frequency_penalty": x}
    return {"temperature": x, "top_p": 1 - x / 9, "min_p": x / 9, "output_ids": IDS, **penalties}


CALLS = {
    "cross_entropy": lambda a, x: lk.cross_entropy(a, IDS, **loss_keywords(x)),
    "one keyword alone": lambda a, x: lk.cross_entropy(a, IDS, z_loss=x, normalizer=2),
    "cross_entropy_with_grad": lambda a, x: lk.cross_entropy_with_grad(
        a, IDS, upstream=x, **loss_keywords(x)
    )[1],
    "linear_cross_entropy": lambda a, x: lk.linear_cross_entropy(
        a, a.T @ a, IDS, **loss_keywords(x)
    ),
    "unreduced head": lambda a, x: lk.linear_cross_entropy(
        a, a.T @ a, IDS, reduction="none", z_loss=x
    ),
    "token_logprobs": lambda a, x: lk.token_logprobs(a, IDS, **logprobs_keywords(x)),
    "linear_token_logprobs": lambda a, x: lk.linear_token_logprobs(
        a, a.T @ a, IDS, **logprobs_keywords(x)
    ),
    "sample": lambda a, x: lk.sample(a, seed=2**63 + 1, step=0, top_k=3, **sampler_keywords(x)),
    "sampling_probs": lambda a, x: lk.sampling_probs(a, **sampler_keywords(x)),
    "lists and maps": lambda a, x: lk.sampling_probs(a, temperature=[x, 1, x], logit_bias={"1": x}),
}


def with_gradient(result, logits):
    return result, torch.autograd.grad(result.sum(), logits) if result.requires_grad else None


def assert_two_graphs_serve_every_value(call, backend, device):
    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend=backend)
    logits = torch.randn(3, 4, dtype=torch.float64, device=device, requires_grad=True)
    for step, x in enumerate([0.1, 0.2, 0.3, 0.7]):
        with torch.compiler.set_stance("fail_on_recompile" if step >= 2 else "default"):
            actual = with_gradient(compiled(logits, x), logits)
        # A float that had been rounded to float32 on the way would miss this by far.
        expected = with_gradient(call(logits, x), logits)
        torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-12)
    return compiled, logits


@pytest.mark.parametrize("name", CALLS)
def test_it_compiles_once_more_at_most(name, device):
    assert_two_graphs_serve_every_value(CALLS[name], "aot_eager", device)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.large)])
def test_other_backends_follow_the_value_and_still_check_it(backend, device):
    compiled, logits = assert_two_graphs_serve_every_value(CALLS["cross_entropy"], backend, device)
    with pytest.raises(lk.ValueError, match=r"label_smoothing is 1\.5"):
        compiled(logits, 1.5)
