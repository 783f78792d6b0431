//! Generation: continuing a prompt one token at a time, or several at a time when draft tokens are accepted.

mod draft;

use anyhow::Result;
use celer_core::{Sampling, StepResult, Token, Want};

use self::draft::Draft;
use crate::draft::Acceptance;
use crate::event::{Event, FinishReason, Update};
use crate::runner::Runner;
use crate::sampling::{Logprobs, Sampler};
use crate::sequence::Sequence;

pub(crate) struct GenerationTask {
    sampler: Sampler,
    end_tokens: Vec<u32>,
    /// The length of the sequence at which it finishes.
    max_length: usize,
    /// The output of the last step that chooses its pending token.
    pending_output: usize,
    draft: Draft,
    /// It is false after a prompt that was scored, which a draft head has not read.
    pub(super) may_draft: bool,
}

impl GenerationTask {
    pub(crate) fn new(
        sampler: Sampler,
        end_tokens: Vec<u32>,
        max_length: usize,
        acceptance: Acceptance,
    ) -> Self {
        Self {
            sampler,
            end_tokens,
            max_length,
            pending_output: 0,
            draft: Draft::new(acceptance),
            may_draft: true,
        }
    }

    /// See [`EngineCore::impose_acceptance`](crate::EngineCore::impose_acceptance).
    pub(crate) fn with_imposed_acceptance(mut self, rate: Option<f32>) -> Self {
        self.draft.imposed_acceptance = rate;
        self
    }

    pub(super) fn needs_steps(&self, sequence: &Sequence) -> bool {
        sequence.len() < self.max_length
    }

    pub(crate) fn sampler(&self) -> &Sampler {
        &self.sampler
    }

    pub(crate) fn acceptance(&mut self) -> &mut Acceptance {
        &mut self.draft.acceptance
    }

    /// The most draft tokens that could follow its last token, up to `most`.
    pub(crate) fn room_for_draft(&self, sequence: &Sequence, most: usize, runner: &Runner) -> usize {
        // The model adds a token of its own after the last draft token.
        let room = most.min(self.max_length.saturating_sub(sequence.len() + 1));
        if self.may_draft && runner.is_valid_at(&sequence.lease, sequence.len() + room) { room } else { 0 }
    }

    /// What a drafter needs: how the model will draw, and the empty list for its tokens.
    pub(crate) fn open_draft(&mut self) -> (&Sampler, &mut Vec<Token>) {
        self.sampler.wait_for_mask();
        (&self.sampler, &mut self.draft.tokens)
    }

    pub(crate) fn draft_tokens(&self) -> usize {
        self.draft.tokens.len()
    }

    pub(super) fn drop_draft(&mut self) {
        self.draft.clear();
    }

    pub(super) fn schedule(&mut self, sequence: &mut Sequence, chunk: usize, runner: &mut Runner) -> bool {
        if !self.draft.tokens.is_empty() {
            self.draft.reserve(sequence, runner);
        }
        let positions = sequence.lease.computed()..sequence.lease.computed() + chunk;
        let reaches_end = positions.end == sequence.len();
        let own_tokens = positions.map(|position| match sequence.tokens.get(position) {
            Some(&token) => Token::Id(token),
            None => Token::Chosen(self.pending_output),
        });
        let own_rows = runner.feed(&mut sequence.lease, own_tokens);
        if !reaches_end {
            return false;
        }
        runner.feed_draft(&mut sequence.lease, &self.draft.tokens);

        let draws = self.device_draws(sequence, runner);
        let is_blocking = draws.is_none();
        self.pending_output = runner.batch_outputs();
        let mut draws = draws.into_iter().flatten();
        for row in own_rows.end - 1..own_rows.end + self.draft.tokens.len() {
            runner.add_output(row, draws.next().map_or(Want::Logits, Want::Token));
        }
        sequence.pending_tokens += 1;
        is_blocking
    }

    /// The draws after its own last token and after each draft token, unless the host must make them.
    fn device_draws(&self, sequence: &Sequence, runner: &Runner) -> Option<Vec<Sampling>> {
        // Where logits cost nothing to fetch, no mask need be assumed.
        if self.sampler.is_constrained() && !self.draft.tokens.is_empty() && !runner.is_asynchronous() {
            return None;
        }
        let pending = (sequence.pending_tokens > 0).then_some(self.pending_output);
        let draws = self.sampler.device_draws(sequence.len(), pending, &self.draft.ids(runner));
        runner.can_sample(&draws).then_some(draws)
    }

    /// Whether the draws that it has just scheduled depend on tokens that the host has yet to see, so that their
    /// settings must be [supplied](Self::late_draws) while the step runs.
    pub(crate) fn has_late_draws(&self) -> bool {
        self.sampler.is_constrained() || (self.sampler.has_penalties() && self.draft.is_on_device())
    }

    /// The final settings of its draws. Every earlier step must have been collected, and an error must end the task.
    pub(crate) fn late_draws(&mut self, sequence: &Sequence, runner: &Runner) -> Result<Vec<Sampling>> {
        let mask = self.sampler.next_mask()?;
        if self.sampler.is_constrained() && !self.draft.tokens.is_empty() {
            self.draft.assumed_mask = Some(mask);
        }
        Ok(self.sampler.device_draws(sequence.tokens.len(), None, &self.draft.ids(runner)))
    }

    /// Takes one result for the sequence's own last token, and one for each draft token after it.
    pub(super) fn deliver(
        &mut self,
        sequence: &mut Sequence,
        results: impl Iterator<Item = StepResult>,
        runner: &mut Runner,
        scratch: &mut Vec<f32>,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        sequence.pending_tokens -= 1;
        sequence.usage.drafted_tokens += self.draft.tokens.len();
        let outcome = self.verify(sequence, results, runner, scratch, events);
        if !self.draft.tokens.is_empty() {
            // This forgets the rejected draft tokens. The newest token has yet to be fed.
            runner.rewind(&mut sequence.lease, sequence.tokens.len() - 1);
            self.draft.clear();
        }
        outcome
    }

    /// Appends the model's own tokens for as long as each is what the next result assumed.
    fn verify(
        &mut self,
        sequence: &mut Sequence,
        results: impl Iterator<Item = StepResult>,
        runner: &Runner,
        scratch: &mut Vec<f32>,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        let mut draft = self.draft.ids(runner).into_iter();
        for result in results {
            let is_from_device = !matches!(result, StepResult::Logits(_));
            let finish = self.append_token(sequence, result, runner.vocab(), scratch, events)?;
            let Some(drafted) = draft.next() else { return Ok(finish) };
            let mut is_accepted = self.draft.is_right(drafted, sequence);
            if let Some(assumed) = &self.draft.assumed_mask
                && is_accepted
                && is_from_device
                && finish.is_none()
            {
                is_accepted = self.sampler.next_mask()? == *assumed;
            }
            self.draft.acceptance.record(is_accepted);
            sequence.usage.accepted_tokens += usize::from(is_accepted);
            if finish.is_some() || !is_accepted {
                return Ok(finish);
            }
        }
        Ok(None)
    }

    /// Appends the token that a result gives, and returns why the reply ends with it, if it does.
    fn append_token(
        &mut self,
        sequence: &mut Sequence,
        result: StepResult,
        vocab: usize,
        scratch: &mut Vec<f32>,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        let (token, logprobs) = match result {
            StepResult::Token(token) => (token, None),
            StepResult::TokenWithLogprobs { token, logprob, rank, top } => {
                (token, Some(Logprobs { chosen: logprob, rank, top }))
            }
            StepResult::Logits(logits) => self.sampler.choose(logits, sequence.tokens.len(), scratch)?,
            StepResult::NoToken => return Err(self.sampler.why_no_token(sequence.tokens.len(), vocab)),
            StepResult::Rows(_) => anyhow::bail!("the backend gave rows where a token was wanted"),
        };
        sequence.tokens.push(token);
        sequence.usage.generated_tokens += 1;
        events.push(sequence.event(Update::Token { token, logprobs }));

        if self.end_tokens.contains(&token) {
            return Ok(Some(FinishReason::EndToken));
        }
        if sequence.tokens.len() == self.max_length {
            return Ok(Some(FinishReason::Length));
        }
        self.sampler.advance(token);
        Ok(None)
    }
}
