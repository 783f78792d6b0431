//! Granite, dense and with experts. It is Llama with constant multipliers on the embeddings, the attention
//! scores, the residual branches and the logits. Granite 4 has Mamba-2 in place of most attention.
//!
//! References:
//!
//! - [Granite 3.0 Language Models](https://github.com/ibm-granite/granite-3.0-language-models/blob/main/paper.pdf)
//! - [`modeling_granite.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/granite/modeling_granite.py)
//! - [`modeling_granitemoe.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/granitemoe/modeling_granitemoe.py)
//! - [`modeling_granitemoehybrid.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/granitemoehybrid/modeling_granitemoehybrid.py)

mod hybrid;

use celer_core::ops::Scale;
use celer_core::{Architecture, Config, Graph, Value, Weights, inventory};
use celer_layers::{Attention, Block, Decoder, Experts, Mlp, Result};

const DEFAULTS: &str = r#"{
    "attention_multiplier": 1.0, "embedding_multiplier": 1.0, "logits_scaling": 1.0, "max_position_embeddings": 2048,
    "num_experts": 8, "num_experts_per_tok": 2, "residual_multiplier": 1.0, "rms_norm_eps": 1e-6, "rope_theta": 1e4
}"#;

/// transformers drops the `layer` from the router's name as it loads it, and PEFT saves that name.
const RENAMES: &[(&str, &str)] = &[("router.layer", "router"), ("router", "router.layer")];

inventory::submit!(Architecture::new(&["granite"], dense).with_defaults(DEFAULTS));
inventory::submit!(Architecture::new(&["granitemoe"], with_experts).with_defaults(DEFAULTS));

fn dense(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    build(g, config, w, &Mlp::new(config)?)
}

fn with_experts(g: &mut Graph, config: &Config, w: Weights) -> Result<Value> {
    g.rename_tensors(RENAMES);
    build(g, config, w, &experts(config)?)
}

fn build(g: &mut Graph, config: &Config, w: Weights, mlp: &dyn Block) -> Result<Value> {
    let decoder = decoder(config, w)?;
    let attention = Attention { scale: config.positive("attention_multiplier")?, ..Attention::new(config)? };

    let mut x = decoder.embed(g)?;
    for layer in decoder.layers() {
        x = decoder.layer(g, x, &layer, &attention, mlp)?;
    }
    decoder.head(g, x)
}

fn decoder(config: &Config, w: Weights) -> Result<Decoder> {
    let mut decoder = Decoder::new(config, w)?;
    decoder.embedding_scale = config.positive("embedding_multiplier")?;
    decoder.residual_scale = config.positive("residual_multiplier")?;
    decoder.logit_scale = Some(Scale { factor: config.positive("logits_scaling")?.recip(), cap: None });
    Ok(decoder)
}

fn experts(config: &Config) -> Result<Experts> {
    Ok(Experts {
        name: "block_sparse_moe",
        router: "router.layer",
        weights: |each| {
            let published = each.fused("input_linear.weight", "output_linear.weight");
            each.stacked().or(published).or(each.as_in_transformers())
        },
        ..Experts::new(config, "intermediate_size")?
    })
}
