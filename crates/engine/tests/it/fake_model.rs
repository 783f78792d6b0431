//! A model made of hashes. Reading one wrong entry of state changes every later logit.

use std::hash::{DefaultHasher, Hash, Hasher};

use celer_core::{
    BATCH_INVARIANT_ROWS, BLOCK_TOKENS, Batch, KernelChoice, Limits, Paged, Sampling, Span, States, Values,
};
use celer_engine::{Repeatability, VisionOptions};

use crate::fake_head::HeadKind;

pub(crate) const VOCAB: usize = 12;
/// The logits after this token are NaN. The model never chooses it.
pub(crate) const POISON: u32 = VOCAB as u32 - 1;
/// A predictable model counts up to this and starts again.
pub(crate) const CYCLE: usize = 5;

#[derive(Clone, Debug)]
pub(crate) struct FakeModel {
    /// The window of each pool of the KV cache.
    pub(crate) windows: Vec<Option<usize>>,
    pub(crate) recurrent: bool,
    pub(crate) short_limit: Option<usize>,
    pub(crate) asynchronous: bool,
    pub(crate) samples_on_device: bool,
    /// At this many positions in four, it just counts on from the last token, so that drafts can be right.
    pub(crate) predictable: u64,
    /// Unless this is `Inherent`, a row's results depend on the kernels of its step, as a GPU's do.
    pub(crate) repeatability: Repeatability,
    pub(crate) head: Option<HeadKind>,
    pub(crate) vision: Option<VisionOptions>,
}

/// The contents of the blocks and slots. Each token leaves one number in each pool.
pub(crate) struct FakeState {
    pub(crate) pools: Vec<Vec<[u64; BLOCK_TOKENS]>>,
    pub(crate) slots: Vec<u64>,
}

impl FakeState {
    pub(crate) fn new(blocks: &[usize], slots: usize) -> Self {
        let pools = blocks.iter().map(|&count| vec![[u64::MAX; BLOCK_TOKENS]; count]).collect();
        Self { pools, slots: vec![u64::MAX; slots] }
    }
}

impl FakeModel {
    /// A model with full attention, on a device that can sample.
    pub(crate) fn plain() -> Self {
        Self {
            windows: vec![None],
            recurrent: false,
            short_limit: None,
            asynchronous: true,
            samples_on_device: true,
            predictable: 0,
            repeatability: Repeatability::Inherent,
            head: None,
            vision: None,
        }
    }

    pub(crate) fn recurrent() -> Self {
        Self { recurrent: true, ..Self::plain() }
    }

    /// One model for each kind of state.
    pub(crate) fn each_kind() -> [Self; 3] {
        let windowed = Self { windows: vec![Some(8), None], ..Self::plain() };
        [Self::plain(), windowed, Self::recurrent()]
    }

    /// The same model, except that it always counts.
    pub(crate) fn counting(self) -> Self {
        Self { predictable: 4, ..self }
    }

    /// Limits with this many rows and sequences in a step, and this many blocks in each pool.
    pub(crate) fn limits(&self, rows: usize, spans: usize, blocks: usize) -> Limits {
        let blocks = vec![blocks; self.windows.len()];
        let extra_rows = |options: &VisionOptions| VisionOptions::extra_rows(&options.vision, spans);
        let rows = rows + self.vision.as_ref().map_or(0, extra_rows);
        Limits { rows, outputs: spans.max(8), spans, context: 512, blocks, slots: spans + 2 }
    }

    pub(crate) fn states(&self) -> States {
        let mut states = States { short_limit: self.short_limit, ..States::default() };
        for &window in &self.windows {
            states.add_paged(Paged { heads: 1, key_dim: 1, values: Values::Own(1), window });
        }
        if self.recurrent {
            states.add_recurrent(1);
        }
        states
    }

    /// A number that differs between two steps unless a device would round their rows alike.
    pub(crate) fn rounding(&self, batch: &Batch) -> u64 {
        match (self.repeatability, batch.kernel_choice) {
            (Repeatability::Inherent, _) | (_, KernelChoice::Prefill) => 0,
            (_, KernelChoice::BySize) => hash(batch.tokens.len().max(BATCH_INVARIANT_ROWS)),
            (_, KernelChoice::Decode) => 1,
        }
    }

    /// Writes one token's state and returns its logits. Each pool's entry depends on all that was read from
    /// the pools before it, as a layer's does. `influence` stands for the step's rounding and for any picture.
    pub(crate) fn forward(
        &self,
        token: u32,
        position: usize,
        span: &Span,
        influence: u64,
        state: &mut FakeState,
    ) -> Vec<f32> {
        let mut hidden = hash((token, position, span.long)) ^ influence;
        if self.recurrent {
            let offset = position - span.position;
            let previous = if position == 0 {
                0
            } else {
                state.slots[span.slot_after(offset.saturating_sub(1)) as usize]
            };
            hidden = hash((previous, hidden));
            state.slots[span.slot_after(offset) as usize] = hidden;
        }
        for (index, pool) in state.pools.iter_mut().enumerate() {
            let block_of = |position: usize| span.tables[index][position / BLOCK_TOKENS] as usize;
            pool[block_of(position)][position % BLOCK_TOKENS] = hidden;
            let mut attended = 0u64;
            for visible in self.first_visible(index, position)..=position {
                attended = attended.rotate_left(7) ^ pool[block_of(visible)][visible % BLOCK_TOKENS];
            }
            hidden = hash(attended);
        }

        let mut logits: Vec<_> = (0..VOCAB).map(|id| f32::from((hidden >> (5 * id)) as u8) / 64.0).collect();
        logits[POISON as usize] = if token == POISON { f32::NAN } else { -1000.0 };
        if hidden % 4 < self.predictable {
            logits[(token as usize + 1) % CYCLE] = 9.0;
        }
        logits
    }

    /// The first position of a pool that a token at `position` reads.
    pub(crate) fn first_visible(&self, pool: usize, position: usize) -> usize {
        self.windows[pool].map_or(0, |window| (position + 1).saturating_sub(window))
    }

    /// The logits at every position, computed with no engine and no reuse of anything.
    pub(crate) fn logits(&self, tokens: &[u32]) -> Vec<Vec<f32>> {
        let blocks = tokens.len().div_ceil(BLOCK_TOKENS);
        let tables = vec![(0..blocks as u32).collect(); self.windows.len()];
        let long = self.short_limit.is_some_and(|limit| tokens.len() > limit);
        let span = Span { rows: 0..tokens.len(), tables, long, ..Span::default() };
        let mut state = FakeState::new(&vec![blocks; self.windows.len()], 1);
        let positions = tokens.iter().enumerate();
        positions.map(|(position, &token)| self.forward(token, position, &span, 0, &mut state)).collect()
    }

    pub(crate) fn next_logits(&self, tokens: &[u32]) -> Vec<f32> {
        self.logits(tokens).pop().unwrap()
    }
}

/// A draw with no top-k, top-p or min-p, straight from its definition.
pub(crate) fn draw(logits: &[f32], sampling: &Sampling) -> Option<u32> {
    if !logits.iter().all(|logit| logit.is_finite()) {
        return None;
    }
    let mut logits = logits.to_vec();
    if let Some(adjustments) = &sampling.adjustments {
        adjustments.apply(&mut logits);
    }
    let score = |token: u32| match sampling.temperature {
        0.0 => logits[token as usize],
        temperature => logits[token as usize] / temperature + sampling.noise(token),
    };
    let allowed =
        (0..VOCAB as u32).filter(|&token| sampling.allows(token) && logits[token as usize].is_finite());
    allowed.min_by(|&a, &b| score(b).total_cmp(&score(a)))
}

/// Tokens with no pattern. Of two prompts in one `family`, the shorter is a prefix of the longer.
pub(crate) fn prompt(family: u8, length: usize) -> Vec<u32> {
    (0..length).map(|position| (hash((family, position)) % u64::from(POISON)) as u32).collect()
}

pub(crate) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
