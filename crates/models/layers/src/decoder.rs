//! What surrounds the blocks: the embedding, the residual stream and the output head.

use anyhow::Result;
use celer_core::ops::{self, Embed, Matmul, Scale};
use celer_core::{Config, Declared, Graph, Kind, Rows, Value, Weights};

use crate::{Block, Norm};

#[derive(Clone, Debug)]
pub struct Decoder {
    pub hidden: usize,
    pub depth: usize,
    pub norm: Norm,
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
        config.only("use_bidirectional_attention", false)?;
        let (vocab, hidden) = (config.width("vocab_size")?, config.width("hidden_size")?);
        let mut table = root.at("model.embed_tokens").matrix(vocab, hidden);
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
            embedding_scale,
            residual_scale,
            logit_scale,
            root,
            last,
            table,
            head,
        })
    }

    pub fn embed(&self, g: &mut Graph) -> Result<Value> {
        let table = g.declare(self.table.clone());
        let ids = g.token_ids();
        g.op(ops::EMBED, [ids], Embed { table, scale: self.embedding_scale })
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
        let add = |g: &mut Graph, x, norm, block: &dyn Block| {
            let h = self.norm.apply(g, x, layer.at(norm))?;
            let h = block.apply(g, h, layer)?;
            g.op(ops::ADD, [x, h], self.residual_scale)
        };
        let x = add(g, x, "input_layernorm", attention)?;
        let x = self.select_if_last(g, x, layer)?;
        add(g, x, "post_attention_layernorm", mlp)
    }

    /// After the last layer's attention, only the rows whose logits are wanted need to go on.
    pub fn select_if_last(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        if self.last.as_ref() == Some(layer) { g.op(ops::SELECT_ROWS, [x], ()) } else { Ok(x) }
    }

    /// A decoder for any pass over the layers but the last. It keeps every row, which the next pass needs.
    pub fn early_pass(&self) -> Self {
        Self { last: None, ..self.clone() }
    }

    /// The logits of the rows that a step asks for.
    pub fn head(&self, g: &mut Graph, mut x: Value) -> Result<Value> {
        if g.shape(x).rows == Rows::Tokens {
            x = g.op(ops::SELECT_ROWS, [x], ())?;
        }
        let x = self.norm.apply(g, x, self.root.at("model.norm"))?;
        let weight = g.declare(self.head.clone());
        let logits = g.op(ops::MATMUL, [x], Matmul { kind: Kind::Exact, ..Matmul::new(weight) })?;
        self.logit_scale.map_or(Ok(logits), |scale| g.op(ops::SCALE, [logits], scale))
    }
}
