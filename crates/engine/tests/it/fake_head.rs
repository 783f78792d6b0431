//! A draft head that counts on from its token, as a predictable model does, but only if its cache is whole. It checks
//! that every row gets the state that belongs to it.

use std::collections::HashMap;

use celer_core::{
    BATCH_INVARIANT_ROWS, BLOCK_TOKENS, Batch, DraftHead, FeedSource, GraphId, OutputId, Rows, Span,
};

use crate::fake_model::{CYCLE, VOCAB};

const FIRST: GraphId = GraphId(1);
const CACHE: GraphId = GraphId(2);
const NEXT: GraphId = GraphId(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeadKind {
    /// It reads the state of every row, as an MTP head does.
    WithCache,
    /// It reads the states of the selected rows, as Gemma's assistant does.
    WithoutCache,
}

impl HeadKind {
    pub(crate) fn graphs(self) -> DraftHead {
        let has_cache = self == Self::WithCache;
        DraftHead {
            model_states: vec![OutputId { graph: GraphId::MAIN, index: 0 }],
            model_rows: if has_cache { Rows::Tokens } else { Rows::Outputs },
            cache: has_cache.then_some(CACHE),
            first: FIRST,
            next: NEXT,
        }
    }
}

/// Where a hidden state comes from: a position, and a block of the sequence.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct State {
    position: usize,
    entry: Option<Entry>,
}

/// A block of the last pool, and a place in it.
type Entry = (u32, usize);

fn entry(span: &Span, position: usize) -> Option<Entry> {
    Some((span.tables.last()?[position / BLOCK_TOKENS], position % BLOCK_TOKENS))
}

pub(crate) struct FakeHead {
    kind: HeadKind,
    /// What each graph gave when it last ran.
    states: HashMap<GraphId, Vec<State>>,
    /// The token that the model and the head had at each entry.
    model_tokens: HashMap<Entry, u32>,
    head_tokens: HashMap<Entry, u32>,
}

impl FakeHead {
    pub(crate) fn new(kind: HeadKind) -> Self {
        Self { kind, states: HashMap::new(), model_tokens: HashMap::new(), head_tokens: HashMap::new() }
    }

    pub(crate) fn note_model_step(&mut self, batch: &Batch, tokens: &[u32]) {
        let mut states = Vec::new();
        for ((span, position), &token) in batch.rows().zip(tokens) {
            self.model_tokens.extend(entry(span, position).map(|entry| (entry, token)));
            states.push(State { position, entry: entry(span, position) });
        }
        if self.kind == HeadKind::WithoutCache {
            states = batch.outputs.iter().map(|output| states[output.row]).collect();
        }
        self.states.insert(GraphId::MAIN, states);
    }

    /// The logits of each row. `first_visible` gives the start of a position's window.
    pub(crate) fn run(
        &mut self,
        batch: &Batch,
        tokens: &[u32],
        first_visible: impl Fn(usize) -> usize,
    ) -> Vec<Vec<f32>> {
        assert!(batch.graph == CACHE || tokens.len() <= BATCH_INVARIANT_ROWS);
        let fed = self.fed_states(batch);
        assert_eq!(fed.len(), tokens.len());
        let moves = usize::from(batch.graph == NEXT && self.kind == HeadKind::WithCache);

        let (mut states, mut logits) = (Vec::new(), Vec::new());
        for (((span, position), &token), state) in batch.rows().zip(tokens).zip(fed) {
            assert_eq!(state.position + moves, position, "a row has another position's state");
            if batch.graph != NEXT {
                assert_eq!(state.entry, entry(span, position), "a row has another sequence's state");
            }
            self.head_tokens.extend(entry(span, position).map(|entry| (entry, token)));
            states.push(State { position, entry: entry(span, position) });

            let is_informed =
                batch.graph == NEXT || self.is_cache_whole(span, first_visible(position)..position);
            let mut row = vec![0.0; VOCAB];
            row[if is_informed { (token as usize + 1) % CYCLE } else { CYCLE }] = 9.0;
            logits.push(row);
        }
        self.states.insert(batch.graph, states);
        logits
    }

    fn fed_states(&self, batch: &Batch) -> Vec<State> {
        let mut states = Vec::new();
        for feed in &batch.feeds {
            let FeedSource::Output { output, rows } = &feed.source else {
                panic!("a state went through the host")
            };
            states.extend(&self.states[&output.graph][rows.clone()]);
        }
        states
    }

    /// Whether the head had the token after each of these positions. The token after a block may be another sequence's.
    fn is_cache_whole(&self, span: &Span, mut positions: std::ops::Range<usize>) -> bool {
        let is_right = |position: usize| {
            let (Some(own), Some(next)) = (entry(span, position), entry(span, position + 1)) else {
                return true;
            };
            own.0 != next.0 || self.head_tokens.get(&own) == self.model_tokens.get(&next)
        };
        self.kind == HeadKind::WithoutCache || positions.all(is_right)
    }
}
