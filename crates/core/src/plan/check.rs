//! Checks every index of a batch, so that kernels may trust them.

use anyhow::{Context, Result, ensure};

use super::{GraphPlan, Plan};
use crate::{
    BLOCK_TOKENS, Batch, KernelChoice, MAX_ADJUSTED_TOKENS, Part, Rows, Span, StateCopy, Token, Want,
};

impl Plan {
    /// Refuses a batch that would lead a kernel outside its buffers.
    pub fn check(&self, batch: &Batch) -> Result<()> {
        let graph = self.graphs.get(batch.graph.0).context("the model has no such graph")?;
        self.check_sizes(batch)?;
        self.check_kernel_choice(batch)?;
        self.check_tower(batch)?;
        self.check_spans(graph, batch)?;
        check_tokens(graph, batch)?;
        check_results(graph, batch)?;
        check_adjustments(graph, batch)?;
        self.check_chosen(batch)?;
        for copy in &batch.copies {
            match *copy {
                StateCopy::Block { pool, from, to } => self.check_block(pool, from.max(to))?,
                StateCopy::Slot { from, to } => self.check_slot(from.max(to))?,
            }
        }
        Ok(())
    }

    fn check_sizes(&self, batch: &Batch) -> Result<()> {
        let (limits, rows) = (&self.limits, batch.count(Rows::Tokens));
        let most = self.max_rows(batch.graph);
        ensure!((1..=most).contains(&rows), "a step takes 1 to {most} tokens, not {rows}");
        ensure!(batch.spans.len() <= limits.spans, "a step takes at most {} sequences", limits.spans);
        ensure!(batch.outputs.len() <= limits.outputs, "a step gives at most {} outputs", limits.outputs);
        ensure!(batch.outputs.iter().all(|output| output.row < rows), "an output names a row past the end");
        Ok(())
    }

    fn check_kernel_choice(&self, batch: &Batch) -> Result<()> {
        let choice = batch.kernel_choice;
        ensure!(
            choice == KernelChoice::BySize || self.deterministic,
            "the plan chooses kernels only by size"
        );
        if choice == KernelChoice::Decode {
            let has_short_spans = batch.spans.iter().all(Span::is_short);
            let fits = batch.count(Rows::Tokens) <= self.limits.decode_rows();
            ensure!(has_short_spans && fits, "the step is too large for decode's kernels");
        }
        Ok(())
    }

    fn check_tower(&self, batch: &Batch) -> Result<()> {
        let Part { index, count } = batch.part;
        ensure!(index < count, "a step of {count} parts has no part {index}");
        if self.module.graphs[batch.graph.0].is_tower() {
            ensure!(batch.spans.len() == 1, "a vision tower takes one tile at a time");
        } else {
            ensure!(count == 1, "only a vision tower can run in parts");
        }
        Ok(())
    }

    fn check_places(&self, span: &Span) -> Result<()> {
        ensure!(span.places.len() <= span.rows.len(), "a span has more places than rows");
        // Rows of text see no further than themselves, so no row before them may.
        let end = span.position + span.places.len();
        let mut seen = 0;
        for (place, position) in span.places.iter().zip(span.position..) {
            let last_key = place.last_key as usize;
            ensure!((position.max(seen)..end).contains(&last_key), "a row's last key is out of order");
            seen = last_key;
            let is_stored = place.feature_row.is_none_or(|row| (row as usize) < self.feature_rows());
            ensure!(is_stored, "the feature store has only {} rows", self.feature_rows());
        }
        Ok(())
    }

    fn check_spans(&self, graph: &GraphPlan, batch: &Batch) -> Result<()> {
        let is_tower = self.module.graphs[batch.graph.0].is_tower();
        let context = if is_tower { self.max_rows(batch.graph) } else { self.limits.context };
        let mut next_row = 0;
        for span in &batch.spans {
            let follows = span.rows.start == next_row && !span.rows.is_empty();
            ensure!(follows, "spans must cover the tokens in order");
            next_row = span.rows.end;

            let end = span.position.saturating_add(span.rows.len());
            ensure!(end <= context, "{end} tokens don't fit a context of {context}");
            if graph.uses_kv_cache || !span.tables.is_empty() {
                self.check_tables(span, end)?;
            }
            let adapters = self.module.adapters;
            ensure!(span.adapter.is_none_or(|place| place < adapters), "there are only {adapters} adapters");
            self.check_places(span)?;
            self.check_slot(span.slot)?;
            self.check_draft_slots(span, batch.kernel_choice)?;
        }
        Ok(())
    }

    fn check_draft_slots(&self, span: &Span, choice: KernelChoice) -> Result<()> {
        let is_short = span.is_short() && choice != KernelChoice::Prefill;
        let fits = span.draft_slots.is_empty() || (is_short && span.draft_slots.len() < span.rows.len());
        ensure!(fits, "only the later rows of a short span can have slots of their own");
        ensure!(!span.draft_slots.contains(&span.slot), "a draft token needs a slot of its own");
        span.draft_slots.iter().try_for_each(|&slot| self.check_slot(slot))
    }

    fn check_chosen(&self, batch: &Batch) -> Result<()> {
        let places = self.limits.chosen_tokens();
        let end = batch.first_chosen.saturating_add(batch.outputs.len());
        ensure!(end <= places, "the list of chosen tokens has {places} places, not {end}");

        let fed = batch.tokens.iter().filter_map(|token| match *token {
            Token::Chosen(place) => Some(place),
            Token::Id(_) => None,
        });
        let counted = batch.draws().filter_map(|sampling| sampling.adjustments.as_ref()?.pending);
        for place in fed.chain(counted) {
            ensure!(place < places, "the list of chosen tokens has no place {place}");
        }
        Ok(())
    }

    /// `end` is the length of the span's sequence after this step.
    fn check_tables(&self, span: &Span, end: usize) -> Result<()> {
        ensure!(
            span.tables.len() == self.module.states.pools.len(),
            "a span needs one block table for each pool"
        );
        for (pool, table) in span.tables.iter().enumerate() {
            let used = table.get(..end.div_ceil(BLOCK_TOKENS)).context("a block table is too short")?;
            self.check_block(pool, used.iter().copied().max().unwrap_or(0))?;
        }
        Ok(())
    }

    fn check_block(&self, pool: usize, block: u32) -> Result<()> {
        let blocks = *self.limits.blocks.get(pool).context("there is no such pool")?;
        ensure!((block as usize) < blocks, "pool {pool} has no block {block}");
        Ok(())
    }

    fn check_slot(&self, slot: u32) -> Result<()> {
        let is_unused = self.module.states.recurrent.is_empty();
        ensure!(is_unused || (slot as usize) < self.limits.slots, "there is no slot {slot}");
        Ok(())
    }
}

fn check_tokens(graph: &GraphPlan, batch: &Batch) -> Result<()> {
    let Some(vocab) = graph.input_vocab else {
        ensure!(batch.tokens.is_empty(), "the graph `{}` takes no token ids", graph.name);
        return Ok(());
    };
    ensure!(batch.tokens.len() == batch.count(Rows::Tokens), "spans must cover the tokens in order");
    for token in &batch.tokens {
        if let Token::Id(id) = *token {
            ensure!((id as usize) < vocab, "token id {id} is outside 0..{vocab}");
        }
    }
    Ok(())
}

fn check_results(graph: &GraphPlan, batch: &Batch) -> Result<()> {
    let needs_logits = batch.outputs.iter().any(|output| !matches!(output.want, Want::Nothing));
    ensure!(graph.logits.is_some() || !needs_logits, "the graph `{}` gives no logits", graph.name);
    for read in &batch.reads {
        let is_own = read.graph == batch.graph && read.index < graph.outputs.len();
        ensure!(is_own, "a step can read only the outputs of the graph that it runs");
    }
    Ok(())
}

fn check_adjustments(graph: &GraphPlan, batch: &Batch) -> Result<()> {
    let vocab = graph.logits.map_or(0, |logits| logits.width);
    let mut total = 0;
    for adjustments in batch.draws().filter_map(|sampling| sampling.adjustments.as_ref()) {
        if let Some(last) = adjustments.tokens().last() {
            ensure!((last.token as usize) < vocab, "token id {} is outside 0..{vocab}", last.token);
        }
        total += adjustments.tokens().len();
    }
    ensure!(total <= MAX_ADJUSTED_TOKENS, "a step adjusts at most {MAX_ADJUSTED_TOKENS} logits, not {total}");
    Ok(())
}
