//! Generation: continuing a prompt one token at a time, or several at a time when draft tokens are accepted.

use std::sync::Arc;

use anyhow::Result;
use celer_core::{Sampling, StepResult, Token, Want};

use crate::draft::{Acceptance, DraftRequest};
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
    /// The draft tokens that follow its last token, from when they are proposed until they are verified.
    draft: Vec<u32>,
    acceptance: Acceptance,
}

impl GenerationTask {
    pub(crate) fn new(sampler: Sampler, end_tokens: Vec<u32>, max_length: usize) -> Self {
        Self {
            sampler,
            end_tokens,
            max_length,
            pending_output: 0,
            draft: Vec::new(),
            acceptance: Acceptance::default(),
        }
    }

    pub(super) fn needs_steps(&self, sequence: &Sequence) -> bool {
        sequence.len() < self.max_length
    }

    /// What to ask a drafter for in this step, if up to `most` draft tokens are allowed and any are worth
    /// trying.
    pub(crate) fn draft_request<'a>(
        &'a mut self,
        sequence: &'a Sequence,
        most: usize,
        runner: &Runner,
    ) -> Option<DraftRequest<'a>> {
        let is_decoding = sequence.is_replying() && sequence.uncomputed() == 1;
        if !is_decoding || !self.needs_steps(sequence) {
            return None;
        }
        // The model adds a token of its own after the last draft token.
        let room = self.max_length - sequence.len() - 1;
        let max_tokens = self.acceptance.next_draft_length().min(most).min(room);
        if max_tokens == 0 || !runner.is_valid_at(&sequence.lease, sequence.len() + max_tokens) {
            return None;
        }
        self.sampler.wait_for_mask();
        Some(DraftRequest {
            id: sequence.id,
            tokens: &sequence.tokens,
            sampler: &self.sampler,
            max_tokens,
            draft: &mut self.draft,
        })
    }

    pub(super) fn drop_draft(&mut self) {
        self.draft.clear();
    }

    pub(super) fn schedule(&mut self, sequence: &mut Sequence, chunk: usize, runner: &mut Runner) -> bool {
        if !self.draft.is_empty() {
            self.reserve_draft(sequence, runner);
        }
        let positions = sequence.lease.computed()..sequence.lease.computed() + chunk;
        let reaches_end = positions.end == sequence.len();
        let own_tokens = positions.map(|position| match sequence.tokens.get(position) {
            Some(&token) => Token::Id(token),
            None => Token::Chosen(self.pending_output),
        });
        let draft_tokens = self.draft.iter().copied().map(Token::Id);
        let rows = runner.feed(&mut sequence.lease, own_tokens.chain(draft_tokens));
        if !reaches_end {
            return false;
        }

        let draws = self.device_draws(sequence, runner);
        let is_blocking = draws.is_none();
        self.pending_output = runner.batch_outputs();
        let mut draws = draws.into_iter().flatten();
        let last_own_row = rows.start + chunk - 1;
        for row in last_own_row..rows.end {
            runner.add_output(row, draws.next().map_or(Want::Logits, Want::Token));
        }
        sequence.pending_tokens += 1;
        is_blocking
    }

    /// Whether the mask of the token that it has just scheduled is still to be [supplied](Self::next_mask).
    pub(crate) fn has_late_mask(&self) -> bool {
        self.sampler.is_constrained()
    }

    /// Waits for the mask of its next token. An error must end the task.
    pub(crate) fn next_mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        self.sampler.next_mask()
    }

    /// Finds memory for the draft tokens, and drops those that can't be verified.
    fn reserve_draft(&mut self, sequence: &mut Sequence, runner: &mut Runner) {
        // A draft model may have a few more tokens than this model.
        let known = self.draft.iter().take_while(|&&token| (token as usize) < runner.vocab()).count();
        let fitting = runner.reserve(&mut sequence.lease, 1 + known) - 1;
        let can_rewind = fitting > 0 && runner.prepare_rewind(&mut sequence.lease);
        self.draft.truncate(if can_rewind { fitting } else { 0 });
    }

    /// The draws after its own last token and after each draft token, unless the host must make them.
    fn device_draws(&self, sequence: &Sequence, runner: &Runner) -> Option<Vec<Sampling>> {
        // The mask that follows a draft token is not known until that token has been accepted.
        if self.sampler.is_constrained() && !self.draft.is_empty() {
            return None;
        }
        let pending = (sequence.pending_tokens > 0).then_some(self.pending_output);
        let draws = self.sampler.device_draws(sequence.len(), pending, &self.draft);
        runner.can_sample(&draws).then_some(draws)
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
        sequence.usage.drafted_tokens += self.draft.len();
        let outcome = self.verify(sequence, results, runner.vocab(), scratch, events);
        if !self.draft.is_empty() {
            // This forgets the rejected draft tokens. The newest token has yet to be fed.
            runner.rewind(&mut sequence.lease, sequence.tokens.len() - 1);
            self.draft.clear();
        }
        outcome
    }

    /// Appends the model's own tokens for as long as each equals the draft token that the next result
    /// assumed.
    fn verify(
        &mut self,
        sequence: &mut Sequence,
        results: impl Iterator<Item = StepResult>,
        vocab: usize,
        scratch: &mut Vec<f32>,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        for (index, result) in results.enumerate() {
            let finish = self.append_token(sequence, result, vocab, scratch, events)?;
            let Some(draft_token) = self.draft.get(index) else { return Ok(finish) };
            let is_accepted = sequence.tokens.last() == Some(draft_token);
            self.acceptance.record(is_accepted);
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
            StepResult::TokenWithLogprobs { token, logprob, top } => {
                (token, Some(Logprobs { chosen: logprob, top }))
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
