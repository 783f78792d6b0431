//! Per-layer inputs: a second embedding of each token for every layer, which gates a third residual block there.

use std::f32::consts::FRAC_1_SQRT_2;

use anyhow::ensure;
use celer_core::ops::{self, Activation, Embed, Scale};
use celer_core::{Config, Graph, Value, Weights};
use celer_layers::{Mlp, Norm, Result, linear};

pub(crate) struct PerLayerInputs {
    /// Every layer's input, side by side.
    all: Value,
    width: usize,
    activation: Activation,
    norm: Norm,
}

impl PerLayerInputs {
    /// Computes the inputs from the tokens and their usual `embeddings`, if the model has any.
    pub(crate) fn new(
        g: &mut Graph,
        config: &Config,
        embeddings: Value,
        model: &Weights,
    ) -> Result<Option<Self>> {
        const WIDTH: &str = "hidden_size_per_layer_input";
        const VOCABULARY: &str = "vocab_size_per_layer_input";
        if config.optional::<usize>(WIDTH)?.is_none_or(|width| width == 0) {
            return Ok(None);
        }
        let (width, vocabulary, norm) = (config.count(WIDTH)?, config.width(VOCABULARY)?, Norm::new(config)?);
        ensure!(
            vocabulary >= config.width("vocab_size")?,
            config.invalid(VOCABULARY, "at least `vocab_size`")
        );
        let all_width = config.count("num_hidden_layers")? * width;

        let table = g.declare(model.at("embed_tokens_per_layer").matrix(vocabulary, all_width));
        let ids = g.token_ids();
        let looked_up = g.op(ops::EMBED, [ids], Embed { table, scale: (width as f32).sqrt() })?;

        // The projection is divided by the root of the hidden size before its norm, which only changes the epsilon.
        let projected = linear(g, embeddings, model.at("per_layer_model_projection"), all_width, false)?;
        let scaled_norm = Norm::with_eps(norm.eps * g.shape(embeddings).width as f32);
        let projected = scaled_norm.per_head(g, projected, model.at("per_layer_projection_norm"), width)?;

        let sum = g.op(ops::ADD, [looked_up, projected], 1.0)?;
        let all = g.op(ops::SCALE, [sum], Scale { factor: FRAC_1_SQRT_2, cap: None })?;
        Ok(Some(Self { all, width, activation: Mlp::activation(config, "hidden_act")?, norm }))
    }

    pub(crate) fn of_layer(&self, g: &mut Graph, index: usize) -> Result<Value> {
        g.op(ops::SLICE, [self.all], index * self.width..(index + 1) * self.width)
    }

    /// What is added to the residual stream `x`, given the layer's input.
    pub(crate) fn apply(&self, g: &mut Graph, x: Value, input: Value, layer: &Weights) -> Result<Value> {
        let gate = linear(g, x, layer.at("per_layer_input_gate"), self.width, false)?;
        let h = g.op(ops::GATED, [gate, input], self.activation)?;
        let h = linear(g, h, layer.at("per_layer_projection"), g.shape(x).width, false)?;
        self.norm.apply(g, h, layer.at("post_per_layer_input_norm"))
    }
}
