"""Random one-layer transformers models, and how a patched one is compared with the original."""

import contextlib
import re
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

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
BERT = {"intermediate_size": 16, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
T5 = {
    "d_kv": 8,
    "d_ff": 16,
    "num_decoder_layers": 1,
    "dropout_rate": 0.0,
    "decoder_start_token_id": 0,
}
BART = {
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "dropout": 0.0,
    "init_std": 0.5,
    "decoder_start_token_id": 1,
}
WHISPER = {**BART, "num_mel_bins": 4, "max_source_positions": 6, "max_target_positions": 32}
# The config, and the scale and cap that it means.
MODELS = {
    "gpt2": ({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, 1, None),
    "llama": (LLAMA, 1, None),
    "qwen2": (LLAMA, 1, None),
    "gemma2": ({**LLAMA, "head_dim": 8, "final_logit_softcapping": 3.0}, 1, 3),
    "cohere": ({**LLAMA, "logit_scale": 0.3}, 0.3, None),
    "granite": ({**LLAMA, "logits_scaling": 8.0}, 0.125, None),
    "mixtral": ({**LLAMA, "num_local_experts": 4, "output_router_logits": True}, 1, None),
    "opt": ({"ffn_dim": 16, "word_embed_proj_dim": 16, "dropout": 0.0}, 1, None),
    "bert": (BERT, 1, None),
    "t5": (T5, 1, None),
    "bart": (BART, 1, None),
    "whisper": (WHISPER, 1, None),
}
AUTO_CLASSES = {
    "bert": "AutoModelForMaskedLM",
    "t5": "AutoModelForSeq2SeqLM",
    "bart": "AutoModelForSeq2SeqLM",
    "whisper": "AutoModelForSpeechSeq2Seq",
}


def tiny(kind="llama", device="cpu", **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind][0], **more)
    model = getattr(transformers, AUTO_CLASSES.get(kind, "AutoModelForCausalLM")).from_config(
        config
    )
    if kind == "bart":
        model.final_logits_bias.normal_()
    return model.to(device).train()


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


def batch_on(device, kind="llama"):
    batch = examples(2)
    if kind == "whisper":
        batch = {
            "input_features": torch.arange(96.0).sin().view(2, 4, 12),
            "labels": batch["labels"],
        }
    return {name: value.to(device) for name, value in batch.items()}


def loss_and_grads(model, batch):
    loss = model(**batch).loss
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return loss, torch.autograd.grad(loss, weights, allow_unused=True)


def assert_same_training(model, original, batch):
    torch.testing.assert_close(
        loss_and_grads(model, batch), loss_and_grads(original, batch), rtol=1e-4, atol=1e-5
    )


class Shapes(TorchDispatchMode):
    """The shapes of the tensors that torch computes."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen.add(tuple(getattr(result, "shape", ())))
        return result


# For a test module's `pytestmark`: the patch may warn only where a test expects it to.
NO_OTHER_WARNING = pytest.mark.filterwarnings("error:hf.patch")


@contextlib.contextmanager
def one_warning(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "hf.patch")
        yield
    ours = [str(one.message) for one in caught if str(one.message).startswith("hf.patch")]
    assert len(ours) == 1 and re.search(reason, ours[0]), ours
