//! Gemma 4's assistant: a draft head of a few narrow layers, which attend to the model's own KV cache.
//!
//! Reference:
//! [`modeling_gemma4_assistant.py`](https://github.com/huggingface/transformers/blob/main/src/transformers/models/gemma4_assistant/modeling_gemma4_assistant.py)

use anyhow::{Context, ensure};
use celer_core::ops::{self, Matmul, TopClusters};
use celer_core::{Config, DraftInput, DraftOutput, Graph, Kind, Role, Target, Value, Weights};
use celer_layers::{Decoder, Result, linear};

use crate::attention::Attentions;

const MODEL_TYPES: [&str; 2] = ["gemma4_assistant", "gemma4_unified_assistant"];

pub(crate) fn recognizes(config: &Config) -> bool {
    config.get::<String>("model_type").is_ok_and(|model_type| MODEL_TYPES.contains(&&*model_type))
}

pub(crate) fn build(g: &mut Graph, config: &Config, w: Weights, target: &Target) -> Result<()> {
    let (model_state, model_norm) =
        target.taps.final_state.zip(target.final_norm).context("it needs a Gemma 4 model")?;
    let model_hidden = g.shape(model_state).width;
    for (key, size) in [("backbone_hidden_size", model_hidden), ("vocab_size", target.vocab)] {
        ensure!(config.width(key)? == size, config.invalid(key, format_args!("the model's, {size}")));
    }
    let decoder = Decoder::new(config, w.clone())?;
    // It embeds tokens with the model's table. Its own serves only as its output head, if the two are tied.
    g.ignore(w.at("model.embed_tokens"));
    g.ignore(w.at("lm_head"));

    g.add_draft_head(&[model_state], |g, input| {
        let state = match input {
            DraftInput::Model(states) => g.op(ops::RMS_NORM, [states[0]], model_norm)?,
            DraftInput::Own(state) => {
                let h = decoder.apply_final_norm(g, state)?;
                linear(g, h, w.at("post_projection"), model_hidden, false)?
            }
        };
        let ids = g.token_ids();
        let embedding = g.op(ops::EMBED, [ids], target.embedding)?;
        let x = g.op(ops::CONCAT, [embedding, state], 1)?;
        let x = linear(g, x, w.at("pre_projection"), decoder.hidden, false)?;
        let attentions = Attentions::reading(config, &g.states.paged)?;
        let state = crate::layers(g, x, config, &decoder, attentions, None)?;

        let h = decoder.apply_final_norm(g, state)?;
        let mut logits = decoder.logits(g, h)?;
        if config.flag("use_ordered_embeddings")? {
            logits = keep_best_clusters(g, h, logits, config, &w.at("masked_embedding"))?;
        }
        Ok(DraftOutput { state, logits })
    })
}

/// Such an assistant was trained to choose only among the tokens whose centroids score best.
fn keep_best_clusters(g: &mut Graph, h: Value, logits: Value, config: &Config, w: &Weights) -> Result<Value> {
    let vocab = g.shape(logits).width;
    let centroids = w.at("centroids").matrix(config.count("num_centroids")?, g.shape(h).width);
    let centroids = g.declare(centroids.with_role(Role::Router));
    let scores = g.op(ops::MATMUL, [h], Matmul { kind: Kind::Exact, ..Matmul::new(centroids) })?;
    let tokens = g.declare(w.at("token_ordering").vector(vocab).with_role(Role::Ids { count: vocab }));
    let top_k = config.count("centroid_intermediate_top_k")?;
    g.op(ops::TOP_CLUSTERS, [logits, scores], TopClusters { tokens, top_k })
}
