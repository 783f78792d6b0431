//! A program that runs the fake model, checks the rules that a device relies on, and logs the shape of each
//! step.

use std::collections::{HashSet, VecDeque};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use celer_core::{
    BATCH_INVARIANT_ROWS, BLOCK_TOKENS, Batch, GraphId, KernelChoice, Limits, MAX_PENDING_STEPS, Program,
    Sampling, Span, StateCopy, StepResult, Token, Want,
};
use celer_engine::Logprobs;

use crate::fake_head::FakeHead;
use crate::fake_model::{FakeModel, FakeState, draw};
use crate::fake_tower::{FakeTower, TOWER};

/// For each step of the model that a program has run, the rows of each of its spans. Clones share one log.
#[derive(Clone, Default)]
pub(crate) struct StepLog(Arc<Mutex<Vec<Vec<usize>>>>);

impl StepLog {
    pub(crate) fn steps(&self) -> Vec<Vec<usize>> {
        self.0.lock().unwrap().clone()
    }

    fn record(&self, batch: &Batch) {
        self.0.lock().unwrap().push(batch.spans.iter().map(|span| span.rows.len()).collect());
    }
}

/// A step that has run up to its draws.
struct StartedStep {
    tokens: Vec<Token>,
    logits: Vec<Vec<f32>>,
}

pub(crate) struct FakeProgram {
    model: FakeModel,
    limits: Limits,
    state: FakeState,
    log: StepLog,
    head: Option<FakeHead>,
    tower: Option<FakeTower>,
    /// The results that [`Token::Chosen`] refers to.
    chosen: Vec<Option<StepResult>>,
    uncollected: VecDeque<Vec<StepResult>>,
    started: Option<StartedStep>,
}

impl FakeProgram {
    pub(crate) fn new(model: FakeModel, limits: Limits, log: StepLog) -> Self {
        let state = FakeState::new(&limits.blocks, limits.slots);
        Self {
            head: model.head.map(FakeHead::new),
            tower: model.vision.as_ref().map(FakeTower::new),
            chosen: vec![None; limits.chosen_tokens()],
            model,
            limits,
            state,
            log,
            uncollected: VecDeque::new(),
            started: None,
        }
    }

    /// A device runs a step's rows together, so no sequence may write a block that another uses.
    fn assert_blocks_disjoint(&self, pool: usize, spans: &[Span]) {
        let mut written = HashSet::new();
        for span in spans {
            let last_position = span.position + span.rows.len() - 1;
            for block in &span.tables[pool][span.position / BLOCK_TOKENS..=last_position / BLOCK_TOKENS] {
                assert!(written.insert(block), "block {block} is written twice");
            }
        }
        for span in spans {
            let first_position = self.model.first_visible(pool, span.position);
            for block in &span.tables[pool][first_position / BLOCK_TOKENS..span.position / BLOCK_TOKENS] {
                assert!(!written.contains(block), "block {block} is read while it is written");
            }
        }
    }

    fn assert_valid(&self, batch: &Batch) {
        assert!((1..=self.limits.rows).contains(&batch.tokens.len()));
        assert!(batch.outputs.len() <= self.limits.outputs);
        assert!(batch.spans.len() <= self.limits.spans);
        if batch.kernel_choice == KernelChoice::Decode {
            assert!(batch.tokens.len() <= self.limits.decode_rows());
            assert!(batch.spans.iter().all(|span| span.rows.len() <= BATCH_INVARIANT_ROWS));
        }
        if batch.graph != GraphId::MAIN {
            return;
        }
        for pool in 0..self.model.windows.len() {
            self.assert_blocks_disjoint(pool, &batch.spans);
        }
        if self.model.recurrent {
            let slots = Vec::from_iter(
                batch.spans.iter().flat_map(|span| span.draft_slots.iter().chain([&span.slot])),
            );
            assert_eq!(HashSet::<_>::from_iter(&slots).len(), slots.len(), "a slot is written twice");
        }
    }

    fn copy(&mut self, copy: StateCopy) {
        let FakeState { pools, slots } = &mut self.state;
        match copy {
            StateCopy::Slot { from, to } => slots[to as usize] = slots[from as usize],
            StateCopy::Block { pool, from, to } => pools[pool][to as usize] = pools[pool][from as usize],
        }
    }

    /// The token at a place in the list, unless its draw found none.
    fn chosen(&self, place: usize) -> Option<u32> {
        let result = self.chosen[place].as_ref().filter(|result| !matches!(result, StepResult::Logits(_)));
        result.expect("no draw has left a token there").token()
    }

    fn run_up_to_draws(&mut self, batch: &Batch) -> StartedStep {
        assert!(self.uncollected.len() < MAX_PENDING_STEPS, "too many steps wait for collection");
        if batch.graph == TOWER {
            self.tower.as_mut().unwrap().run(batch);
            return StartedStep { tokens: Vec::new(), logits: Vec::new() };
        }
        self.assert_valid(batch);
        let id_of = |token: &Token| match *token {
            Token::Id(id) => id,
            Token::Chosen(place) => self.chosen(place).unwrap_or(0),
        };
        let ids = Vec::from_iter(batch.tokens.iter().map(id_of));
        assert!(
            batch
                .rows()
                .enumerate()
                .all(|(row, (span, position))| span.rows.contains(&row) && position < self.limits.context)
        );
        let logits = match &mut self.head {
            Some(head) if batch.graph != GraphId::MAIN => {
                let last_pool = self.model.windows.len().checked_sub(1);
                head.run(batch, &ids, |position| {
                    last_pool.map_or(position, |pool| self.model.first_visible(pool, position))
                })
            }
            _ => self.run_model(batch, &ids),
        };
        StartedStep { tokens: batch.tokens.clone(), logits }
    }

    fn run_model(&mut self, batch: &Batch, tokens: &[u32]) -> Vec<Vec<f32>> {
        self.log.record(batch);
        for &copy in &batch.copies {
            self.copy(copy);
        }
        if let Some(head) = &mut self.head {
            head.note_model_step(batch, tokens);
        }
        let rounding = self.model.rounding(batch);
        let rows = batch.rows().zip(tokens);
        rows.map(|((span, position), &token)| {
            let place = span.place(position);
            assert!((place.last_key as usize) < span.position + span.rows.len(), "a picture has been cut");
            let seen = self.tower.as_ref().map_or(0, |tower| tower.seen_at(place, position));
            self.model.forward(token, position, span, rounding ^ seen, &mut self.state)
        })
        .collect()
    }

    fn answer(&self, want: &Want, logits: &[f32]) -> StepResult {
        match want {
            Want::Nothing => panic!("the engine selects a row only for its result"),
            Want::Logits => StepResult::Logits(logits.to_vec()),
            Want::Token(sampling) => self.sample(sampling.clone(), logits),
        }
    }

    fn sample(&self, mut sampling: Sampling, logits: &[f32]) -> StepResult {
        assert!(self.can_sample(&sampling));
        if let Some(adjustments) = &mut sampling.adjustments
            && let Some(token) = adjustments.pending.and_then(|output| self.chosen(output))
        {
            adjustments.add_to_reply(token);
        }
        let Some(token) = draw(logits, &sampling) else { return StepResult::NoToken };
        let Some(count) = sampling.top_logprobs else { return StepResult::Token(token) };
        let Logprobs { chosen, rank, top, .. } = Logprobs::of(logits, token, count);
        StepResult::TokenWithLogprobs { token, logprob: chosen, rank, top }
    }
}

impl Program for FakeProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        let StartedStep { tokens, logits } =
            self.started.take().unwrap_or_else(|| self.run_up_to_draws(batch));
        assert_eq!(tokens, batch.tokens, "another step was started");
        let results =
            Vec::from_iter(batch.outputs.iter().map(|output| self.answer(&output.want, &logits[output.row])));
        for (place, result) in (batch.first_chosen..).zip(&results) {
            self.chosen[place] = Some(result.clone());
        }
        self.uncollected.push_back(results);
        Ok(())
    }

    fn start_without_masks(&mut self, batch: &Batch) -> Result<()> {
        assert!(self.started.is_none(), "a step has been started already");
        self.started = Some(self.run_up_to_draws(batch));
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        Ok(self.uncollected.pop_front().expect("a step was submitted"))
    }

    fn can_sample(&self, sampling: &Sampling) -> bool {
        let keeps_every_token = sampling.top_k == 0 && sampling.top_p == 1.0 && sampling.min_p == 0.0;
        self.model.samples_on_device && keeps_every_token
    }
}
