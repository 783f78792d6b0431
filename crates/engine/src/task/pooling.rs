//! Pooling: one vector for each text, such as an embedding or a relevance score.
//!
//! Each text is a task. Only one of a request's texts waits at a time, and it holds the others. So the queue stays as
//! short as the number of requests, however many texts they have.

use std::sync::Arc;
use std::vec;

use anyhow::{Result, bail, ensure};
use celer_core::{StepResult, Token, Want};

use super::{Task, TaskKind};
use crate::event::{Event, RequestId, Update};
use crate::request::{EncodedText, PoolRequest};
use crate::runner::Runner;
use crate::sampling::all_finite;
use crate::sequence::Sequence;

pub(crate) struct PoolingTask {
    second_text: Option<usize>,
    first_pooled: usize,
    /// Whether a step has its last token, so that only the result is still to come.
    is_submitted: bool,
    /// See [`PoolRequest::answers`].
    answers: Arc<[u32]>,
    adapter: Option<usize>,
    later_texts: vec::IntoIter<EncodedText>,
}

impl PoolingTask {
    /// The task of a request's first text, if it has one.
    pub(crate) fn first(id: RequestId, request: PoolRequest, runner: &Runner) -> Option<Task> {
        Self::of_next(id, request.texts.into_iter(), request.answers.into(), request.adapter, runner)
    }

    /// The task of the text after this one, which takes the others over.
    pub(super) fn take_successor(&mut self, id: RequestId, runner: &Runner) -> Option<Task> {
        let texts = std::mem::take(&mut self.later_texts);
        Self::of_next(
            RequestId { part: id.part + 1, ..id },
            texts,
            self.answers.clone(),
            self.adapter,
            runner,
        )
    }

    fn of_next(
        id: RequestId,
        mut texts: vec::IntoIter<EncodedText>,
        answers: Arc<[u32]>,
        adapter: Option<usize>,
        runner: &Runner,
    ) -> Option<Task> {
        let EncodedText { tokens, second_text, first_pooled } = texts.next()?;
        let pooling =
            Self { second_text, first_pooled, is_submitted: false, answers, adapter, later_texts: texts };
        Some(Task::new(
            Sequence::new(id, tokens, runner.new_lease(adapter, None, 0)),
            TaskKind::Pooling(pooling),
            None,
        ))
    }

    pub(super) fn needs_steps(&self) -> bool {
        !self.is_submitted
    }

    pub(super) fn schedule(&mut self, sequence: &mut Sequence, chunk: usize, runner: &mut Runner) {
        let tokens = &sequence.tokens[sequence.lease.computed()..][..chunk];
        let rows = runner.feed(&mut sequence.lease, tokens.iter().copied().map(Token::Id));
        runner.mark_text(self.second_text, self.first_pooled);
        if sequence.uncomputed() == 0 {
            runner
                .add_output(rows.end - 1, if self.answers.is_empty() { Want::Nothing } else { Want::Logits });
            self.is_submitted = true;
        }
    }

    pub(super) fn deliver(
        &self,
        sequence: &Sequence,
        result: Option<StepResult>,
        events: &mut Vec<Event>,
    ) -> Result<()> {
        let vector = match result {
            Some(StepResult::Rows(vector)) => vector,
            Some(StepResult::Logits(logits)) => {
                self.answers.iter().map(|&token| logits[token as usize]).collect()
            }
            _ => bail!("the backend gave no vector for a text"),
        };
        let part = sequence.id.part;
        ensure!(
            all_finite(&vector),
            "the model's result for text {part} is not finite; its weights may be damaged"
        );
        events.push(sequence.event(Update::Vector(vector)));
        Ok(())
    }
}
