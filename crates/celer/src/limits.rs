//! Sizes a program's steps and its cache, from what is asked for and the memory that there is.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use celer_core::{Abilities, BLOCK_TOKENS, Limits, States, Vision};
use celer_engine::{DRAFT_ROWS, Pooled, VisionOptions};

use crate::{Bytes, LoadOptions};

/// Positions are exact in f32 up to here.
const MAX_CONTEXT: usize = 1 << 24;
/// The most that [`LoadOptions::sequences`] can be.
pub const MAX_SEQUENCES: usize = 4096;
/// With no size given, the cache holds one whole context, or this many tokens a sequence if that is more.
const USUAL_LENGTH: usize = 4096;
/// A model that pools has places for two steps of texts that are this short, since one step runs while the next is planned.
const SHORT_TEXT: usize = 32;

pub(crate) struct Sizing<'a> {
    pub(crate) options: &'a LoadOptions,
    pub(crate) states: &'a States,
    pub(crate) abilities: &'a Abilities,
    /// The model's own limit.
    pub(crate) trained_context: usize,
    /// The caller's promise that no sequence will be longer.
    pub(crate) longest: Option<usize>,
    /// Whether steps may have draft tokens.
    pub(crate) drafts: bool,
    pub(crate) pooled: Option<Pooled>,
    pub(crate) vision: Option<&'a Vision>,
}

impl Sizing<'_> {
    /// The limits if memory were no object.
    pub(crate) fn wanted(&self) -> Result<Limits> {
        let LoadOptions { sequences, score_width, prefix_cache, .. } = *self.options;
        let allowed = self.options.context.unwrap_or(self.trained_context.min(MAX_CONTEXT));
        ensure!(
            (1..=MAX_CONTEXT).contains(&allowed),
            "the context size must be 1 to {MAX_CONTEXT}, not {allowed}"
        );
        ensure!(
            (1..=MAX_SEQUENCES).contains(&sequences),
            "1 to {MAX_SEQUENCES} sequences can run, not {sequences}"
        );
        let context = self.longest.map_or(allowed, |longest| longest.clamp(1, allowed));
        if let Some(pooled) = self.pooled {
            return Ok(self.for_pooling(pooled, context));
        }
        let outputs =
            sequences.max(score_width.min(sequences * context)).max(if self.drafts { DRAFT_ROWS } else { 0 });
        let rows = self.abilities.step_rows.min(sequences * context).max(outputs)
            + self.vision.map_or(0, |vision| VisionOptions::extra_rows(vision, sequences));

        let snapshots = if prefix_cache { sequences.max(4) } else { 0 };
        let slots =
            if self.states.recurrent.is_empty() { 0 } else { sequences + snapshots + self.draft_slots() };
        let sized = self.options.context.or(self.longest).is_some() || self.options.kv_memory.is_some();
        let each = if sized { context } else { context.min(USUAL_LENGTH) };
        let blocks = (sequences * each.div_ceil(BLOCK_TOKENS)).max(context.div_ceil(BLOCK_TOKENS));
        let limits = Limits { rows, outputs, spans: sequences, context, blocks: Vec::new(), slots };
        Ok(self.with_blocks(&limits, blocks))
    }

    /// A text leaves as soon as it has been read, so any cache need hold only the longest text and two steps.
    fn for_pooling(&self, Pooled { needs_whole_texts, step_rows, .. }: Pooled, context: usize) -> Limits {
        let rows = if needs_whole_texts { step_rows.max(context) } else { step_rows };
        let spans = 2 * step_rows.div_ceil(SHORT_TEXT);
        let slots = if self.states.recurrent.is_empty() { 0 } else { spans };
        let limits = Limits { rows, outputs: spans, spans, context, blocks: Vec::new(), slots };
        self.with_blocks(&limits, (context + 2 * step_rows).div_ceil(BLOCK_TOKENS) + spans)
    }

    /// Recurrent state takes a slot for each draft token of a step.
    fn draft_slots(&self) -> usize {
        if self.drafts && !self.states.recurrent.is_empty() { DRAFT_ROWS - 1 } else { 0 }
    }

    /// Shrinks the cache to the memory that the weights and scratch leave of what is `free`.
    pub(crate) fn fit(&self, wanted: &Limits, weights: u64, scratch: u64, free: u64) -> Result<Limits> {
        let least = self.bytes(&Limits { slots: wanted.slots.min(1), ..self.with_blocks(wanted, 1) });
        ensure!(
            weights + scratch + least <= free,
            "the model needs {} for its weights and {} to run, but only {} of memory is free; use a smaller \
             or quantized model (--quantize 4), or free some memory",
            Bytes(weights),
            Bytes(scratch + least),
            Bytes(free)
        );
        let budget = self.budget(wanted, least, free - weights - scratch)?;

        let mut limits = wanted.clone();
        if self.bytes(wanted) > budget {
            let slot_bytes = self.states.bytes_per_slot().max(1) as u64;
            // Longer drafts are not worth a much shorter context.
            let draft_slots = self.draft_slots().min((budget / 10 / slot_bytes) as usize);
            // Half for slots, unless the paged state needs less than the other half.
            let paged = self.bytes(&Limits { slots: 0, ..wanted.clone() }).min(budget / 2);
            let affordable = (budget - paged) / slot_bytes;
            limits.slots = (wanted.slots - self.draft_slots() + draft_slots).min(affordable.max(1) as usize);
        }
        let most = wanted.blocks.iter().copied().max().unwrap_or(1);
        let fits = largest_where(1..=most, |blocks| self.bytes(&self.with_blocks(&limits, blocks)) <= budget);
        let mut limits = self.with_blocks(&limits, fits);

        // A whole text is in the cache at once, whatever the window.
        let slides = !self.pooled.is_some_and(|pooled| pooled.needs_whole_texts);
        if self
            .states
            .pools
            .iter()
            .any(|pool| fits < self.blocks_read(pool.window.filter(|_| slides), wanted.context))
        {
            limits.context = fits * BLOCK_TOKENS;
            ensure!(
                self.options.context.is_none(),
                "a context of {} tokens needs {} of KV cache, but there is only {}, which holds {}; lower \
                 --ctx-size or raise --kv-memory",
                wanted.context,
                Bytes(self.one_sequence(wanted)),
                Bytes(budget),
                limits.context
            );
            tracing::info!(
                "the context is {} tokens, all that {} of KV cache holds",
                limits.context,
                Bytes(budget)
            );
        }
        Ok(limits)
    }

    /// The most bytes that the cache may take.
    fn budget(&self, wanted: &Limits, least: u64, spare: u64) -> Result<u64> {
        if let Some(asked) = self.options.kv_memory {
            ensure!(
                asked >= least,
                "--kv-memory leaves this model {}, but it needs at least {}",
                Bytes(asked),
                Bytes(least)
            );
            ensure!(
                asked.min(self.bytes(wanted)) <= spare,
                "--kv-memory gives this model {}, but only {} is free beside it; lower it",
                Bytes(asked),
                Bytes(spare)
            );
            return Ok(asked);
        }
        // A backend needs some room of its own, and host memory is shared with other programs.
        let most = spare / 10 * 9;
        if !self.abilities.lazy_state {
            return Ok(most.max(least));
        }
        let needed = self.one_sequence(wanted);
        if needed > most && self.options.context.is_some() && wanted.context <= self.trained_context {
            tracing::warn!(
                "a full context takes {} of KV cache, but only {} is free",
                Bytes(needed),
                Bytes(spare)
            );
            return Ok(needed);
        }
        Ok((spare / 2).max(needed.min(most)).max(least))
    }

    /// Gives each pool `blocks`, or as many as its window could make use of if that is fewer.
    fn with_blocks(&self, limits: &Limits, blocks: usize) -> Limits {
        let useful = |window| {
            let held =
                limits.spans * (self.blocks_read(window, limits.context) + 1) + limits.rows / BLOCK_TOKENS;
            if self.options.prefix_cache { 2 * held } else { held }
        };
        let blocks = self.states.pools.iter().map(|pool| blocks.min(useful(pool.window))).collect();
        Limits { blocks, ..limits.clone() }
    }

    /// The least cache in which one sequence can fill the context.
    pub(crate) fn one_sequence(&self, limits: &Limits) -> u64 {
        let blocks = self.states.pools.iter().map(|pool| self.blocks_read(pool.window, limits.context)).max();
        self.bytes(&Limits { slots: limits.slots.min(1), ..self.with_blocks(limits, blocks.unwrap_or(0)) })
    }

    /// The most blocks that one token reads, or the tokens of a tile that must share a step.
    fn blocks_read(&self, window: Option<usize>, context: usize) -> usize {
        let whole = context.div_ceil(BLOCK_TOKENS);
        let tokens = window.map(|window| window + self.vision.map_or(0, Vision::whole_tokens));
        tokens.map_or(whole, |tokens| whole.min(tokens.saturating_sub(1).div_ceil(BLOCK_TOKENS) + 1))
    }

    /// The size of the cache.
    pub(crate) fn bytes(&self, limits: &Limits) -> u64 {
        let paged = self.states.paged.iter().map(|&id| {
            let block_bytes = BLOCK_TOKENS * self.states.token_bytes(id, self.abilities.cache);
            (block_bytes as u64).saturating_mul(limits.blocks[id.pool] as u64)
        });
        paged.fold((limits.slots * self.states.bytes_per_slot()) as u64, u64::saturating_add)
    }
}

/// The largest number in the range that `fits`, or else the range's start. Every number below one that fits must fit too.
fn largest_where(range: RangeInclusive<usize>, fits: impl Fn(usize) -> bool) -> usize {
    let mut largest = *range.start();
    let mut too_large = range.end() + 1;
    while largest + 1 < too_large {
        let middle = largest.midpoint(too_large);
        if fits(middle) {
            largest = middle;
        } else {
            too_large = middle;
        }
    }
    largest
}

#[cfg(test)]
mod tests {
    use celer_core::{DType, Paged, Precision, Values};

    use super::*;
    use crate::Settings;

    const GIB: u64 = 1 << 30;

    /// Sizes a model of 4 GiB and 128k tokens whose pools each take 128 KiB a token.
    fn fit(
        windows: &[Option<usize>],
        (lazy_state, free): (bool, u64),
        longest: Option<usize>,
        change: impl FnOnce(&mut LoadOptions),
    ) -> Result<Limits> {
        let mut states = States::default();
        for &window in windows {
            states.add_paged(Paged { heads: 256, key_dim: 128, values: Values::Own(128), window });
        }
        let abilities = Abilities {
            kernel_sets: &[],
            features: Vec::new(),
            precision: Precision::Fast,
            activation: DType::Bf16,
            cache: DType::Bf16,
            default_switches: &[],
            bit_identical_switches: true,
            batch_invariant_rows: usize::MAX,
            deterministic: true,
            asynchronous: false,
            step_rows: 512,
            max_patches: usize::MAX,
            matrix_alignment: [1, 1],
            lazy_state,
            settings: Default::default(),
        };
        let mut options = LoadOptions::new(Settings::default());
        change(&mut options);
        let sizing = Sizing {
            options: &options,
            states: &states,
            abilities: &abilities,
            trained_context: 1 << 17,
            longest,
            drafts: false,
            pooled: None,
            vision: None,
        };
        sizing.fit(&sizing.wanted()?, 4 * GIB, 0, free)
    }

    const LAPTOP: (bool, u64) = (true, 8 * GIB);
    const CARD: (bool, u64) = (false, 80 * GIB);

    #[test]
    fn a_long_context_shrinks_to_what_a_laptop_holds() {
        let limits = fit(&[None], LAPTOP, None, |_| ()).unwrap();
        assert_eq!((limits.context, limits.blocks), (29_472, vec![921]));
        let asked = fit(&[None], LAPTOP, None, |options| options.context = Some(1 << 17)).unwrap();
        assert_eq!(asked.context, 1 << 17);
    }

    #[test]
    fn a_card_gives_only_what_the_work_needs() {
        assert_eq!(fit(&[None], CARD, None, |_| ()).unwrap().blocks, [4096]);
        assert_eq!(fit(&[None], CARD, Some(640), |options| options.sequences = 2).unwrap().blocks, [40]);
    }

    #[test]
    fn a_window_needs_few_blocks_whatever_the_context() {
        let alone = |options: &mut LoadOptions| (options.sequences, options.prefix_cache) = (1, false);
        assert_eq!(fit(&[Some(1024), None], CARD, None, alone).unwrap().blocks, [50, 4096]);
        assert_eq!(fit(&[Some(1024)], LAPTOP, None, alone).unwrap().context, 1 << 17);
    }

    #[test]
    fn a_given_budget_is_kept() {
        let limits = fit(&[None], CARD, None, |options| options.kv_memory = Some(GIB)).unwrap();
        assert_eq!((limits.context, limits.blocks), (8192, vec![256]));
    }

    #[test]
    fn what_cannot_fit_is_refused_with_its_numbers() {
        let refusal = |machine, context, kv_memory| {
            let change =
                |options: &mut LoadOptions| (options.context, options.kv_memory) = (context, kv_memory);
            fit(&[None], machine, None, change).unwrap_err().to_string()
        };
        assert!(refusal((true, 3 * GIB), None, None).contains("4.0 GiB for its weights"));
        assert!(refusal(CARD, Some(16_384), Some(GIB)).contains("needs 2.0 GiB of KV cache"));
        assert!(refusal(CARD, None, Some(1000)).contains("at least 4.0 MiB"));
        assert!(refusal(LAPTOP, None, Some(64 * GIB)).contains("only 4.0 GiB is free"));
        assert!(refusal(LAPTOP, Some(usize::MAX), None).contains("must be 1 to"));
    }
}
