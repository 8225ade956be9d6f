"""Every language model of the installed transformers, tiny, with and without the patch.

LOGITKIT_ARCHITECTURES is a regular expression that selects among the names, such as "causal/gemma".
LOGITKIT_ARCHITECTURES_LOG names a file that gets a line for each. A later run skips those that
it holds, so delete a line to try that architecture again.
"""

import contextlib
import copy
import json
import os
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import logitkit as lk
from tiny_models import transformers

pytestmark = pytest.mark.large

AUTO = transformers.models.auto.modeling_auto
KINDS = {
    "causal": AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": AUTO.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": AUTO.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image": AUTO.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "speech": AUTO.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
}
VOCABULARY, MOST_PARAMETERS = 131, 40_000_000
# A size whose name matches is cut to the number. The first match holds.
SIZES = {
    r"vocab_size(_per_layer_input)?$": VOCABULARY,
    r"^((out_)?hidden_size|d_model|n_embd|dim|emb(ed)?_dim|embedding_(size|dim))$": 64,
    r"^word_embed_proj_dim$|^image_size$": 64,
    r"intermediate|ffn|d_ff|n_inner|d_inner|dff|^hidden_dim$|feed_forward_size": 32,
    r"^(num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth)$": 2,
    r"^(num_attention_heads|num_key_value_heads|n_heads?|num_heads|\w+coder_attention_heads)$": 2,
    r"^(num_experts|num_local_experts|n_routed_experts|moe_num_experts)$": 4,
    r"^(num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts)$": 2,
    r"^(n_group|topk_group)$": 1,
    r"lora_rank$|^(mamba_)?chunk_size$": 16,
}


def one_head_of(width):
    """The rotary sections of some vision-language models have a fixed sum."""
    sizes = {"hidden_size": width, "num_attention_heads": 1, "num_key_value_heads": 1}
    return {"text_config": {**sizes, "head_dim": width}}


# What these need besides, because their defaults are incomplete or do not suit the sizes above.
HEADS = {"head_dim": 32, "num_key_value_heads": 2}
EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
NEEDS = {
    **dict.fromkeys(["helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"], HEADS),
    **dict.fromkeys(["deepseek_v2", "dots1"], EXPERTS),
    **dict.fromkeys(["glm46v", "glm4v", "glm_ocr", "glmga"], one_head_of(64)),
    **dict.fromkeys(["glm4v_moe", "qwen2_vl", "qwen2_5_vl"], one_head_of(128)),
    "codegen": {"rotary_dim": 8, "n_head": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gptj": {"rotary_dim": 8},
    "lfm2_moe": {"layer_types": ["full_attention", "conv"]},
    "mamba2": {"num_heads": 8, "head_dim": 16, "n_groups": 1},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "moonshine": {"pad_token_id": 0},
    "nemotron": HEADS,
    "reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"],
        "local_attn_chunk_length": 4,
        "hidden_dropout_prob": 0.0,  # It seeds its dropout from the operating system.
        "local_attention_probs_dropout_prob": 0.0,
    },
    "xmod": {"default_language": "en_XX"},
}


def shrunk(config, depth_too):
    """The settings that make a default config tiny."""
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {**shrunk(value, depth_too), "model_type": value.model_type}
        elif type(value) is int and name.endswith(("token_id", "_index")) and value >= VOCABULARY:
            settings[name] = VOCABULARY - 1
        elif type(value) is int:
            most = next((n for pattern, n in SIZES.items() if re.search(pattern, name)), value)
            if most < value and (depth_too or "layer" not in name or "vocab" in name):
                settings[name] = most
    return settings


def variants(config_class):
    """Configs from the smallest to the nearest to the default. Some sizes must suit each other."""
    default = config_class()
    for depth_too in True, False:
        settings = shrunk(default, depth_too)
        for name, value in NEEDS.get(default.model_type, {}).items():
            settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
        yield lambda settings=settings: config_class(**copy.deepcopy(settings))
        yield lambda settings=settings: assigned(copy.deepcopy(default), settings)


def assigned(config, settings):
    for name, value in settings.items():
        if isinstance(value, dict):
            assigned(getattr(config, name), value)
        else:
            setattr(config, name, value)
    return config


def batch_for(model):
    ids = torch.randint(3, 30, (2, 8), generator=torch.Generator().manual_seed(0))
    labels = ids.clone()
    labels[1, -2:] = -100
    config, name = model.config, model.main_input_name
    if config.model_type == "speech_to_text":
        return {name: torch.randn(2, 16, config.input_feat_per_channel), "labels": labels}
    if name == "input_features" and hasattr(config, "num_mel_bins"):
        features = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
        return {name: features, "labels": labels}
    if name == "input_values":
        return {name: torch.randn(2, 4000), "labels": labels}
    batch = {"input_ids": ids, "labels": labels}
    if config.model_type in ("blip", "blip-2", "git"):
        batch["pixel_values"] = torch.randn(2, 3, 64, 64)
    return {**batch, "decoder_input_ids": ids} if config.is_encoder_decoder else batch


def results(model, batch, training):
    for seed in torch.manual_seed, random.seed, np.random.seed:
        seed(0)
    model.train(training).zero_grad()
    with torch.set_grad_enabled(training):
        output = model(**batch)
    if training:
        output.loss.sum().backward()
    grads = {name: weight.grad for name, weight in model.named_parameters()}
    return output.loss.detach(), output.logits, grads


def build(kind, model_type):
    """A model, a batch and the unpatched results in both modes, or why transformers gave none."""
    names, why = KINDS[kind][model_type], "it stays too large"
    with contextlib.suppress(Exception):
        model_class = getattr(transformers, names if isinstance(names, str) else names[0])
        for make in variants(model_class.config_class):
            try:
                config = make()
                config.use_cache = False
                if model_type == "reformer":
                    config.is_decoder = kind == "causal"
                with torch.device("meta"):
                    if model_class(config).num_parameters() > MOST_PARAMETERS:
                        continue
                torch.manual_seed(0)
                model = model_class(config).float()
                batch, twin = batch_for(model), copy.deepcopy(model)
                expected = [results(twin, batch, training) for training in (True, False)]
                assert expected[0][0].isfinite().all(), "its loss is not finite"
                return model, batch, expected
            except Exception as error:
                why = repr(error)[:200]
    return why


def assert_close(actual, expected, largest):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * largest, equal_nan=True)


def outcome(kind, model_type):
    """One of "unbuilt", "refused", "wrong", "unfused" and "fused", and the details."""
    if isinstance(built := build(kind, model_type), str):
        return "unbuilt", built
    model, batch, expected = built
    try:
        first = lk.hf.patch(model, logits="never")
    except lk.TypeError as error:
        return "refused", str(error)
    reports = []
    try:
        for training, (loss, logits, grads) in zip((True, False), expected, strict=True):
            ours = results(model, batch, training)
            reports.append(lk.hf.last_report(model))
            assert_close(ours[0], loss, 0.1)
            assert_close(ours[1], None if reports[-1].fused else logits, 0)
            if training:
                every = torch.cat([one.flatten() for one in grads.values() if one is not None])
                assert_close(ours[2], grads, every.nan_to_num().abs().max().item())
        lk.hf.patch(model)
        ours = results(model, batch, training=False)
        assert_close(ours[0], loss, 0.1)
        assert_close(ours[1], logits, 0)
        if kind == "causal" and reports[0].fused:
            assert first == reports[0], f"patch reported {first}"
    except Exception as error:
        return "wrong", repr(error)[:400]
    reasons = [report.reason for report in reports if not report.fused]
    return ("unfused", reasons[0]) if reasons else ("fused", "")


def test_none_is_wrong_and_nearly_all_are_fused(tmp_path):
    log = Path(os.environ.get("LOGITKIT_ARCHITECTURES_LOG", tmp_path / "log"))
    log.touch()
    known = {name: rest for name, *rest in map(json.loads, log.read_text().splitlines())}
    names = [f"{kind}/{model_type}" for kind, types in KINDS.items() for model_type in types]
    chosen = [
        name for name in names if re.search(os.environ.get("LOGITKIT_ARCHITECTURES", ""), name)
    ]
    for name in chosen:
        if name not in known:
            with warnings.catch_warnings(), log.open("a") as lines:
                warnings.simplefilter("ignore")
                known[name] = outcome(*name.split("/"))
                print(json.dumps([name, *known[name]]), file=lines)

    def those(*outcomes):
        return {name: known[name][1] for name in chosen if known[name][0] in outcomes}

    assert not those("wrong")
    left = those("unfused", "refused")
    assert len(left) <= 0.05 * (len(left) + len(those("fused"))), left
    if chosen == names:
        assert len(those("unbuilt")) <= 0.2 * len(names), those("unbuilt")
