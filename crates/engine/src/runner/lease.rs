//! The state memory that one sequence holds.

use std::collections::BTreeMap;
use std::ops::Range;

use celer_core::Span;

use super::feature_store::Hold;
use super::paged::BlockTable;
use super::prefix::PrefixIndex;
use super::recurrent::RecurrentState;
use super::snapshots::Snapshots;
use super::tiles::PromptTiles;

/// One sequence's share of a runner's memory. Only that runner can change it.
///
/// A lease holds nothing until it is admitted, and again once it is released. It keeps its block hashes in
/// between, so that a sequence that waits in the queue is hashed only once.
pub(crate) struct Lease {
    /// The adapter with which its state is computed.
    pub(crate) adapter: Option<usize>,
    pub(super) computed: usize,
    pub(super) resume_point: usize,
    /// Whether the state is that of a sequence past the model's short limit.
    pub(super) long: bool,
    /// One table for each pool of the KV cache.
    pub(super) tables: Vec<BlockTable>,
    pub(super) recurrent: Option<RecurrentState>,
    /// This is `None` if the sequence takes no part in the prefix cache.
    pub(super) prefix: Option<PrefixIndex>,
    pub(super) snapshots: Snapshots,
    pub(crate) tiles: PromptTiles,
    /// The features that it holds, by the number of their tile.
    pub(super) features: BTreeMap<usize, Hold>,
}

impl Lease {
    pub(super) fn new(adapter: Option<usize>, prefix: Option<PrefixIndex>) -> Self {
        Self {
            adapter,
            computed: 0,
            resume_point: 0,
            long: false,
            tables: Vec::new(),
            recurrent: None,
            prefix,
            snapshots: Snapshots::default(),
            tiles: PromptTiles::default(),
            features: BTreeMap::new(),
        }
    }

    /// For a new lease whose prompt has pictures.
    pub(crate) fn with_tiles(self, tiles: PromptTiles) -> Self {
        Self { tiles, ..self }
    }

    /// How many tokens have their state in memory.
    ///
    /// A token counts as soon as it is in a batch. Steps run in order, so every later step will find its
    /// state.
    pub(crate) fn computed(&self) -> usize {
        self.computed
    }

    /// Makes `span` stand for these rows of a step, the first of which is at `position` in this sequence.
    pub(crate) fn describe(&self, span: &mut Span, rows: Range<usize>, position: usize) {
        span.rows = rows;
        span.position = position;
        span.slot = self.recurrent.as_ref().map_or(0, RecurrentState::slot);
        span.draft_slots.clear();
        span.places.clear();
        span.long = self.long;
        span.adapter = self.adapter;
        span.tables.resize_with(self.tables.len(), Vec::new);
        for (blocks, table) in span.tables.iter_mut().zip(&self.tables) {
            table.blocks().clone_into(blocks);
        }
    }

    /// The most that the prefix cache could ever supply of the tokens with which it was admitted.
    pub(crate) fn resume_point(&self) -> usize {
        self.resume_point
    }

    /// Whether this running lease will put more of its known tokens in the prefix cache.
    pub(crate) fn will_publish(&self) -> bool {
        self.prefix.as_ref().is_some_and(PrefixIndex::has_unpublished)
    }

    /// Whether this running lease is about to publish a block that `other` would otherwise compute again.
    pub(crate) fn will_supply(&self, other: &Self) -> bool {
        match (&self.prefix, &other.prefix) {
            (Some(ours), Some(theirs)) => ours.next_block_is_in(theirs),
            _ => false,
        }
    }
}
