//! The Qwens, with attention alone and with the gated delta net.

use anyhow::{Result, ensure};
use serde_json::json;

use super::Architecture;
use crate::model::{FULL, Model};
use crate::tensor::Tensor;
use crate::tensors::Renames;

pub(super) const ALL: &[Architecture] = &[
    Architecture::new(&["qwen2"], |model| model.decoder("qwen2")),
    Architecture::new(&["qwen3"], |model| model.decoder("qwen3")).renaming(RERANKER),
    Architecture::new(&["qwen3vl"], |model| model.decoder("qwen3_vl_text")).renaming(RERANKER),
    Architecture::new(&["qwen3moe"], |model| qwen3_moe(model, "qwen3_moe")),
    Architecture::new(&["qwen3vlmoe"], |model| qwen3_moe(model, "qwen3_vl_moe_text")),
    hybrid(&["qwen3next"], next),
    hybrid(&["qwen35"], |model| qwen3_5(model, "qwen3_5_text")),
    hybrid(&["qwen35moe"], |model| qwen3_5(model, "qwen3_5_moe_text")),
    hybrid(&["qwen4exp"], qwen4_exp),
];

const RERANKER: Renames = &[("cls.output", "score")];

const HYBRID: Renames = &[
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_in", "linear_attn.in_proj_qkvz"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_ba", "linear_attn.in_proj_ba"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_dt", "linear_attn.dt_bias"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("nextn.eh_proj", "mtp.fc"),
    ("nextn.enorm", "mtp.pre_fc_norm_embedding"),
    ("nextn.hnorm", "mtp.pre_fc_norm_hidden"),
    ("nextn.shared_head_norm", "mtp.norm"),
    // The rest are those of `qwen4exp`.
    ("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
    ("output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"),
    ("output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"),
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("indexer.qk_proj", "self_attn.indexer.index_qk_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    ("per_layer_token_embd", "ple.ple_embedding.ngram_embedding"),
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_conv1d", "ple.conv1d"),
    ("ple_norm_conv", "ple.norm_conv"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
];

/// The draft head follows the last layer in the file, and has a module of its own in transformers.
const fn hybrid(names: &'static [&'static str], restore: fn(&mut Model) -> Result<()>) -> Architecture {
    let in_layer: fn(usize, usize, &str) -> String = |depth, layer, name| match layer.checked_sub(depth) {
        None => format!("model.layers.{layer}.{name}"),
        Some(_) if name.starts_with("mtp.") => name.to_owned(),
        Some(layer) => format!("mtp.layers.{layer}.{name}"),
    };
    Architecture { in_layer, ..Architecture::new(names, restore).renaming(HYBRID) }
}

fn qwen3_moe(model: &mut Model, model_type: &str) -> Result<()> {
    model.config["norm_topk_prob"] = true.into();
    model.decoder(model_type)
}

/// The sizes of the delta net.
#[derive(Clone, Copy)]
struct DeltaNet {
    key_heads: usize,
    key_dim: usize,
    value_heads: usize,
    value_dim: usize,
}

impl DeltaNet {
    /// Restores what all the hybrid Qwens share.
    fn restore(model: &mut Model, model_type: &str) -> Result<Self> {
        model.split_qkv(2)?;
        model.bare_decoder(model_type)?;
        model.attention()?;
        model.set_width("shared_expert_intermediate_size", "ffn_down_shexp.weight");
        model.set_layers("layer_types", &model.layers_with("ssm_a"), ["linear_attention", FULL]);
        // The convolutions take MLX's shape, which tells the family that one has been added to the norms' gains.
        model.tensors.rewrite(&["ssm_conv1d"], |taps| taps.reshaped(&[taps.height(), taps.width(), 1]))?;
        model.tensors.rewrite(&["ssm_a"], super::hybrid::a_log)?;

        let keys = model.keys;
        let (key_heads, value_heads) = (keys.count("ssm.group_count")?, keys.count("ssm.time_step_rank")?);
        ensure!(
            value_heads.is_multiple_of(key_heads),
            keys.invalid("ssm.group_count", "a divisor of the value heads")
        );
        let (key_dim, value_dim) =
            (keys.count("ssm.state_size")?, model.tensors.required("ssm_norm.weight")?.len());
        model.set(json!({
            "linear_conv_kernel_dim": keys.count("ssm.conv_kernel")?,
            "linear_key_head_dim": key_dim,
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": value_dim,
        }));
        Ok(Self { key_heads, key_dim, value_heads, value_dim })
    }

    /// The rows for the queries and the keys, which come before those for the values.
    fn query_and_key_rows(self) -> usize {
        2 * self.key_heads * self.key_dim
    }

    /// Where the converter has put a value head. In transformers, those that share a key head are neighbours. In the
    /// file, they take the key heads in turn.
    fn stored_head(self, head: usize) -> usize {
        let group = self.value_heads / self.key_heads;
        head % group * self.key_heads + head / group
    }

    /// Restores the order of the value heads, which fill a tensor from the row `start` and have `rows` each.
    fn regroup(self, tensor: &Tensor, start: usize, rows: usize) -> Result<Tensor> {
        tensor.expect(tensor.height() == start + self.value_heads * rows)?;
        Ok(tensor.with_rows_from(move |row| match row.checked_sub(start) {
            Some(row) => start + self.stored_head(row / rows) * rows + row % rows,
            None => row,
        }))
    }
}

/// transformers has the queries, keys, values and gates of each key head together.
fn next(model: &mut Model) -> Result<()> {
    let DeltaNet { key_heads, key_dim, value_heads, value_dim } = DeltaNet::restore(model, "qwen3_next")?;
    let values = value_heads / key_heads * value_dim;
    let [keys_start, values_start, gates_start] = [key_dim, 2 * key_dim, 2 * key_dim + values];
    let picks = [
        0..keys_start,
        keys_start..values_start,
        values_start..gates_start,
        gates_start..gates_start + values,
    ];
    let (qkv, gates) = picks.split_at(3);
    model.tensors.join(&["attn_qkv", "attn_gate"], "ssm_in", |parts| {
        Tensor::woven(parts, vec![qkv.into(), gates.into()])
    })
}

fn qwen3_5(model: &mut Model, model_type: &str) -> Result<()> {
    let conv_rows = model.tensors.required("ssm_conv1d.weight")?.height();
    let parts = |_: &_, _, height: usize| Some([conv_rows, height.saturating_sub(conv_rows)]);
    model.tensors.split("attn_qkv_gate", ["attn_qkv", "attn_gate"], parts)?;
    model.tensors.split_in_halves("ssm_beta_alpha", ["ssm_beta", "ssm_alpha"])?;
    let net = DeltaNet::restore(model, model_type)?;
    if net.key_heads == net.value_heads {
        return Ok(());
    }

    let (tensors, start) = (&mut model.tensors, net.query_and_key_rows());
    tensors.rewrite(&["attn_qkv"], |qkv| net.regroup(qkv, start, net.value_dim))?;
    tensors.rewrite(&["attn_gate"], |gates| net.regroup(gates, 0, net.value_dim))?;
    tensors.rewrite(&["ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"], |per_head| net.regroup(per_head, 0, 1))?;
    tensors.rewrite(&["ssm_conv1d"], |taps| {
        net.regroup(&taps.reshaped(&taps.shape[..2])?, start, net.value_dim)?.reshaped(&taps.shape)
    })?;
    tensors.rewrite(&["ssm_out"], |out| {
        out.expect(out.shape.len() == 2 && out.width() == net.value_heads * net.value_dim)?;
        Ok(out.with_columns_from(net.value_dim, |head| net.stored_head(head)))
    })
}

fn qwen4_exp(model: &mut Model) -> Result<()> {
    qwen3_5(model, "qwen4_exp_text")?;
    let keys = model.keys;
    let (streams, rank) = (keys.count("hyper_connection.count")?, keys.count("hyper_connection.low_rank")?);
    model.set(json!({
        "hc_count": streams,
        "hc_lowrank": rank,
        "indexer_budget": keys.get::<usize>("attention.indexer.top_k")?,
        "indexer_compress_ratio": keys.count("attention.compress_ratios")?,
        "indexer_head_dim": keys.count("attention.indexer.key_length")?,
        "indexer_n_heads": keys.count("attention.indexer.head_count")?,
        "output_gate_type": "sigmoid",
    }));
    for block in ["attn", "ffn"] {
        let [both, down, inject] = ["down_inject", "down", "inject"].map(|part| format!("hc_{block}_{part}"));
        model.tensors.split(&both, [&down, &inject], |_, _, _| Some([rank, streams]))?;
    }
    model.tensors.join(&["indexer.q_proj", "indexer.k_proj"], "indexer.qk_proj", Tensor::stacked)?;
    ngram_embeddings(model)
}

/// The file has one table of n-grams, outside the layer that reads it.
fn ngram_embeddings(model: &mut Model) -> Result<()> {
    let keys = model.keys;
    let Some([layer]) = keys.optional::<[u16; 1]>("ple.layers")? else { return Ok(()) };
    model.tensors.move_into_layer("per_layer_token_embd", layer.into());
    model.set_width("ple_embed_dim", "ple_key.weight");
    model.set(json!({
        "ngram_vocab_size_base": keys.get::<Vec<u32>>("ple.head_vocab_sizes")?.first(),
        "ple_layer_ids": [usize::from(layer) + 1],
        "split_ngram_parts": 1,
    }));
    model.copy(&[
        ("eos_token_id", "ple.eos_token_id"),
        ("heads_per_ngram", "ple.heads_per_ngram"),
        ("layer_multipliers", "ple.layer_multipliers"),
        ("ngram_size", "ple.ngram_size"),
        ("ple_conv_kernel_size", "ple.conv_kernel"),
    ])
}
