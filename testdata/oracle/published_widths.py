#!/usr/bin/env python3
"""Write random checkpoints with a few layers of each family's published widths, and their true logits.

They take gigabytes, so none is stored. Check them with `celer doctor --oracle OUT_DIR`.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from case import Case, Json
from safetensors.numpy import save_file
from tokens import Array, pick_tokens

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
COMMON: Json = dict(num_hidden_layers=2, vocab_size=1024, bos_token_id=0, eos_token_id=2, pad_token_id=0)
GEMMA4: Json = dict(layer_types=[SLIDING, FULL], final_logit_softcapping=30.0, hidden_size_per_layer_input=0)

# Whatever these leave out is transformers' default, which is a published model's size.
MODELS: dict[str, tuple[str, Json]] = {
    "gemma4_26b_a4b": ("gemma4_text", GEMMA4 | dict(
        hidden_size=2816, intermediate_size=2112, num_attention_heads=16, num_key_value_heads=8,
        attention_k_eq_v=True, num_global_key_value_heads=2, enable_moe_block=True, num_experts=128,
        top_k_experts=8, moe_intermediate_size=704)),
    "gemma4_31b": ("gemma4_text", GEMMA4 | dict(
        hidden_size=5376, intermediate_size=21504, num_attention_heads=32, num_key_value_heads=16,
        attention_k_eq_v=True, num_global_key_value_heads=4)),
    "gemma4_e2b": ("gemma4_text", GEMMA4 | dict(
        hidden_size=1536, intermediate_size=6144, num_key_value_heads=1, num_hidden_layers=4,
        layer_types=[SLIDING, FULL] * 2, num_kv_shared_layers=2, use_double_wide_mlp=True,
        hidden_size_per_layer_input=256, vocab_size_per_layer_input=1024)),
    "ministral3": ("ministral3", {}),
    "glm4_moe_lite": ("glm4_moe_lite", {}),
    "nemotron_3_nano": ("nemotron_h", dict(
        hidden_size=2688, hybrid_override_pattern="M*E", num_hidden_layers=3, mamba_num_heads=64,
        num_key_value_heads=2, n_routed_experts=128, num_experts_per_tok=6, moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712, routed_scaling_factor=2.5)),
    "granite_4_h_tiny": ("granitemoehybrid", dict(
        hidden_size=1536, layer_types=[LINEAR, FULL], num_attention_heads=12, num_key_value_heads=4,
        mamba_n_heads=48, mamba_d_state=128, num_local_experts=64, num_experts_per_tok=6,
        intermediate_size=512, attention_multiplier=0.0078125, residual_multiplier=0.22)),
    "lfm2": ("lfm2", dict(full_attn_idxs=[1])),
    "lfm2_moe": ("lfm2_moe", dict(layer_types=["conv", FULL], num_dense_layers=1)),
    "qwen3_next": ("qwen3_next", dict(layer_types=[LINEAR, FULL])),
    "qwen3_vl_8b": ("qwen3_vl_text", dict(intermediate_size=12288, num_key_value_heads=8)),
    "muse_glimmer": ("muse_glimmer_text", {}),
    "minimax_m2": ("minimax_m2", dict(rotary_dim=64)),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0])),
    "olmo3": ("olmo3", dict(layer_types=[SLIDING, FULL])),
    # These four have fewer experts and n-grams than the published models, so that they fit a GPU in f32.
    "deepseek_v32": ("deepseek_v32", dict(first_k_dense_replace=1, n_routed_experts=32)),
    "glm_moe_dsa": ("glm_moe_dsa",
                    dict(first_k_dense_replace=1, n_routed_experts=32, index_topk_pattern="FS")),
    "deepseek_v4": ("deepseek_v4", dict(
        num_hidden_layers=3, compress_ratios=[0, 4, 128], compress_rate_hca=16, num_hash_layers=1,
        n_routed_experts=32)),
    "qwen4_exp": ("qwen4_exp_text", dict(
        hidden_size=2560, layer_types=[LINEAR, FULL], num_attention_heads=24, linear_num_value_heads=48,
        num_experts=64, moe_intermediate_size=640, shared_expert_intermediate_size=640,
        partial_rotary_factor=0.25, ple_layer_ids=[1], ngram_vocab_size_base=2000, split_ngram_parts=128,
        indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=128, indexer_budget=2048,
        indexer_compress_ratio=4, output_gate_type="sigmoid")),
}

# These text models come only inside a wrapper, which is given the smallest of towers.
WRAPPERS: dict[str, Json] = {
    "qwen3_vl_text": dict(vision_config=dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1)),
    "muse_glimmer_text": dict(vision_config=dict(
        num_hidden_layers=1, hidden_size=8, intermediate_size=8, num_attention_heads=1)),
}

# Trained models keep these gains small, and their attention would otherwise be all on one key.
GAINS = {"gemma4_text": {"[qk]_norm": 0.3}}


def random_model(case: Case, device: str) -> Any:
    if case.wrapper is None:
        config = transformers.AutoConfig.for_model(case.model_type, **case.config)
        auto: Any = transformers.AutoModelForCausalLM
    else:
        wrapper_type = case.model_type.removesuffix("_text")
        config = transformers.AutoConfig.for_model(wrapper_type, text_config=case.config, **case.wrapper)
        auto = transformers.AutoModelForImageTextToText
    with torch.device(device):
        model = auto.from_config(config, dtype=torch.bfloat16, attn_implementation="eager")
    for name, w in model.state_dict().items():
        if name.endswith("tid2eid"):
            w.copy_(torch.rand(len(w), config.n_routed_experts).argsort()[:, :w.shape[1]])
        if not w.is_floating_point():
            continue
        noise = torch.randn_like(w)
        if name.endswith(("A_log", "dt_bias")):
            w.copy_(0.5 * noise - 1.2)
        elif w.ndim == 1:
            w.add_(0.1 * noise)
        else:
            is_plain_table = re.search(r"embed(dings|_tokens)\.", name) and "gemma" not in case.model_type
            w.copy_(noise if is_plain_table else noise * w.shape[-1] ** -0.5)
        w.mul_(np.prod([gain for pattern, gain in case.gains.items() if re.search(pattern, name)]))
    return model.eval()


def write(name: str, path: Path, device: str) -> None:
    model_type, sizes = MODELS[name]
    case = Case(model_type, COMMON | sizes, {}, GAINS.get(model_type, {}), wrapper=WRAPPERS.get(model_type))
    model = random_model(case, device)
    model.save_pretrained(path)
    case.config |= model.config.get_text_config().to_dict()
    model.float()

    def forward(ids: Array) -> Array:
        logits: Array = model(torch.from_numpy(ids).long().to(device), use_cache=False).logits.cpu().numpy()
        return logits

    ids = pick_tokens(forward, case, np.random.default_rng(0))
    save_file({"tokens": ids[0], "logits": forward(ids)[0]}, path / "expected.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out_dir", type=Path, metavar="OUT_DIR")
    parser.add_argument("--only", nargs="+", choices=list(MODELS), metavar="NAME")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    # With TF32, a convolution would round its inputs to ten bits.
    torch.backends.cudnn.allow_tf32 = False
    for name in args.only or MODELS:
        write(name, args.out_dir / name, "cuda" if torch.cuda.is_available() else "cpu")


if __name__ == "__main__":
    main()
