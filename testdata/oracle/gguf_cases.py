"""The reference checkpoints that are converted to GGUF, and what each needs for that."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from case import WINDOW, Json

Tensors = dict[str, Any]


@dataclass
class Conversion:
    # Changes to the model, for settings that GGUF has no way to hold. Its logits are computed again.
    changed_config: Json = field(default_factory=dict)
    changed_tensors: Callable[[Tensors], Tensors] | None = None
    # The spellings of published checkpoints, which are the only ones that the converter knows.
    config: Json = field(default_factory=dict)
    tensors: Callable[[Tensors], Tensors] | None = None
    # Keys that GGUF has and the converter leaves out, because llama.cpp assumes published models' values.
    keys: Json = field(default_factory=dict)
    tower_keys: Json = field(default_factory=dict)


def without(pattern: str) -> Callable[[Tensors], Tensors]:
    return lambda tensors: {name: w for name, w in tensors.items() if not re.search(pattern, name)}


def renamed(*rules: tuple[str, str]) -> Callable[[Tensors], Tensors]:
    def rename(name: str) -> str:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name
    return lambda tensors: {rename(name): w for name, w in tensors.items()}


def without_first_layer(tensors: Tensors) -> Tensors:
    return renamed((r"layers\.1\.", "layers.0."))(without(r"layers\.(?!1\.)")(tensors))


def transposed_experts(tensors: Tensors) -> Tensors:
    return {name: w.transpose(1, 2).contiguous() if ".experts." in name else w for name, w in tensors.items()}


def gemma3_as_published(tensors: Tensors) -> Tensors:
    return renamed(("^vision_tower.", "vision_tower.vision_model."))(without(r"tower\.head\.")(tensors))


def with_audio_projection(tensors: Tensors) -> Tensors:
    return tensors | {"model.embed_audio.embedding_projection.weight": torch.zeros(64, 8)}


def pixels(most: int, fewest: int = 0) -> Json:
    return {"vision.image_max_pixels": most} | ({"vision.image_min_pixels": fewest} if fewest else {})


USUAL_ROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=10_000.0))
ALTERNATING = {"attention.sliding_window_pattern": 2}
MAMBA_FIRST = dict(layer_types=["mamba", "attention"])
IDEFICS3 = Conversion(config=dict(architectures=["LlamaForCausalLM"]))
GEMMA4_HEADS = dict(global_head_dim=32)
GEMMA4_PIXELS = pixels(70 * 6 * 6)
QWEN_PIXELS = pixels(2600, 400)
NOMIC_BERT = dict(
    n_positions=8192, activation_function="swiglu", causal=False, prenorm=False, qkv_proj_bias=False,
    mlp_fc1_bias=False, mlp_fc2_bias=False, rotary_emb_fraction=1.0, rotary_emb_interleaved=False,
    rotary_emb_scale_base=None, rotary_emb_base=50)
AS_THEY_ARE = {
    "tiny": """deepseek_v3 deepseek_v32 gemma4 gemma4_text glm4_moe glm4_moe_lite glm_moe_dsa
        gpt_oss_mxfp4 granite granitemoe llama llama3 minimax_m2 mistral3 mixtral nemotron_h olmo3 phi3
        phi3_long qwen2 qwen2_yarn qwen3 qwen3_5_moe_text qwen3_5_text qwen3_next qwen3_vl smollm3""",
    "heads": "glm4_moe glm4_moe_lite qwen3_5_moe qwen3_next",
    "pooled": "modernbert_reranker qwen3_embedding qwen3_reranker xlm_roberta xlm_roberta_reranker",
}

CASES = {f"{kind}/{name}": Conversion() for kind, names in AS_THEY_ARE.items() for name in names.split()} | {
    "tiny/deepseek_v4": Conversion(
        config=dict(compress_ratios=[0, 4, 12], num_hash_layers=1, rope_parameters=None,
                    rope_scaling=dict(type="yarn", factor=16.0, original_max_position_embeddings=16)),
        tensors=renamed((r"^model\.", ""), ("embed_tokens", "embed"), (r"hc_head\.hc", "hc_head"),
                        (r"attn\.norm", "attn.kv_norm"))),
    "tiny/gemma": Conversion(changed_config=USUAL_ROPE),
    "tiny/gemma2": Conversion(changed_config=USUAL_ROPE | dict(query_pre_attn_scalar=32)),
    "tiny/gemma3": Conversion(changed_config=dict(query_pre_attn_scalar=32), keys=ALTERNATING),
    "tiny/gemma3_text": Conversion(keys=ALTERNATING | {"attention.scale": 0.25}),
    "tiny/granitemoehybrid": Conversion(config=MAMBA_FIRST),
    "tiny/granitemoehybrid_dense": Conversion(config=MAMBA_FIRST, keys={"rope.scaling.finetuned": True}),
    "tiny/idefics3": IDEFICS3,
    "tiny/lfm2": Conversion(changed_config=dict(conv_bias=False), changed_tensors=without(r"\.bias$")),
    "tiny/lfm2_moe": Conversion(keys={"expert_weights_scale": 1.5}),
    "tiny/mistral": Conversion(keys={"attention.sliding_window": WINDOW}),
    "tiny/muse_glimmer": Conversion(changed_config=dict(post_norm_eps=1e-8)),
    "tiny/nemotron_h_latent": Conversion(changed_config=dict(time_step_limit=[0.0, 1e9])),
    "tiny/qwen3_moe": Conversion(changed_config=dict(num_hidden_layers=1, mlp_only_layers=[]),
                                 changed_tensors=without_first_layer),
    "tiny/qwen3_vl_moe": Conversion(tensors=transposed_experts),
    "tiny/qwen4_exp": Conversion(config=dict(layer_types=["linear_attention", "full_attention"])),
    "pooled/bert": Conversion(keys={"tokenizer.ggml.normalizer.lowercase": True,
                                    "tokenizer.ggml.normalizer.strip_accents": False}),
    "pooled/embeddinggemma": Conversion(keys=ALTERNATING),
    "pooled/nomic_bert": Conversion(config=NOMIC_BERT),
    "vision/gemma3": Conversion(tensors=gemma3_as_published,
                                keys={"attention.sliding_window_pattern": [True, False, False]}),
    "vision/gemma4": Conversion(config=GEMMA4_HEADS, tower_keys=GEMMA4_PIXELS),
    "vision/gemma4_small": Conversion(config=GEMMA4_HEADS, tower_keys=GEMMA4_PIXELS),
    "vision/gemma4_unified": Conversion(config=GEMMA4_HEADS, tensors=with_audio_projection,
                                        tower_keys=GEMMA4_PIXELS),
    "vision/idefics3": IDEFICS3,
    "vision/mistral3": Conversion(tower_keys={"vision.image_size": 55}),
    "vision/qwen3_5": Conversion(tower_keys=QWEN_PIXELS),
    "vision/qwen3_5_moe": Conversion(tower_keys=QWEN_PIXELS),
    "vision/qwen3_vl": Conversion(tower_keys=QWEN_PIXELS),
    "vision/qwen3_vl_moe": Conversion(tensors=transposed_experts, tower_keys=QWEN_PIXELS),
    "vision/smolvlm": IDEFICS3,
}
