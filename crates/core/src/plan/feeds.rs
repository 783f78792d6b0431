//! Turns a batch's feeds and derived inputs into plain writes to scratch memory, which any backend can carry out.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::{Plan, View};
use crate::{Batch, FeedSource, NamedGraph, OutputId, Port};

/// One write before a graph runs. Places are bytes from the start of scratch memory.
#[derive(Clone, Debug, PartialEq)]
pub enum Transfer {
    Upload {
        to: usize,
        /// The bits of floats or of indices.
        words: Vec<u32>,
    },
    /// The two ranges never overlap.
    Copy { from: usize, to: usize, bytes: usize },
}

impl Transfer {
    /// How many words it takes from the host.
    pub fn uploaded_words(&self) -> usize {
        if let Self::Upload { words, .. } = self { words.len() } else { 0 }
    }
}

impl Plan {
    /// The writes that fill the inputs of a [checked](Self::check) batch, or what is wrong with its feeds.
    pub fn transfers(&self, batch: &Batch) -> Result<Vec<Transfer>> {
        if batch.part.index > 0 {
            return Ok(Vec::new());
        }
        let graph = &self.graphs[batch.graph.0];
        for feed in &batch.feeds {
            let is_own = feed.input.graph == batch.graph
                && graph.inputs.get(feed.input.index).is_some_and(Option::is_some);
            ensure!(is_own, "a step can feed only the inputs that its graph declares");
        }
        let mut transfers = Vec::new();
        for (index, input) in graph.inputs.iter().enumerate() {
            let Some(input) = input else { continue };
            let described = &self.module.graphs[batch.graph.0];
            let Port { name, value } = described.inputs[index];
            let mut filled = 0;
            if let Some((_, derived)) = described.derived.iter().find(|(derived, _)| *derived == value) {
                filled = upload(&derived.words(batch)?, input, 0, &mut transfers)?;
            }
            for feed in batch.feeds.iter().filter(|feed| feed.input.index == index) {
                let rows = match &feed.source {
                    FeedSource::Host(values) => {
                        upload(bytemuck::cast_slice(values), input, filled, &mut transfers)
                    }
                    FeedSource::Words(words) => upload(words, input, filled, &mut transfers),
                    FeedSource::Output { output, rows } => {
                        self.copy(*output, rows.clone(), input, filled, &mut transfers)
                    }
                };
                filled += rows.with_context(|| format!("can't feed the input `{name}`"))?;
            }
            let needed = batch.count(input.rows);
            ensure!(filled == needed, "the input `{name}` was fed {filled} rows, not {needed}");
        }
        Ok(transfers)
    }

    /// Copies `rows` of an output to the input's rows from `first_row` on, and says how many they are.
    fn copy(
        &self,
        id: OutputId,
        rows: Range<usize>,
        input: &View,
        first_row: usize,
        transfers: &mut Vec<Transfer>,
    ) -> Result<usize> {
        let output = self.graphs.get(id.graph.0).and_then(|graph| graph.outputs.get(id.index));
        let output = output.context("the model has no such output")?;
        let name = self.module.graphs[id.graph.0].outputs[id.index].name;
        ensure!(name != NamedGraph::LOGITS, "logits are not kept from one step to the next");
        ensure!(output.width == input.width, "`{name}` is {} wide, not {}", output.width, input.width);
        ensure!(rows.end <= self.limits.max_rows(output.rows), "`{name}` has no rows {rows:?}");

        // Rows that are spaced alike on both sides go in one copy.
        let rows_at_once = if output.stride == input.stride { rows.len().max(1) } else { 1 };
        for done in (0..rows.len()).step_by(rows_at_once) {
            transfers.push(Transfer::Copy {
                from: output.row_offset(rows.start + done),
                to: input.row_offset(first_row + done),
                bytes: output.bytes(rows_at_once),
            });
        }
        Ok(rows.len())
    }
}

/// Writes `values` to the input's rows from `first_row` on, and says how many they are.
fn upload(values: &[u32], input: &View, first_row: usize, transfers: &mut Vec<Transfer>) -> Result<usize> {
    ensure!(
        values.len().is_multiple_of(input.width),
        "{} values are no whole rows of {}",
        values.len(),
        input.width
    );
    let rows = values.len() / input.width;
    let mut padded = vec![0; rows * input.stride];
    for (row, place) in values.chunks(input.width).zip(padded.chunks_mut(input.stride)) {
        place[..input.width].copy_from_slice(row);
    }
    if rows > 0 {
        transfers.push(Transfer::Upload { to: input.row_offset(first_row), words: padded });
    }
    Ok(rows)
}
