//! One request in progress: its tokens, its state and what ends it.

use anyhow::Result;
use celer_core::StepResult;

use crate::draft::Record;
use crate::memory::Lease;
use crate::sampler::Sampler;
use crate::{Event, FinishReason, Request, RequestId, Update, Usage};

pub(crate) struct Sequence {
    pub(crate) id: RequestId,
    /// The prompt, then the reply so far.
    pub(crate) tokens: Vec<u32>,
    /// Tokens that submitted steps will add.
    pub(crate) awaited: usize,
    /// The output that gives the last of those.
    pub(crate) output: usize,
    /// The length at which it finishes.
    pub(crate) limit: usize,
    pub(crate) lease: Lease,
    pub(crate) sampler: Sampler,
    pub(crate) record: Record,
    pub(crate) usage: Usage,
    /// It has been admitted before.
    pub(crate) started: bool,
    pub(crate) group: Option<u64>,
    /// Its place in the queue.
    pub(crate) turn: u64,
    /// The tokens that the prefix cache had when it last joined the queue.
    pub(crate) cached: usize,
    /// Shorter prompts may overtake it in the queue until they add up to about its own length. This is what is left.
    pub(crate) patience: usize,
    end_tokens: Vec<u32>,
}

impl Sequence {
    pub(crate) fn new(id: RequestId, mut request: Request, lease: Lease, context: usize) -> Result<Self> {
        Ok(Self {
            id,
            sampler: Sampler::new(&mut request)?,
            limit: request.prompt.len().saturating_add(request.max_tokens).min(context),
            usage: Usage { prompt_tokens: request.prompt.len(), ..Usage::default() },
            tokens: request.prompt,
            awaited: 0,
            output: 0,
            lease,
            record: Record::default(),
            started: false,
            group: request.group,
            turn: 0,
            cached: 0,
            patience: 0,
            end_tokens: request.end_tokens,
        })
    }

    /// Its length once the submitted steps are collected.
    pub(crate) fn len(&self) -> usize {
        self.tokens.len() + self.awaited
    }

    /// The tokens that a running sequence must feed before it gives its next one.
    pub(crate) fn unfed(&self) -> usize {
        self.len() - self.lease.fed
    }

    /// The same for a waiting one, if the cache keeps what it had.
    pub(crate) fn uncached(&self) -> usize {
        self.len() - self.cached
    }

    pub(crate) fn is_replying(&self) -> bool {
        self.len() > self.usage.prompt_tokens
    }

    /// Takes its results from a step: one for its own last token, and one for each guess after that.
    pub(crate) fn deliver(
        &mut self,
        results: impl Iterator<Item = StepResult>,
        guesses: &[u32],
        scratch: &mut Vec<f32>,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        self.awaited -= 1;
        self.usage.drafted_tokens += guesses.len();
        for (index, result) in results.enumerate() {
            let finish = self.extend(result, scratch, events)?;
            let kept = guesses.get(index).map(|guess| Some(guess) == self.tokens.last());
            kept.into_iter().for_each(|kept| self.record.note(kept));
            self.usage.accepted_tokens += usize::from(kept == Some(true));
            if finish.is_some() || kept == Some(false) {
                return Ok(finish);
            }
        }
        Ok(None)
    }

    /// Adds the token that a step's result gives, and says whether the reply ends with it.
    fn extend(
        &mut self,
        result: StepResult,
        scratch: &mut Vec<f32>,
        events: &mut Vec<Event>,
    ) -> Result<Option<FinishReason>> {
        let (token, logprobs) = match result {
            StepResult::Token(token) => (token, None),
            StepResult::Logits(logits) => self.sampler.choose(logits, self.tokens.len(), scratch)?,
            StepResult::NoToken => return Err(self.sampler.no_token()),
        };
        self.tokens.push(token);
        self.usage.generated_tokens += 1;
        events.push(Event { id: self.id, update: Update::Token { token, logprobs }, usage: self.usage });
        if self.end_tokens.contains(&token) {
            Ok(Some(FinishReason::EndToken))
        } else if self.tokens.len() == self.limit {
            Ok(Some(FinishReason::Length))
        } else {
            self.sampler.accept(token).map(|()| None)
        }
    }
}
