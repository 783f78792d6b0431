//! What surrounds the blocks: the embedding, the residual stream and the output head.

use anyhow::Result;
use celer_core::ops::{self, Embed, Matmul, Scale};
use celer_core::{Config, Declared, Graph, Kind, OwnHead, Pooling, Readout, Rows, Value, Weights};

use crate::{Block, Norm, score};

#[derive(Clone, Debug)]
pub struct Decoder {
    pub hidden: usize,
    pub depth: usize,
    pub norm: Norm,
    /// The modules of the norms before a [layer](Self::layer)'s two blocks.
    pub block_norms: [&'static str; 2],
    /// The module of the norm before the head.
    pub final_norm: &'static str,
    /// Multiplies each token's embedding.
    pub embedding_scale: f32,
    /// Multiplies each block's result before it joins the residual stream.
    pub residual_scale: f32,
    /// Applied to the logits.
    pub logit_scale: Option<Scale>,
    root: Weights,
    last: Option<Weights>,
    table: Declared,
    head: Declared,
}

impl Decoder {
    pub fn new(config: &Config, root: Weights) -> Result<Self> {
        Self::with_table(config, root, "model.embed_tokens")
    }

    /// For a family whose embedding table has another name.
    pub fn with_table(config: &Config, root: Weights, table: &str) -> Result<Self> {
        // With "vision", only the tokens of one picture see those after them.
        config
            .only("use_bidirectional_attention", "vision")
            .or(config.only("use_bidirectional_attention", false))?;
        config.only("is_causal", true)?;
        let (vocab, hidden) = (config.width("vocab_size")?, config.width("hidden_size")?);
        let mut table = root.at(table).matrix(vocab, hidden);
        let mut head = root.at("lm_head").matrix(vocab, hidden);
        if config.flag("tie_word_embeddings")? {
            // A checkpoint stores only one of the two tied tensors, and libraries differ in which.
            table.origin = table.origin.or(head.origin);
            head = table.clone();
        } else if !config.states("tie_word_embeddings") {
            // transformers and mlx-lm disagree on the default, so the files decide.
            head.origin = head.origin.or(table.origin.clone());
        }
        let (depth, norm) = (config.count("num_hidden_layers")?, Norm::new(config)?);
        let (embedding_scale, residual_scale, logit_scale) = (1.0, 1.0, None);
        let last = Some(root.at("model.layers").at(depth - 1));
        Ok(Self {
            hidden,
            depth,
            norm,
            block_norms: ["input_layernorm", "post_attention_layernorm"],
            final_norm: "model.norm",
            embedding_scale,
            residual_scale,
            logit_scale,
            root,
            last,
            table,
            head,
        })
    }

    /// Each token's embedding, or the features that stand for it in a picture.
    pub fn embed(&self, g: &mut Graph) -> Result<Value> {
        let table = g.declare(self.table.clone());
        let ids = g.token_ids();
        let x = g.op(ops::EMBED, [ids], Embed { table, scale: self.embedding_scale })?;
        g.splice_features(x, 0)
    }

    /// Each layer's weights, in order.
    pub fn layers(&self) -> impl Iterator<Item = Weights> + use<> {
        self.root.at("model.layers").each().take(self.depth)
    }

    /// The usual layer: each block reads the normalised stream, and its result is added to the stream.
    pub fn layer(
        &self,
        g: &mut Graph,
        x: Value,
        layer: &Weights,
        attention: &dyn Block,
        mlp: &dyn Block,
    ) -> Result<Value> {
        self.enter_layer(g, x);
        let x = self.add_block(g, x, layer, self.block_norms[0], attention)?;
        // DeepStack's features belong to the layer's result. They join the stream beside the MLP, which doesn't read
        // them, so that the MLP's sum is still fused with the next layer's norm.
        let with_features = g.splice_features(x, g.taps.layer_inputs.len())?;
        let input = self.select_if_last(g, x, layer)?;
        let stream = if with_features == x { input } else { self.select_if_last(g, with_features, layer)? };
        let h = self.norm.apply(g, input, layer.at(self.block_norms[1]))?;
        let h = mlp.apply(g, h, layer)?;
        g.op(ops::ADD, [stream, h], self.residual_scale)
    }

    /// Notes that a layer starts from `x`, for the draft heads that read the stream there.
    pub fn enter_layer(&self, g: &mut Graph, x: Value) {
        if g.is_main() {
            g.taps.layer_inputs.push(x);
        }
    }

    /// Adds to the stream what `block` makes of it after the norm in the module `norm`.
    pub fn add_block(
        &self,
        g: &mut Graph,
        x: Value,
        layer: &Weights,
        norm: &str,
        block: &dyn Block,
    ) -> Result<Value> {
        let h = self.norm.apply(g, x, layer.at(norm))?;
        let h = block.apply(g, h, layer)?;
        g.op(ops::ADD, [x, h], self.residual_scale)
    }

    /// A layer as in Gemma 2, in which each block's result goes through `post_norm` before it is added.
    pub fn sandwich_layer(
        &self,
        g: &mut Graph,
        x: Value,
        layer: &Weights,
        [attention, mlp]: [&dyn Block; 2],
        post_norm: &Norm,
    ) -> Result<Value> {
        let add = |g: &mut Graph, x, before, block: &dyn Block, after| {
            let h = self.norm.apply(g, x, layer.at(before))?;
            let h = block.apply(g, h, layer)?;
            let h = post_norm.apply(g, h, layer.at(after))?;
            g.op(ops::ADD, [x, h], self.residual_scale)
        };
        self.enter_layer(g, x);
        let x = add(g, x, "input_layernorm", attention, "post_attention_layernorm")?;
        let x = self.select_if_last(g, x, layer)?;
        add(g, x, "pre_feedforward_layernorm", mlp, "post_feedforward_layernorm")
    }

    /// After the last layer's attention, only the rows whose logits are wanted need to go on, unless the model's own
    /// draft head or the readout needs them all.
    pub fn select_if_last(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let selects = self.last.as_ref() == Some(layer)
            && g.own_head == OwnHead::Absent
            && g.readout != Readout::States;
        if selects { g.op(ops::SELECT_ROWS, [x], ()) } else { Ok(x) }
    }

    /// A decoder for any pass over the layers but the last. It keeps every row, which the next pass needs.
    pub fn early_pass(&self) -> Self {
        Self { last: None, ..self.clone() }
    }

    /// The logits of the rows that a step asks for, or whatever other [readout](Readout) the graph wants.
    pub fn head(&self, g: &mut Graph, mut x: Value) -> Result<Value> {
        if g.shape(x).rows == Rows::Tokens && g.readout != Readout::States {
            x = g.op(ops::SELECT_ROWS, [x], ())?;
        }
        if g.is_main() {
            g.taps.final_state = Some(x);
        }
        let x = self.apply_final_norm(g, x)?;
        self.logits(g, x)
    }

    pub fn apply_final_norm(&self, g: &mut Graph, x: Value) -> Result<Value> {
        self.norm.apply(g, x, self.root.at(self.final_norm))
    }

    /// The head's projection alone, for a family with no final norm.
    pub fn logits(&self, g: &mut Graph, x: Value) -> Result<Value> {
        if g.readout != Readout::Logits {
            g.ignore(self.root.at("lm_head"));
            if g.readout != Readout::Score {
                return Ok(x);
            }
            let last = g.pool(x, Pooling::Last)?;
            return score(g, last, self.root.at("score"), false);
        }
        let weight = g.declare(self.head.clone());
        let logits = g.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?;
        self.logit_scale.map_or(Ok(logits), |scale| g.op(ops::SCALE, [logits], scale))
    }
}
