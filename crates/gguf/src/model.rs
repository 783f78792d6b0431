//! A text model whose conversion is being undone, and what nearly every architecture has.

use anyhow::Result;
use celer_core::DType;
use serde_json::{Value, json};

use crate::keys::{Keys, PerLayer};
use crate::rope;
use crate::tensor::Tensor;
use crate::tensors::Tensors;

/// The names of the kinds of attention in `layer_types`.
pub(crate) const SLIDING: &str = "sliding_attention";
pub(crate) const FULL: &str = "full_attention";

pub(crate) struct Model<'a> {
    pub(crate) keys: Keys<'a>,
    pub(crate) tensors: Tensors,
    /// What `config.json` would hold.
    pub(crate) config: Value,
    /// The layers, without those of a draft head.
    pub(crate) depth: usize,
    pub(crate) heads: usize,
    pub(crate) hidden: usize,
}

impl<'a> Model<'a> {
    /// Widths come from the tensors, since converters have differed over which one a key means.
    pub(crate) fn new(keys: Keys<'a>, tensors: Tensors) -> Result<Self> {
        let draft_layers: usize = keys.optional("nextn_predict_layers")?.unwrap_or(0);
        let depth = keys.count("block_count")?.saturating_sub(draft_layers);
        if depth == 0 {
            return Err(keys.invalid("nextn_predict_layers", "below `block_count`"));
        }
        let heads = keys.count("attention.head_count")?;
        let table = tensors.required("token_embd.weight")?;
        let hidden = keys.get("embedding_length")?;
        table.expect(table.width() == hidden)?;
        let dtype = match table.dense_type() {
            Some(DType::F32) => "float32",
            Some(DType::F16) => "float16",
            _ => "bfloat16",
        };
        let config = json!({
            "dtype": dtype,
            "hidden_size": hidden,
            "max_position_embeddings": keys.get::<usize>("context_length")?,
            "num_attention_heads": heads,
            "num_hidden_layers": depth,
            "vocab_size": table.height(),
        });
        let mut model = Self { keys, tensors, config, depth, heads, hidden };
        model.set_width("intermediate_size", "ffn_down.weight");
        Ok(model)
    }

    /// States the keys of a JSON object.
    pub(crate) fn set(&mut self, settings: Value) {
        if let (Value::Object(config), Value::Object(settings)) = (&mut self.config, settings) {
            config.extend(settings);
        }
    }

    /// States each of transformers' keys for which the file has GGUF's.
    pub(crate) fn copy(&mut self, keys: &[(&str, &str)]) -> Result<()> {
        self.keys.copy(&mut self.config, keys)
    }

    /// States the width of a tensor, if there is one.
    pub(crate) fn set_width(&mut self, key: &str, tensor: &str) {
        if let Some(tensor) = self.tensors.first(tensor) {
            self.config[key] = tensor.width().into();
        }
    }

    /// For each layer, whether it has this tensor.
    pub(crate) fn layers_with(&self, tensor: &str) -> Vec<bool> {
        (0..self.depth).map(|layer| self.tensors.in_layer(layer, tensor).is_some()).collect()
    }

    /// How many layers come before the first that has experts.
    pub(crate) fn leading_dense_layers(&self) -> usize {
        self.layers_with("ffn_gate_inp.weight").into_iter().take_while(|&is_sparse| !is_sparse).count()
    }

    /// Lists the first name for each layer that is `chosen`, and the second for the others.
    pub(crate) fn set_layers(&mut self, key: &str, chosen: &[bool], [first, second]: [&str; 2]) {
        self.config[key] = chosen.iter().map(|&is_chosen| if is_chosen { first } else { second }).collect();
    }

    pub(crate) fn head_dim(&self) -> Result<usize> {
        Ok(self.keys.optional_count("attention.key_length")?.unwrap_or(self.hidden / self.heads))
    }

    pub(crate) fn norm_eps(&self) -> Result<Option<f32>> {
        let of_rms_norm = self.keys.optional("attention.layer_norm_rms_epsilon")?;
        Ok(of_rms_norm.or(self.keys.optional("attention.layer_norm_epsilon")?))
    }

    /// A decoder whose attention has a projection for each of its queries, keys and values.
    pub(crate) fn decoder(&mut self, model_type: &str) -> Result<()> {
        self.split_qkv(1)?;
        self.bare_decoder(model_type)?;
        self.attention()
    }

    /// All of a decoder but its attention.
    pub(crate) fn bare_decoder(&mut self, model_type: &str) -> Result<()> {
        self.set(
            json!({"model_type": model_type, "tie_word_embeddings": !self.tensors.has("output.weight")}),
        );
        if let Some(eps) = self.norm_eps()? {
            self.config["rms_norm_eps"] = eps.into();
        }
        if self.tensors.has("ffn_down.bias") || self.tensors.has("ffn_down_shexp.bias") {
            self.config["mlp_bias"] = true.into();
        }
        self.copy(&[("is_causal", "attention.causal"), ("hidden_act", "hidden_activation")])?;
        self.experts()
    }

    /// The sizes of the heads, and RoPE.
    pub(crate) fn attention(&mut self) -> Result<()> {
        let head_dim = self.head_dim()?;
        let kv_heads = match self.tensors.first("attn_k.weight") {
            Some(keys) if head_dim > 0 => keys.height() / head_dim,
            _ => self.keys.optional_count("attention.head_count_kv")?.unwrap_or(self.heads),
        };
        let settings = json!({
            "attention_bias": self.tensors.has("attn_q.bias") || self.tensors.has("attn_qkv.bias"),
            "head_dim": head_dim,
            "num_key_value_heads": kv_heads,
            "rope_parameters": rope::parameters(self, head_dim)?,
        });
        self.set(settings);
        Ok(())
    }

    fn experts(&mut self) -> Result<()> {
        let Some(expert_width) = self.tensors.first("ffn_down_exps.weight").map(Tensor::width) else {
            return Ok(());
        };
        self.tensors
            .split_in_halves("ffn_gate_up_exps.weight", ["ffn_gate_exps.weight", "ffn_up_exps.weight"])?;
        self.set(json!({
            "moe_intermediate_size": expert_width,
            "num_experts": self.keys.count("expert_count")?,
            "num_experts_per_tok": self.keys.count("expert_used_count")?,
        }));
        if !self.tensors.has("ffn_down.weight") {
            self.config["intermediate_size"] = expert_width.into();
        }
        Ok(())
    }

    /// Undoes the converter's `--fuse-qkv`. A gate beside each query makes for two `query_rows` for each result.
    pub(crate) fn split_qkv(&mut self, query_rows: usize) -> Result<()> {
        self.tensors.split("attn_qkv", ["attn_q", "attn_k", "attn_v"], |tensors, layer, height| {
            let queries = query_rows * tensors.in_layer(layer, "attn_output.weight")?.width();
            let keys = height.saturating_sub(queries) / 2;
            Some([queries, keys, keys])
        })
    }

    /// States the window, and gives the layers that have it. Unless the file says which, every `period`th has none,
    /// beginning with the one that `first_full` gives for the period.
    pub(crate) fn windows(&mut self, period: usize, first_full: fn(usize) -> usize) -> Result<Vec<bool>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window: usize = self.keys.optional("attention.sliding_window")?.unwrap_or(0);
        let slides = match self.keys.optional(PATTERN)?.unwrap_or(PerLayer::All(period)) {
            _ if window == 0 => vec![false; self.depth],
            PerLayer::All(0) => vec![true; self.depth],
            PerLayer::All(period) => {
                (0..self.depth).map(|layer| layer % period != first_full(period)).collect()
            }
            PerLayer::Each(slides) if slides.len() >= self.depth => slides[..self.depth].to_vec(),
            PerLayer::Each(_) => {
                return Err(self.keys.invalid(PATTERN, "a list with a value for each layer"));
            }
        };
        self.config["sliding_window"] = Some(window).filter(|&window| window > 0).into();
        self.set_layers("layer_types", &slides, [SLIDING, FULL]);
        Ok(slides)
    }

    /// The same for a model whose period ends with the layer that has no window.
    pub(crate) fn windows_then_full(&mut self, period: usize) -> Result<Vec<bool>> {
        self.windows(period, |period| period - 1)
    }

    /// Gives the layers with a window a RoPE of their own, which is never scaled.
    pub(crate) fn local_rope(&mut self, usual_theta: f32) -> Result<()> {
        let theta = self.keys.optional("rope.freq_base_swa")?.unwrap_or(usual_theta);
        let global = self.config["rope_parameters"].take();
        self.config["rope_parameters"] =
            json!({FULL: global, SLIDING: {"rope_type": "default", "rope_theta": theta}});
        Ok(())
    }
}
