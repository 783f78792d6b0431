"""Cases with a narrow residual stream, which keeps the checkpoints small although they need more layers."""

from dataclasses import replace
from typing import Any

from case import LENGTH, WINDOW, Ablations, Case, Edit, Json

SLIDING, FULL = "sliding_attention", "full_attention"
BASE: Json = dict(vocab_size=272, hidden_size=64, num_attention_heads=4, num_key_value_heads=2,
                  num_hidden_layers=2, intermediate_size=64, max_position_embeddings=256, rms_norm_eps=0.01,
                  rope_theta=500.0, bos_token_id=0, eos_token_id=2, pad_token_id=0)
TOWER: Json = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1,
                   patch_size=2)
NO_WINDOW: Ablations = {"window": dict(sliding_window=LENGTH)}
TOP_1: Ablations = {"second expert": dict(num_experts_per_tok=1)}


def flat(pattern: str) -> Edit:
    """Gives all of a weight's elements their mean."""
    return Edit(pattern, lambda w: w * 0 + w.mean())


def without(config: Json, *keys: str) -> Json:
    return {key: value for key, value in config.items() if key not in keys}


def in_mlx(case: Case, **config: Any) -> Case:
    """The same model with MLX's names, at 4 bits."""
    order: Ablations = {"code order": Edit(r"\.weight$", lambda w: w << 16 | w >> 16 if w.itemsize == 4
                                           and "int" in str(w.dtype) else w)}
    return replace(case, config=case.config | config, ablations=order, extras=(), wrapper=None,
                   quant=dict(q_bits=4, q_group_size=32))


def small_cases(shape: Json | None, experts: int) -> dict[str, Case]:
    """`shape` has other sizes to use, if there are any."""
    base = (shape or BASE) | dict(head_dim=16, num_hidden_layers=2, tie_word_embeddings=True)
    groups = (gemma4, attending, recurrent, indexed, packed)
    return {name: case for group in groups for name, case in group(base, experts).items()}


def gemma4(base: Json, experts: int) -> dict[str, Case]:
    def rope(share: float) -> Json:
        return dict(rope_parameters={
            SLIDING: dict(rope_type="default", rope_theta=100.0),
            FULL: dict(rope_type="proportional", rope_theta=500.0, partial_rotary_factor=share)})

    text = without(base, "rope_theta") | rope(0.25) | dict(
        global_head_dim=32, sliding_window=WINDOW, layer_types=[SLIDING, FULL], final_logit_softcapping=2.0,
        hidden_size_per_layer_input=0, num_kv_shared_layers=0, use_double_wide_mlp=False)
    large = text | dict(attention_k_eq_v=True, num_global_key_value_heads=1,
                        use_bidirectional_attention="vision")
    gains = {"[qk]_norm": 0.6}
    shared = Case("gemma4_text", text | dict(
        num_hidden_layers=4, layer_types=[SLIDING, FULL] * 2, num_kv_shared_layers=2,
        use_double_wide_mlp=True, intermediate_size=32, hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=base["vocab_size"]),
        NO_WINDOW | {"per-layer table": Edit("embed_tokens_per_layer"), "layer scalar": Edit(
            "layer_scalar", lambda w: w * 2), "per-layer projection": Edit("per_layer_model_projection")},
        gains | {"post_": 0.6, "embed_tokens_per": 1.0}, extras=("v4",))
    mixture = Case("gemma4", large | dict(
        enable_moe_block=True, num_experts=experts, top_k_experts=2, moe_intermediate_size=16), {
        "second expert": dict(top_k_experts=1), "expert scales": Edit("per_expert_scale", lambda w: w**3),
        "proportional rope": rope(1.0)}, gains | {r"router\.proj": 4.0}, extras=("v4",), wrapper={})
    return {
        "gemma4_text": shared,
        "gemma4": mixture,
        "gemma4_unified_text": Case("gemma4_unified_text", without(large, "hidden_size_per_layer_input"),
                                    NO_WINDOW | {"softcap": dict(final_logit_softcapping=None)}, gains),
        "mlx_gemma4_q4": in_mlx(replace(mixture, model_type="gemma4_text"), moe_intermediate_size=32),
    }


def attending(base: Json, experts: int) -> dict[str, Case]:
    """The families whose every layer has attention."""
    yarn = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=16)

    def ministral(beta: float) -> Json:
        return dict(rope_parameters=yarn | dict(
            rope_theta=500.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=beta))

    qwen_tower = dict(vision_config=dict(
        depth=1, hidden_size=8, intermediate_size=8, num_heads=1, patch_size=2, out_hidden_size=8,
        num_position_embeddings=4, deepstack_visual_indexes=[]))
    qwen3_vl = base | dict(rope_scaling=dict(rope_type="default", mrope_section=[4, 2, 2],
                                             mrope_interleaved=True))
    minimax = Case("minimax_m2", base | dict(
        num_local_experts=experts, num_experts_per_tok=2, intermediate_size=16, rotary_dim=8), TOP_1 | {
        "partial rotary": dict(rotary_dim=16), "selection bias": Edit("e_score"),
        "qk norm": flat("[qk]_norm")},
        {"o_proj": 2.0, r"experts\.down": 3.0, "w2|switch_mlp.down": 3.0}, extras=("v4",))
    return {
        "mistral3": Case(
            "mistral3", without(base, "rope_theta") | ministral(0.6) | dict(model_type="ministral3"),
            {"query scale": ministral(0.0)}, {"o_proj": 2.0, "[qk]_proj": 0.8},
            wrapper=dict(vision_config=TOWER | dict(model_type="pixtral", image_size=4, head_dim=8))),
        "idefics3": Case("idefics3", base | dict(model_type="llama", tie_word_embeddings=False),
                         {"rope theta": dict(rope_theta=1e5)}, {"o_proj": 2.0},
                         wrapper=dict(vision_config=TOWER | dict(image_size=4), pad_token_id=0)),
        "qwen3_vl": Case("qwen3_vl", qwen3_vl, {"qk norm": flat("[qk]_norm")}, {"o_proj": 2.0},
                         wrapper=qwen_tower),
        "qwen3_vl_moe": Case("qwen3_vl_moe", qwen3_vl | dict(
            num_experts=experts, num_experts_per_tok=2, moe_intermediate_size=16), TOP_1,
            {"experts.down": 3.0, r"mlp\.gate\.": 0.5}, wrapper=qwen_tower),
        "smollm3": Case("smollm3", base | dict(no_rope_layers=[1, 0]),
                        {"rope in every layer": dict(no_rope_layers=[1, 1])}, {"o_proj": 2.0}),
        "olmo3": Case("olmo3", base | dict(
            rope_theta=5e5, rope_scaling=yarn, sliding_window=WINDOW, layer_types=[SLIDING, FULL]),
            NO_WINDOW | {"rope scaling": dict(rope_scaling=None), "qk norm": flat("[qk]_norm")},
            {"embed": 4.0, "post_": 0.7}, extras=("v4",)),
        "muse_glimmer": Case("muse_glimmer", base | dict(
            sliding_window=WINDOW, qk_scale_factor=2.0, output_multiplier=0.5, final_logit_softcapping=1.5,
            post_norm_eps=1e-5), NO_WINDOW | {
            "rope in every layer": dict(layer_rope_theta=[500.0] * 2), "gate": Edit(r"self_attn\.gate"),
            "qk scale": dict(qk_scale_factor=1.0), "post norm eps": dict(post_norm_eps=0.03),
            "softcap": dict(final_logit_softcapping=100.0)}, {"o_proj": 0.7},
            wrapper=dict(vision_config=TOWER | dict(pos_emb_height=2, pos_emb_width=2), out_hidden_size=32,
                         projector_hidden_size=8)),
        "minimax_m2": minimax,
        "mlx_minimax_m2_q4": in_mlx(minimax, intermediate_size=32, shared_intermediate_size=0),
        "glm4_moe_lite": Case("glm4_moe_lite", without(base, "head_dim") | dict(
            num_key_value_heads=base["num_attention_heads"], rms_norm_eps=1e-6, q_lora_rank=24,
            kv_lora_rank=32, qk_nope_head_dim=24, qk_rope_head_dim=8, v_head_dim=32, n_routed_experts=experts,
            num_experts_per_tok=2, moe_intermediate_size=16, mlp_layer_types=["sparse", "dense"]), {
            "selection bias": Edit("e_score"), "routed scaling": dict(routed_scaling_factor=1.0),
            "interleaved rope": dict(rope_interleave=False)},
            {"o_proj": 2.0, "q_b_proj": 1.5, "experts.down": 2.0, r"gate\.weight": 0.5}),
    }


def recurrent(base: Json, experts: int) -> dict[str, Case]:
    """The families in which some layers have a recurrent state instead."""
    hidden = base["hidden_size"]
    mamba: Ablations = {"decay": Edit("A_log", lambda w: w - 30), "dt bias": Edit("dt_bias"),
                        "skip": Edit(r"\.D$"),
                        "conv bias": Edit(r"conv1d\.bias"), "norm": flat(r"(mixer|mamba)\.norm")}
    nemotron = Case("nemotron_h", without(base, "rms_norm_eps", "num_hidden_layers") | dict(
        layer_norm_epsilon=0.01, hybrid_override_pattern="ME*-M", mamba_num_heads=4, mamba_head_dim=16,
        n_groups=2, ssm_state_size=16, conv_kernel=4, chunk_size=16, use_conv_bias=True,
        n_routed_experts=experts, num_experts_per_tok=2, moe_intermediate_size=16,
        moe_shared_expert_intermediate_size=32, routed_scaling_factor=2.5, tie_word_embeddings=False),
        mamba | {"selection bias": Edit("e_score"), "routed scaling": dict(routed_scaling_factor=1.0)},
        {"embed": 3.0, "out_proj": 1.5, r"gate\.weight": 0.5, "fc2": 0.3}, extras=("v4",))
    granite = Case("granitemoehybrid", without(base, "head_dim") | dict(
        embedding_multiplier=3.0, residual_multiplier=0.5, attention_multiplier=0.125, logits_scaling=3.0,
        layer_types=["mamba", "attention"], mamba_n_heads=8, mamba_d_head=hidden // 4, mamba_d_state=16,
        mamba_n_groups=1, mamba_d_conv=4, mamba_chunk_size=16, mamba_conv_bias=True,
        shared_intermediate_size=32, num_local_experts=experts, num_experts_per_tok=2, intermediate_size=16,
        position_embedding_type="nope"),
        mamba | TOP_1 | {"rope": dict(position_embedding_type="rope")},
        {"[qk]_proj": 1.5, "(o|out|down)_proj": 4.0, r"router\.": 0.5}, extras=("v4",))
    dense_granite = without(granite.config, "num_experts_per_tok") | dict(
        num_local_experts=0, intermediate_size=32, position_embedding_type="rope")
    lfm2_text = without(base, "rms_norm_eps", "head_dim") | dict(
        norm_eps=0.01, conv_L_cache=3, conv_bias=False)
    taps: Ablations = {"conv tap order": Edit(r"conv\.conv\.weight", lambda w: w.flip(-1))}
    lfm2_moe = Case("lfm2_moe", lfm2_text | dict(
        layer_types=["conv", FULL], num_dense_layers=1, num_experts=experts, num_experts_per_tok=2,
        moe_intermediate_size=16, use_expert_bias=True, norm_topk_prob=True, routed_scaling_factor=1.5),
        taps | TOP_1 | {"selection bias": Edit("expert_bias")}, {"w2": 0.5, "experts.down": 3.0})
    qwen3_next = Case("qwen3_next", base | dict(
        partial_rotary_factor=0.25, full_attention_interval=2, linear_num_key_heads=2,
        linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=16, linear_conv_kernel_dim=4,
        num_experts=experts, num_experts_per_tok=2, moe_intermediate_size=16,
        shared_expert_intermediate_size=32, decoder_sparse_step=1, mlp_only_layers=[], norm_topk_prob=True),
        TOP_1 | {"decay and beta": Edit("in_proj_ba")},
        {"down_proj": 2.0, r"mlp\.gate\.": 0.5, "out_proj": 1.5})
    return {
        "nemotron_h": nemotron,
        "nemotron_h_latent": replace(nemotron, extras=(), config=nemotron.config | dict(
            hybrid_override_pattern="M*E", moe_latent_size=32, use_bias=True, mlp_bias=True,
            time_step_limit=[0.3, 0.5], tie_word_embeddings=False), ablations=TOP_1 | {
            "time step limits": dict(time_step_limit=[0.0, 100.0])},
            gains={"out_proj": 3.0, "dt_bias": 2.0, "latent": 1.5, r"gate\.weight": 0.5}),
        "mlx_nemotron_h_q4": in_mlx(
            nemotron, hybrid_override_pattern="M*E", moe_intermediate_size=32, n_group=1, topk_group=1,
            n_shared_experts=1, norm_topk_prob=True, attention_bias=False, mamba_proj_bias=False,
            mlp_bias=False, use_bias=False),
        "granitemoehybrid": granite,
        "granitemoehybrid_dense": replace(granite, config=dense_granite, extras=(), ablations={
            "rope": dict(position_embedding_type="nope"), "shared MLP": Edit("output_linear")}),
        "mlx_granitemoehybrid_q4": in_mlx(replace(granite, config=dense_granite), attention_bias=False,
                                          mamba_proj_bias=False),
        "lfm2": Case("lfm2", without(lfm2_text, "intermediate_size") | dict(
            full_attn_idxs=[1], conv_bias=True, block_ff_dim=80, block_multiple_of=32,
            block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.0, tie_embedding=True),
            taps | {"conv bias": Edit(r"conv\.conv\.bias"), "qk norm": flat("[qk]_layernorm")},
            {"w2": 0.3, r"self_attn\.out": 3.0}, extras=("v4",)),
        "lfm2_moe": lfm2_moe,
        "mlx_lfm2_moe_q4": in_mlx(lfm2_moe, moe_intermediate_size=32),
        "qwen3_next": qwen3_next,
        "mlx_qwen3_next_q4": in_mlx(qwen3_next, moe_intermediate_size=32),
    }


def indexed(base: Json, experts: int) -> dict[str, Case]:
    """The families with sparse attention. Their indexers start to choose about halfway through the tokens."""
    base = base | dict(tie_word_embeddings=False, num_experts_per_tok=2, moe_intermediate_size=16)
    yarn = dict(type="yarn", factor=4.0, original_max_position_embeddings=64)
    chooses: Ablations = {"indexer": dict(index_topk=LENGTH),
                          "head weights": Edit("weights_proj", lambda w: -w)}
    v32 = Case("deepseek_v32", without(base, "head_dim") | dict(
        num_key_value_heads=base["num_attention_heads"], q_lora_rank=32, kv_lora_rank=32, qk_nope_head_dim=16,
        qk_rope_head_dim=8, v_head_dim=16, n_routed_experts=experts, n_group=1, topk_group=1,
        first_k_dense_replace=1, index_topk=20, index_n_heads=8, index_head_dim=16,
        rope_scaling=yarn | dict(mscale=1.0, mscale_all_dim=1.0)),
        chooses | {"key norm's bias": Edit(r"k_norm\.bias", lambda w: -2 * w)},
        {"o_proj": 3.0, r"gate\.weight": 0.5})
    sharing = dict(num_hidden_layers=3, first_k_dense_replace=2, index_topk_pattern="FSF")
    glm = Case("glm_moe_dsa", without(v32.config, "rope_scaling") | sharing, chooses, v32.gains)
    v4 = Case("deepseek_v4", without(base, "intermediate_size") | dict(
        num_hidden_layers=3, num_key_value_heads=1, head_dim=32, qk_rope_head_dim=8, q_lora_rank=32,
        o_groups=2, o_lora_rank=16, n_routed_experts=experts - 2, num_hash_layers=1,
        compress_ratios=[0, 4, 128, 0], compress_rate_hca=12, sliding_window=6, index_topk=3, index_n_heads=8,
        index_head_dim=16, swiglu_limit=1.0, compress_rope_theta=200.0,
        rope_scaling=yarn | dict(factor=16.0, original_max_position_embeddings=16)), chooses | NO_WINDOW | {
        "limit": dict(swiglu_limit=100.0), "Sinkhorn": dict(hc_sinkhorn_iters=1), "sinks": Edit("sinks"),
        "place in a group": Edit("position_bias", lambda w: -3 * w),
        "table": Edit("tid2eid", lambda w: w.roll(1, 0)),
        "pooled RoPE": dict(compress_rope_theta=3.0), "YaRN": dict(rope_scaling=None)},
        {"o_b_proj": 1.2, "sinks": 0.3, "down_proj": 2.0, r"gate\.weight": 0.5, r"_hc\.(fn|base)": 2.8},
        extras=("v4",))
    qwen4 = Case("qwen4_exp_text", without(base, "intermediate_size") | dict(
        partial_rotary_factor=0.5, full_attention_interval=2, linear_num_key_heads=2,
        linear_num_value_heads=4, linear_key_head_dim=16, linear_value_head_dim=16, num_experts=experts - 2,
        shared_expert_intermediate_size=16, hc_lowrank=8, ple_layer_ids=[1], ple_embed_dim=64,
        heads_per_ngram=2, ngram_vocab_size_base=50, split_ngram_parts=2, indexer_n_heads=8,
        indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=16, indexer_compress_ratio=4,
        output_gate_type="sigmoid"), {
        "indexer": dict(indexer_budget=LENGTH), "output gate": dict(output_gate_type="silu"),
        "n-gram hash": Edit("layer_multipliers", lambda w: w.flip(0)),
        "n-gram convolution": Edit(r"ple\.conv1d"),
        "reading gates": Edit("weight_up"), "writing gates": Edit("inject")},
        {"o_proj": 8.0, "out_proj": 4.0, "down_proj": 3.0, r"mlp\.gate\.": 0.5, "ngram_embedding": 2.0,
         "weight_(up|down)": 2.0, "inject": 5.0})
    return {"deepseek_v32": v32, "glm_moe_dsa": glm, "deepseek_v4": v4, "qwen4_exp": qwen4,
            "mlx_deepseek_v32_q4": in_mlx(v32, moe_intermediate_size=32, qk_nope_head_dim=32,
            n_shared_experts=1,
                                          routed_scaling_factor=2.5, index_topk=36)}


def packed(base: Json, experts: int) -> dict[str, Case]:
    """Each of these formats, on a mixture whose experts are packed one by one."""
    config = base | dict(num_experts=experts - 2, num_experts_per_tok=2, moe_intermediate_size=64,
                         mlp_only_layers=[0], norm_topk_prob=True)
    order: Ablations = {"value order": Edit(r"down_proj(\.weight)?$", lambda w: w.roll(1, -1))}
    return {f"qwen3_moe_{packing}": Case("qwen3_moe", config, order, {r"mlp\.gate\.": 0.5}, packing=packing)
            for packing in ("modelopt", "compressed_fp4", "gptq_desc_act")}
