//! What encoders share: their embeddings, [LayerNorm](https://arxiv.org/abs/1607.06450) and BERT's classifier.

use anyhow::{Result, ensure};
use celer_core::ops::{self, Embed, Scale};
use celer_core::{Config, Declared, Derived, Graph, Pooling, Role, Value, Weights};

use crate::{Block, Norm, linear, score};

#[derive(Clone, Copy, Debug)]
pub struct LayerNorm {
    pub eps: f32,
    pub bias: bool,
}

/// The residual stream just after a norm that is part of it.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    /// What a block reads.
    pub input: Value,
    /// The same values in f32, to which the block's result is added.
    pub exact: Value,
}

impl LayerNorm {
    /// A norm with a bias, whose epsilon is under `key`.
    pub fn read(config: &Config, key: &str) -> Result<Self> {
        Ok(Self { eps: Norm::read(config, key)?.eps, bias: true })
    }

    /// Normalises the input of a block.
    pub fn apply(&self, g: &mut Graph, x: Value, module: Weights) -> Result<Value> {
        let norm = self.declare(g, x, &module, false);
        g.op(ops::LAYER_NORM, [x], norm)
    }

    /// Normalises the residual stream itself.
    pub fn apply_to_stream(&self, g: &mut Graph, x: Value, module: Weights) -> Result<Stream> {
        let norm = self.declare(g, x, &module, true);
        let [input, exact] = g.op_n(ops::LAYER_NORM, [x], norm)?;
        Ok(Stream { input, exact })
    }

    /// Half of a post-norm layer: adds what `block` makes of the stream, and normalises the sum with the module `norm`.
    pub fn add_block(
        &self,
        g: &mut Graph,
        x: Stream,
        layer: &Weights,
        block: &dyn Block,
        norm: &str,
    ) -> Result<Stream> {
        let h = block.apply(g, x.input, layer)?;
        let sum = g.op(ops::ADD, [x.exact, h], 1.0)?;
        self.apply_to_stream(g, sum, layer.at(norm))
    }

    fn declare(&self, g: &mut Graph, x: Value, module: &Weights, is_in_stream: bool) -> ops::LayerNorm {
        let width = g.shape(x).width;
        let bias =
            if self.bias { g.declare(module.at("bias").vector(width)) } else { g.constant(width, 1, 0.0) };
        ops::LayerNorm { gain: g.declare(module.gain(width)), bias, eps: self.eps, is_in_stream }
    }
}

/// The sum of some tables' rows, with which an encoder starts.
pub struct Embeddings {
    pub sum: Value,
    hidden: usize,
}

impl Embeddings {
    pub fn of_tokens(g: &mut Graph, config: &Config, table: Weights) -> Result<Self> {
        let hidden = config.width("hidden_size")?;
        let ids = g.token_ids();
        Ok(Self { sum: look_up(g, ids, table.matrix(config.width("vocab_size")?, hidden))?, hidden })
    }

    /// Adds the row that tells the two texts of a pair apart.
    pub fn plus_token_types(self, g: &mut Graph, config: &Config, table: Weights) -> Result<Self> {
        let types = config.count("type_vocab_size")?;
        let ids = g.derived(Derived::TokenTypes { count: types });
        self.plus(g, ids, table, types)
    }

    /// Adds a learned row for each position. With a `padding` token, the first rows of the table are not positions.
    pub fn plus_positions(
        self,
        g: &mut Graph,
        config: &Config,
        table: Weights,
        padding: Option<u32>,
    ) -> Result<Self> {
        let count = config.width("max_position_embeddings")?;
        let first = padding.map_or(0, |padding| padding as usize + 1);
        ensure!(first < count, config.invalid("max_position_embeddings", format_args!("more than {first}")));
        g.limit_length(count - first);
        let ids = g.derived(Derived::PositionIds { count, padding });
        self.plus(g, ids, table, count)
    }

    fn plus(self, g: &mut Graph, ids: Value, table: Weights, rows: usize) -> Result<Self> {
        let term = look_up(g, ids, table.matrix(rows, self.hidden).with_role(Role::Small))?;
        Ok(Self { sum: g.op(ops::ADD, [self.sum, term], 1.0)?, ..self })
    }
}

fn look_up(g: &mut Graph, ids: Value, table: Declared) -> Result<Value> {
    let table = g.declare(table);
    g.op(ops::EMBED, [ids], Embed { table, scale: 1.0 })
}

/// BERT's score for a text: its first token goes through the module `dense`, a tanh and the module `out`.
pub fn first_token_head(g: &mut Graph, x: Value, dense: Weights, out: Weights) -> Result<Value> {
    let first = g.pool(x, Pooling::First)?;
    let h = linear(g, first, dense, g.shape(x).width, true)?;
    let h = g.op(ops::SCALE, [h], Scale::TANH)?;
    score(g, h, out, true)
}
