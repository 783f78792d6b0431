//! Adds to each stream the embedding of the latest n-grams, as far as the two agree.

use celer_core::ops::{self, Activation, Matmul, Stack};
use celer_core::{Config, Graph, Kind, Value, Weights};
use celer_layers::{Block, Convolution, Norm, Result, linear, repeat};

use crate::ngram_table::NgramTable;

pub(crate) struct NgramLayer {
    table: NgramTable,
    streams: usize,
    conv: Convolution,
    dilation: usize,
    norm: Norm,
}

impl NgramLayer {
    pub(crate) fn of_each_layer(config: &Config, norm: &Norm) -> Result<Vec<Option<Self>>> {
        let depth = config.count("num_hidden_layers")?;
        let listed: Vec<usize> = config.optional("ple_layer_ids")?.unwrap_or_default();
        if !listed.iter().all(|id| (1..=depth).contains(id)) {
            return Err(config.invalid("ple_layer_ids", format_args!("a list of numbers from 1 to {depth}")));
        }
        let mut tables = NgramTable::in_turn(config);
        let mut next = || -> Result<Self> {
            Ok(Self {
                table: tables()?,
                streams: config.count("hc_count")?,
                conv: Convolution { taps: config.count("ple_conv_kernel_size")?, bias: false, silu: true },
                dilation: config.count("ngram_size")?,
                norm: norm.clone(),
            })
        };
        (1..=depth).map(|id| listed.contains(&id).then(&mut next).transpose()).collect()
    }

    /// For each stream, `key · query / sqrt(hidden)`.
    fn agreement(&self, g: &mut Graph, key: Value, query: Value) -> Result<Value> {
        let hidden = g.shape(key).width / self.streams;
        let products = g.op(ops::GATED, [key, query], Activation::Identity)?;
        let weight = g.constant(self.streams, hidden, (hidden as f32).sqrt().recip());
        let sums = Matmul { stack: Stack::PerHead(self.streams), kind: Kind::Exact, ..Matmul::new(weight) };
        g.op(ops::MATMUL, [products], sums)
    }
}

impl Block for NgramLayer {
    fn apply(&self, g: &mut Graph, x: Value, layer: &Weights) -> Result<Value> {
        let (w, width, streams) = (layer.at("ple"), g.shape(x).width, self.streams);
        let embedding = self.table.look_up(g, &w.at("ple_embedding"))?;
        let key = linear(g, embedding, w.at("key_proj"), width, false)?;
        let key = self.norm.per_group(g, key, w.at("norm_key"), streams)?;
        let query = self.norm.per_group(g, x, w.at("norm_query"), streams)?;
        let value = linear(g, embedding, w.at("value_proj"), width / streams, false)?;
        let inputs = [self.agreement(g, key, query)?, repeat(g, value, streams)?];
        let gated = g.op(ops::GATED, inputs, Activation::RootSigmoid)?;

        let h = self.norm.per_group(g, gated, w.at("norm_conv"), streams)?;
        let h = self.conv.dilated(g, h, w.at("conv1d"), self.dilation)?;
        g.op(ops::ADD, [gated, h], 1.0)
    }
}
