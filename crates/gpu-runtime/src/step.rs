//! The step table: a batch as kernels read it, in one run of 32-bit words that is uploaded in one copy.
//!
//! ```text
//! | rows      | draws        | selected    | short rows | short spans   | runs         | block tables, masks |
//!   a `Row`     a `Draw` for   the row of    an index     the first row   a `QueryRun`   and adjustments, whose
//!   for each    each output    each output   for each     of each         for each       lengths vary within a
//!   token                                                                                shape
//! ```

use std::cmp::Reverse;
use std::mem::offset_of;

use celer_core::{BLOCK_TOKENS, Batch, GraphId, KernelChoice, Part, Plan, Rows, Sampling, Span, Token, Want};

use crate::draws::{self, Draw};
use crate::kernel_struct;
use crate::layout::KernelValue;

/// The rows of a span up to this long attend one by one. Longer spans attend in runs, as do those that look ahead
/// and all those of a step with prefill's kernels.
pub const SHORT_SPAN: usize = celer_core::BATCH_INVARIANT_ROWS;
/// The most rows in such a run.
pub const QUERY_RUN: usize = 128;
/// A kernel may lay the keys of all the long spans end to end, with each span's starting at a multiple of this,
pub const KEY_ALIGNMENT: usize = 64;
/// and take this many of them at a time.
pub const KEY_WINDOW: usize = 8192;

/// In a [`Row`]'s token, this bit says that the other bits are a place in the list of chosen tokens.
pub const CHOSEN: u32 = 1 << 31;
/// What a device writes for an output that has no token.
pub const NO_TOKEN: u32 = u32::MAX;
/// The `feature_row` of a token of text.
pub const NO_FEATURES: u32 = u32::MAX;
/// The bits of a row's `grid` that hold the column.
pub const GRID_COLUMN_BITS: u32 = u16::BITS;

kernel_struct! {
    /// One token of the step.
    pub struct Row {
        /// A token id, or [`CHOSEN`] with a place in the list of chosen tokens.
        token: u32,
        position: i32,
        /// The position of its span's first row.
        span_position: i32,
        span_rows: i32,
        /// The word of the step table at which its block tables start. There is one for each pool.
        tables: i32,
        /// The blocks in each of those tables.
        table_len: i32,
        /// The slot that takes the recurrent state after this row. A span starts from that of its first row.
        slot: i32,
        /// One if RoPE uses its long-context frequencies, and otherwise zero.
        is_long: i32,
        /// This and the fields after it are its [place](celer_core::Place).
        rope_position: i32,
        /// Its row in a picture, above its [column](GRID_COLUMN_BITS).
        grid: u32,
        last_key: i32,
        /// Its row in the feature store, or [`NO_FEATURES`].
        feature_row: u32,
    }

    /// Neighbouring rows of one long span, which attend together.
    pub struct QueryRun {
        first_row: i32,
        /// At most [`QUERY_RUN`].
        count: i32,
        /// The place of its span's first key among those of [all the long spans](KEY_ALIGNMENT).
        first_key: i32,
    }
}

const ROW_WORDS: usize = size_of::<Row>() / size_of::<u32>();
const DRAW_WORDS: usize = size_of::<Draw>() / size_of::<u32>();
const RUN_WORDS: usize = size_of::<QueryRun>() / size_of::<u32>();

/// All that a step's launches may depend on, so that steps of one shape can replay one recording.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub graph: GraphId,
    pub part: Part,
    pub rows: usize,
    pub outputs: usize,
    pub sequences: usize,
    /// Rows of short spans.
    pub short_rows: usize,
    pub short_spans: usize,
    /// Runs of the other spans' rows.
    pub runs: usize,
    /// The [windows](KEY_WINDOW) that the long spans' keys take, less one.
    pub later_key_windows: usize,
    pub kernel_choice: KernelChoice,
}

/// The word at which each section of the step table starts. The rows start at zero.
#[derive(Clone, Copy, Debug)]
pub struct Sections {
    pub draws: usize,
    pub selected: usize,
    pub short_rows: usize,
    pub short_spans: usize,
    pub runs: usize,
    /// The block tables, and then each draw's mask and adjustments.
    pub tail: usize,
}

impl StepShape {
    pub fn of(batch: &Batch) -> Self {
        let mut shape = Self {
            graph: batch.graph,
            part: batch.part,
            rows: batch.count(Rows::Tokens),
            outputs: batch.count(Rows::Outputs),
            sequences: batch.count(Rows::Sequences),
            kernel_choice: batch.kernel_choice,
            ..Self::default()
        };
        for span in &batch.spans {
            shape.add_span(span.rows.len(), shape.is_short(span));
        }
        let long_spans = batch.spans.iter().filter(|span| !shape.is_short(span));
        shape.later_key_windows = long_spans.map(aligned_keys).sum::<usize>().saturating_sub(1) / KEY_WINDOW;
        shape
    }

    /// Counts a causal span of this many rows among the short rows or the runs.
    pub fn add_attention(&mut self, span_rows: usize) {
        self.add_span(span_rows, self.is_short(&Span { rows: 0..span_rows, ..Span::default() }));
    }

    fn add_span(&mut self, span_rows: usize, is_short: bool) {
        if is_short {
            self.short_rows += span_rows;
            self.short_spans += usize::from(span_rows > 0);
        } else {
            self.runs += span_rows.div_ceil(QUERY_RUN);
        }
    }

    fn is_short(&self, span: &Span) -> bool {
        span.is_short() && self.kernel_choice != KernelChoice::Prefill
    }

    /// The row count by which to choose among kernels whose sums differ. It is the real one only if the step's
    /// size may decide that.
    pub fn nominal_count(&self, rows: Rows) -> usize {
        match self.kernel_choice.for_rows(rows) {
            KernelChoice::BySize => self.count(rows),
            KernelChoice::Prefill => KernelChoice::PREFILL_ROWS,
            KernelChoice::Decode => 1,
        }
    }

    /// How many rows such a value has in this step.
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.rows,
            Rows::Outputs => self.outputs,
            Rows::Sequences => self.sequences,
            Rows::Groups(group) => self.rows / group,
        }
    }

    pub fn sections(&self) -> Sections {
        let draws = self.rows * ROW_WORDS;
        let selected = draws + self.outputs * DRAW_WORDS;
        let short_rows = selected + self.outputs;
        let short_spans = short_rows + self.short_rows;
        let runs = short_spans + self.short_spans;
        let tail = runs + self.runs * RUN_WORDS;
        Sections { draws, selected, short_rows, short_spans, runs, tail }
    }
}

fn aligned_keys(span: &Span) -> usize {
    (span.position + span.rows.len()).next_multiple_of(KEY_ALIGNMENT)
}

/// The most words that the table of one of the plan's steps can take.
pub fn max_words(plan: &Plan) -> usize {
    let limits = &plan.limits;
    let rows =
        (0..plan.graphs.len()).map(|graph| plan.max_rows(GraphId(graph))).fold(limits.rows, usize::max);
    let largest = StepShape {
        rows,
        outputs: limits.outputs,
        short_rows: rows,
        short_spans: limits.spans,
        runs: rows,
        ..StepShape::default()
    };
    let tables = limits.spans * limits.blocks.len() * limits.context.div_ceil(BLOCK_TOKENS);
    largest.sections().tail + tables + draws::max_list_words(plan)
}

/// The most words that the table of this batch can take.
pub fn words_for(batch: &Batch, shape: StepShape) -> usize {
    let tables: usize = batch.spans.iter().flat_map(|span| &span.tables).map(Vec::len).sum();
    shape.sections().tail + tables + batch.draws().map(draws::list_words).sum::<usize>()
}

/// Writes the table of a checked batch into `words`, and says how many it took.
pub fn encode(plan: &Plan, batch: &Batch, shape: StepShape, words: &mut [u32]) -> usize {
    let vocab = plan.graphs[batch.graph.0].logits.map_or(0, |logits| logits.width);
    let mut encoder = Encoder { words, next: shape.sections(), next_key: 0 };
    for span in &batch.spans {
        encoder.add_span(span, &batch.tokens, shape.is_short(span));
    }
    encoder.sort_short_rows(shape);
    let greedy = Sampling::GREEDY;
    for (output, place) in batch.outputs.iter().zip(batch.first_chosen..) {
        let sampling = match &output.want {
            Want::Token(sampling) => sampling,
            _ => &greedy,
        };
        encoder.add_output(output.row, place, sampling, vocab);
    }
    encoder.next.tail
}

struct Encoder<'a> {
    words: &'a mut [u32],
    /// The first unwritten word of each section.
    next: Sections,
    /// The [first key](QueryRun::first_key) of the next long span.
    next_key: usize,
}

impl Encoder<'_> {
    fn add_span(&mut self, span: &Span, tokens: &[Token], is_short: bool) {
        let tables = self.next.tail;
        let table_len = (span.position + span.rows.len()).div_ceil(BLOCK_TOKENS);
        for table in &span.tables {
            append(self.words, &mut self.next.tail, &table[..table_len]);
        }
        for (offset, index) in span.rows.clone().enumerate() {
            let place = span.place(span.position + offset);
            let row = Row {
                token: match tokens.get(index) {
                    Some(&Token::Id(id)) => id,
                    Some(&Token::Chosen(place)) => CHOSEN | place as u32,
                    None => 0,
                },
                position: (span.position + offset) as i32,
                span_position: span.position as i32,
                span_rows: span.rows.len() as i32,
                tables: tables as i32,
                table_len: table_len as i32,
                slot: span.slot_after(offset) as i32,
                is_long: span.long.into(),
                rope_position: place.rope_position as i32,
                grid: u32::from(place.grid_row) << GRID_COLUMN_BITS | u32::from(place.grid_column),
                last_key: place.last_key as i32,
                feature_row: place.feature_row.unwrap_or(NO_FEATURES),
            };
            row.write(bytemuck::cast_slice_mut(&mut self.words[index * ROW_WORDS..]));
            if is_short {
                append(self.words, &mut self.next.short_rows, &[index as u32]);
            } else if offset.is_multiple_of(QUERY_RUN) {
                let count = (span.rows.end - index).min(QUERY_RUN);
                let run = QueryRun {
                    first_row: index as i32,
                    count: count as i32,
                    first_key: self.next_key as i32,
                };
                run.write(bytemuck::cast_slice_mut(&mut self.words[self.next.runs..]));
                self.next.runs += RUN_WORDS;
            }
        }
        if is_short {
            append(self.words, &mut self.next.short_spans, &[span.rows.start as u32]);
        } else {
            self.next_key += aligned_keys(span);
        }
    }

    /// Puts the rows that have the most keys first, so that a GPU does not end up waiting for one that it began last.
    fn sort_short_rows(&mut self, shape: StepShape) {
        const POSITION_WORD: usize = offset_of!(Row, position) / size_of::<u32>();
        let (rows, rest) = self.words.split_at_mut(shape.sections().short_rows);
        rest[..shape.short_rows].sort_by_key(|&row| Reverse(rows[row as usize * ROW_WORDS + POSITION_WORD]));
    }

    fn add_output(&mut self, row: usize, place: usize, sampling: &Sampling, vocab: usize) {
        let draw = Draw::encode(sampling, place, vocab, self.words, &mut self.next.tail);
        draw.write(bytemuck::cast_slice_mut(&mut self.words[self.next.draws..]));
        self.next.draws += DRAW_WORDS;
        append(self.words, &mut self.next.selected, &[row as u32]);
    }
}

/// Writes `items` at `end`, and moves that past them.
pub(crate) fn append(words: &mut [u32], end: &mut usize, items: &[u32]) {
    words[*end..][..items.len()].copy_from_slice(items);
    *end += items.len();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_rows_are_listed_from_the_latest_position() {
        let spans = [(0..1, 40), (1..21, 500), (21..23, 90), (23..24, 7)];
        let spans = spans.map(|(rows, position)| Span { rows, position, ..Span::default() });
        let batch = Batch { tokens: vec![Token::Id(0); 24], spans: spans.into(), ..Batch::default() };
        let shape = StepShape::of(&batch);
        let sections = shape.sections();

        let mut words = vec![0; sections.tail];
        let mut encoder = Encoder { words: &mut words, next: sections, next_key: 0 };
        for span in &batch.spans {
            encoder.add_span(span, &batch.tokens, shape.is_short(span));
        }
        encoder.sort_short_rows(shape);
        assert_eq!(words[sections.short_rows..sections.short_spans], [22, 21, 0, 23]);
        assert_eq!(words[sections.short_spans..sections.runs], [0, 21, 23]);
    }
}
