"""Random one-layer transformers models, and how a patched one is compared with the original."""

import contextlib
import re
import warnings

import pytest
import torch

import logitkit as lk

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 97,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LLAMA = {"intermediate_size": 16, "num_key_value_heads": 2}
# The config, and the scale and cap that it means.
MODELS = {
    "gpt2": ({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, 1, None),
    "llama": (LLAMA, 1, None),
    "qwen2": (LLAMA, 1, None),
    "gemma2": ({**LLAMA, "head_dim": 8, "final_logit_softcapping": 3.0}, 1, 3),
    "cohere": ({**LLAMA, "logit_scale": 0.3}, 0.3, None),
    "granite": ({**LLAMA, "logits_scaling": 8.0}, 0.125, None),
    "mixtral": ({**LLAMA, "num_local_experts": 4, "output_router_logits": True}, 1, None),
}


def tiny(kind="llama", device="cpu", **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind][0], **more)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def patched(kind="llama", device="cpu", **keywords):
    model = tiny(kind, device)
    assert lk.hf.patch(model, **keywords).fused
    return model


def examples(count, length=12, vocabulary=97):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, vocabulary, (count, length), generator=generator)
    mask = torch.arange(length) < torch.randint(3, length, (count, 1), generator=generator)
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def batch_on(device):
    return {name: value.to(device) for name, value in examples(2).items()}


def loss_and_grads(model, batch):
    loss = model(**batch).loss
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def assert_same_training(model, original, batch):
    torch.testing.assert_close(
        loss_and_grads(model, batch), loss_and_grads(original, batch), rtol=1e-4, atol=1e-5
    )


# For a test module's `pytestmark`: the patch may warn only where a test expects it to.
NO_OTHER_WARNING = pytest.mark.filterwarnings("error:hf.patch")


@contextlib.contextmanager
def one_warning(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "hf.patch")
        yield
    ours = [str(one.message) for one in caught if str(one.message).startswith("hf.patch")]
    assert len(ours) == 1 and re.search(reason, ours[0]), ours
