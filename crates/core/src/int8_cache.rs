//! Chooses the paged states that are held as int8.
//!
//! A key's elements share one scale, so a channel that is far larger than the rest would leave them few bits. Such
//! channels are put there by the weights: by a bias (Qwen2), a norm's gain (Qwen3) or a projection's rows. So they are
//! found at load, and those few states keep their floats.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::ops::{self, Matmul, Stack};
use crate::{Module, Value, Values};

/// How many times larger than its head's median a channel may be. The median channel's rounding error is then at most
/// 3% of its size.
const MAX_RATIO: f32 = 12.0;
/// Rows of a projection that are decoded at once.
const ROWS_AT_ONCE: usize = 64;

impl Module {
    /// Holds every paged state as int8, except those whose keys have outlier channels and those of indexers. The
    /// weights must be bound.
    pub fn use_int8_cache(&mut self) -> Result<()> {
        let mut int8: BTreeSet<_> = (0..self.states.paged.len()).collect();
        for node in self.nodes() {
            let Some(&cache) = node.attrs(ops::KV_APPEND) else { continue };
            // A latent key's two parts differ in size, but each has a scale of its own.
            let Values::Own(_) = cache.layout.values else { continue };
            if self.channel_sizes(node.inputs[0])?.chunks_mut(cache.layout.key_dim).any(has_outlier) {
                int8.remove(&cache.index);
            }
        }
        // Rounding could change which keys an indexer chooses, and its own keys are small anyway.
        for indexer in self.nodes().filter_map(|node| node.attrs(ops::INDEXER)) {
            int8.remove(&indexer.cache.index);
        }
        self.states.int8 = int8;
        Ok(())
    }

    /// The usual magnitude of each column, as far as the weights since the residual stream tell.
    fn channel_sizes(&self, value: Value) -> Result<Vec<f32>> {
        let even = vec![1.0; self.shape(value).width];
        let Some(node) = self.nodes().find(|node| node.outputs.contains(&value)) else {
            return Ok(even);
        };
        let input = || self.channel_sizes(node.inputs[0]);
        if let Some(matmul) = node.attrs(ops::MATMUL).filter(|matmul| matmul.stack == Stack::One) {
            self.projected_sizes(matmul, &input()?)
        } else if let Some(norm) = node.attrs(ops::RMS_NORM) {
            let gain = self.weight(norm.gain)?.to_f32()?;
            let is_residual =
                self.shape(node.inputs[0]).kind == crate::Kind::Exact && gain.len() == even.len();
            let before = if is_residual { even } else { input()? };
            let gains = gain.iter().cycle().map(|gain| (gain + norm.offset).abs());
            Ok(before.iter().zip(gains).map(|(size, gain)| size * gain).collect())
        } else if let Some(cols) = node.attrs(ops::SLICE) {
            Ok(input()?[cols.clone()].to_vec())
        } else if [ops::ROPE.name, ops::ADD.name, ops::ADAPT.name].contains(&node.op) {
            // RoPE only trades size within a pair, and what an adapter adds is small.
            input()
        } else {
            Ok(even)
        }
    }

    /// The sizes of a projection's results, if its inputs are independent.
    fn projected_sizes(&self, matmul: &Matmul, inputs: &[f32]) -> Result<Vec<f32>> {
        let weight = self.weight(matmul.weight)?;
        let mut sizes = match matmul.bias {
            Some(bias) => self.weight(bias)?.to_f32()?,
            None => vec![0.0; weight.rows],
        };
        for (first, sizes) in (0..).step_by(ROWS_AT_ONCE).zip(sizes.chunks_mut(ROWS_AT_ONCE)) {
            let rows = weight.read(first..first + sizes.len())?.to_f32();
            for (size, row) in sizes.iter_mut().zip(rows.chunks(weight.cols)) {
                let squares: f32 =
                    row.iter().zip(inputs).map(|(weight, input)| (weight * input).powi(2)).sum();
                *size = size.hypot(squares.sqrt());
            }
        }
        Ok(sizes)
    }
}

fn has_outlier(head: &mut [f32]) -> bool {
    head.sort_by(f32::total_cmp);
    head[head.len() - 1] > MAX_RATIO * head[head.len() / 2]
}
