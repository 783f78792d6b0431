//! A request's running replies, as one stream of deltas.

use std::sync::Arc;

use celer::{ChatReply, GrammarFailure, NothingAllowed, UncheckedDelta};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use tokio::task::coop;

use crate::budget::Account;
use crate::delta::Delta;
use crate::error::{Error, Result};
use crate::metrics::TokenTimer;
use crate::record::Record;
use crate::service::Service;

/// A token that the engine has reported and that has not been read yet, with the most log-probabilities.
const UNREAD_TOKEN_BYTES: usize = 320;

/// Dropping it cancels the replies.
pub(crate) struct Generation {
    progress: SelectAll<BoxStream<'static, Result<Progress>>>,
    pub(crate) account: Account,
    pub(crate) count: usize,
    /// The length of the first prompt.
    pub(crate) prompt_tokens: usize,
    record: Arc<Record>,
}

/// A reply's next delta, and what the reply holds besides.
struct Progress {
    delta: Delta,
    unread_tokens: usize,
    grammar_bytes: usize,
}

impl Generation {
    pub(crate) fn new(
        choices: Vec<Choice>,
        account: Account,
        prompt_tokens: usize,
        record: Arc<Record>,
    ) -> Self {
        let count = choices.len();
        let progress = stream::select_all(choices.into_iter().map(Choice::into_stream));
        Self { progress, account, count, prompt_tokens, record }
    }

    /// The next delta of any reply, if there is memory for it beside the `unsent` bytes of earlier ones. Dropping the
    /// future loses nothing.
    pub(crate) async fn next(&mut self, unsent: usize) -> Result<Option<Delta>> {
        // Tokens may always be ready, and the other connections need the thread too.
        coop::consume_budget().await;
        let Some(progress) = self.progress.next().await else { return Ok(None) };
        self.take(progress, unsent).inspect_err(|_| self.record.note_failure()).map(Some)
    }

    fn take(&mut self, progress: Result<Progress>, unsent: usize) -> Result<Delta> {
        let Progress { delta, unread_tokens, grammar_bytes } = progress?;
        self.record.note_delta(&delta);
        self.account.add_token(delta.text_bytes());
        self.account.settle(grammar_bytes, unsent + unread_tokens * self.count * UNREAD_TOKEN_BYTES)?;
        Ok(delta)
    }
}

/// One of a request's replies.
pub(crate) struct Choice {
    index: usize,
    reply: ChatReply,
    timer: TokenTimer,
    /// It comes after the reply, since the model must stay until that has gone.
    service: Arc<Service>,
}

impl Choice {
    pub(crate) fn new(index: usize, reply: ChatReply, service: Arc<Service>) -> Self {
        Self { index, reply, timer: service.shared.metrics.token_timer(service.name()), service }
    }

    fn into_stream(self) -> BoxStream<'static, Result<Progress>> {
        let next = |mut choice: Self| async {
            let progress = match choice.reply.next_delta_async().await? {
                Ok(delta) => choice.pass_on(delta).await,
                Err(error) => Err(choice.report(error)),
            };
            Some((progress, choice))
        };
        stream::unfold(self, next).boxed()
    }

    /// Refuses the end of a call or of an answer that does not fit a strict schema.
    async fn pass_on(&mut self, unchecked: UncheckedDelta) -> Result<Progress> {
        let is_slow = unchecked.needs_check();
        let check = move || unchecked.check().map_err(Error::invalid);
        let delta =
            if is_slow { self.service.shared.budget.workers.schemas.run(check).await? } else { check()? };
        if delta.token.is_some() {
            self.timer.token(self.reply.elapsed());
        }
        Ok(Progress {
            delta: Delta::new(self.index, delta),
            unread_tokens: self.reply.unread(),
            grammar_bytes: self.reply.grammar_bytes(),
        })
    }

    /// Blames the request if its own schema or biases ended the reply, and otherwise the server.
    fn report(&self, error: celer::Error) -> Error {
        if error.is::<GrammarFailure>() || error.is::<NothingAllowed>() {
            return Error::invalid(error);
        }
        self.service.shared.metrics.failure(&error)
    }
}
