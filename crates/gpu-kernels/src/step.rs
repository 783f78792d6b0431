//! A batch as kernels read it: one run of words, uploaded in one copy.

use bytemuck::{Pod, Zeroable};
use celer_core::{BLOCK_TOKENS, Batch, Plan, Rows, Sampling, Token, Want};

use crate::Address;

/// The rows of a span up to this long attend one by one; longer spans attend in runs.
pub const SHORT_SPAN: usize = 8;
/// The most rows in such a run.
pub const QUERY_RUN: usize = 128;

/// `Row` of step.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Row {
    token: u32,
    position: u32,
    span_position: u32,
    span_rows: u32,
    tables: u32,
    table_len: u32,
    slot: u32,
    is_long: u32,
}

const CHOSEN: u32 = 1 << 31;
/// What a device writes for an output that has no token.
pub const NO_TOKEN: u32 = u32::MAX;

/// `Draw` of sample.cu.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Draw {
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    key: [u32; 2],
    mask: u32,
    mask_words: i32,
}

const ROW_WORDS: usize = size_of::<Row>() / 4;
const DRAW_WORDS: usize = size_of::<Draw>() / 4;

/// All that a step's launches may depend on, so that steps of one shape can replay one graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    pub rows: usize,
    pub outputs: usize,
    /// Rows of short spans.
    pub short_rows: usize,
    /// Runs of the other spans' rows.
    pub runs: usize,
    pub(crate) sampling: Draws,
}

/// What any of the step's outputs asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Draws {
    pub(crate) token: bool,
    pub(crate) noise: bool,
    pub(crate) top_k: bool,
    pub(crate) top_p: bool,
}

impl Shape {
    pub fn of(batch: &Batch) -> Self {
        let mut shape = Self { rows: batch.tokens.len(), outputs: batch.outputs.len(), ..Self::default() };
        for span in &batch.spans {
            match span.rows.len() {
                rows @ ..=SHORT_SPAN => shape.short_rows += rows,
                rows => shape.runs += rows.div_ceil(QUERY_RUN),
            }
        }
        for output in &batch.outputs {
            let Want::Token(sampling) = &output.want else { continue };
            let noise = sampling.temperature > 0.0;
            shape.sampling.token = true;
            shape.sampling.noise |= noise;
            shape.sampling.top_k |= noise && sampling.top_k > 0;
            shape.sampling.top_p |= noise && sampling.top_p < 1.0;
        }
        shape
    }

    /// The first word of the draws, the selected rows, the short rows, the runs, and then of the block
    /// tables and masks, whose lengths vary within a shape. The rows come before them all.
    pub fn sections(&self) -> [usize; 5] {
        let mut end = 0;
        [self.rows * ROW_WORDS, self.outputs * DRAW_WORDS, self.outputs, self.short_rows, 2 * self.runs].map(
            |words| {
                end += words;
                end
            },
        )
    }
}

/// What a launcher needs to know of a step.
pub struct Step {
    pub shape: Shape,
    pub rows: Address,
    pub short_rows: Address,
    pub runs: Address,
    /// At least as much as the launcher [asked for](crate::Builder::need_workspace). Every op shares it.
    pub workspace: Address,
    pub(crate) draws: Address,
    pub(crate) selected: Address,
    /// The token that each output chose.
    pub(crate) chosen: Address,
}

impl Step {
    pub(crate) fn new(shape: Shape, words: Address, workspace: Address, chosen: Address) -> Self {
        let [draws, selected, short_rows, runs, _] = shape.sections().map(|first| words.plus(4 * first));
        Self { shape, rows: words, short_rows, runs, workspace, draws, selected, chosen }
    }

    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.shape.rows,
            Rows::Outputs => self.shape.outputs,
        }
    }
}

/// The most words that one of the plan's steps can take.
pub fn most_words(plan: &Plan) -> usize {
    let limits = &plan.limits;
    let (rows, outputs) = (limits.rows, limits.outputs);
    let [.., fixed] =
        Shape { rows, outputs, short_rows: rows, runs: rows, sampling: Draws::default() }.sections();
    let tables = limits.spans * limits.blocks.len() * limits.context.div_ceil(BLOCK_TOKENS);
    fixed + tables + outputs * plan.logits.width.div_ceil(32)
}

/// Writes a checked batch into `words`, and says how many it took.
pub fn encode(batch: &Batch, shape: Shape, vocab: usize, words: &mut [u32]) -> usize {
    let [draws, selected, mut short_rows, mut runs, mut tail] = shape.sections();
    let mut put = |at: &mut usize, items: &[u32]| {
        words[*at..][..items.len()].copy_from_slice(items);
        *at += items.len();
    };
    for span in &batch.spans {
        let (tables, table_len) = (tail, (span.position + span.rows.len()).div_ceil(BLOCK_TOKENS));
        span.tables.iter().for_each(|table| put(&mut tail, &table[..table_len]));
        for (offset, index) in span.rows.clone().enumerate() {
            let row = Row {
                token: match batch.tokens[index] {
                    Token::Id(id) => id,
                    Token::Chosen(output) => CHOSEN | output as u32,
                },
                position: (span.position + offset) as u32,
                span_position: span.position as u32,
                span_rows: span.rows.len() as u32,
                tables: tables as u32,
                table_len: table_len as u32,
                slot: span.slot,
                is_long: span.long.into(),
            };
            put(&mut (index * ROW_WORDS), bytemuck::cast_slice(&[row]));
            if span.rows.len() <= SHORT_SPAN {
                put(&mut short_rows, &[index as u32]);
            } else if offset.is_multiple_of(QUERY_RUN) {
                put(&mut runs, &[index as u32, (span.rows.end - index).min(QUERY_RUN) as u32]);
            }
        }
    }
    let greedy = Sampling::GREEDY;
    for (index, output) in batch.outputs.iter().enumerate() {
        let sampling = if let Want::Token(sampling) = &output.want { sampling } else { &greedy };
        let mask = sampling.mask.as_deref().map(|mask| &mask[..mask.len().min(vocab.div_ceil(32))]);
        let draw = Draw {
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            key: [sampling.key as u32, (sampling.key >> 32) as u32],
            mask: tail as u32,
            mask_words: mask.map_or(-1, |mask| mask.len() as i32),
        };
        put(&mut tail, mask.unwrap_or_default());
        put(&mut (draws + index * DRAW_WORDS), bytemuck::cast_slice(&[draw]));
        put(&mut (selected + index), &[output.row as u32]);
    }
    tail
}
