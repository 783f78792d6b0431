//! A request's running replies, as one stream of deltas.

use std::sync::Arc;
use std::time::Duration;

use celer::{Finish, NothingAllowed, Piece, Reply};
use celer_tools::{ReplyCheck, ReplyEvent, ReplyParser};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};
use tokio::task::coop;

use crate::budget::{Account, Workers};
use crate::constraint::GrammarFailure;
use crate::delta::{Delta, End, Token};
use crate::error::{Error, Result};
use crate::metrics::Metrics;
use crate::service::Service;

/// A token that the engine has reported and that has not been read yet, with the most log-probabilities.
const UNREAD_TOKEN_BYTES: usize = 320;

/// Dropping it cancels the replies.
pub(crate) struct Generation {
    /// Each comes with the number of tokens that wait behind it in its reply.
    deltas: SelectAll<BoxStream<'static, (Result<Delta>, usize)>>,
    pub(crate) account: Account,
    pub(crate) count: usize,
    /// The length of the first prompt.
    pub(crate) prompt_tokens: usize,
}

impl Generation {
    pub(crate) fn new(choices: impl Iterator<Item = Choice>, account: Account, prompt_tokens: usize) -> Self {
        let next =
            |mut choice: Choice| async { Some(((choice.next().await?, choice.reply.unread()), choice)) };
        let deltas = stream::select_all(choices.map(|choice| stream::unfold(choice, next).boxed()));
        Self { count: deltas.len(), deltas, account, prompt_tokens }
    }

    /// The next delta of any reply, if there is memory for it beside the `unsent` bytes of earlier ones. Dropping the
    /// future loses nothing.
    pub(crate) async fn next(&mut self, unsent: usize) -> Result<Option<Delta>> {
        // Tokens may always be ready, and the other connections need the thread too.
        coop::consume_budget().await;
        let Some((delta, unread)) = self.deltas.next().await else { return Ok(None) };
        let delta = delta?;
        self.account.add_token(delta.text_bytes());
        self.account.settle(unsent + unread * self.count * UNREAD_TOKEN_BYTES)?;
        Ok(Some(delta))
    }
}

/// How a request's replies are read.
#[derive(Clone)]
pub(crate) struct Reading {
    /// A raw prompt's reply is all content.
    pub(crate) parser: Option<ReplyParser>,
    pub(crate) check: Option<Arc<ReplyCheck>>,
    pub(crate) keeps_stop: bool,
}

/// One reply.
pub(crate) struct Choice {
    index: usize,
    reply: Reply,
    reading: Reading,
    /// The content so far, if it is to be checked.
    answer: String,
    metrics: Arc<Metrics>,
    workers: Arc<Workers>,
    /// When its latest token was drawn.
    latest: Option<Duration>,
    /// Tokens that have given no part yet. They count towards the next.
    unread_tokens: usize,
    reasoning_tokens: usize,
    called_tools: bool,
}

impl Choice {
    pub(crate) fn new(index: usize, reply: Reply, reading: Reading, service: &Service) -> Self {
        Self {
            index,
            reply,
            reading,
            answer: String::new(),
            metrics: service.metrics.clone(),
            workers: service.budget.workers.clone(),
            latest: None,
            unread_tokens: 0,
            reasoning_tokens: 0,
            called_tools: false,
        }
    }

    async fn next(&mut self) -> Option<Result<Delta>> {
        Some(match self.reply.next_async().await? {
            Ok(piece) => {
                let delta = self.read(piece);
                self.check(&delta).await.map(|()| delta)
            }
            Err(error) if error.is::<GrammarFailure>() || error.is::<NothingAllowed>() => {
                Err(Error::invalid(error))
            }
            Err(error) => {
                tracing::error!("a request failed: {error:#}");
                self.metrics.failed();
                Err(Error::internal(error))
            }
        })
    }

    /// Refuses to pass on the end of a call or of an answer that does not fit a strict schema.
    async fn check(&mut self, delta: &Delta) -> Result<()> {
        let Some(check) = self.reading.check.clone() else { return Ok(()) };
        self.answer += &delta.content();
        let calls = delta
            .parts
            .iter()
            .filter_map(|part| if let ReplyEvent::ToolCall(call) = part { Some(call) } else { None });
        let calls: Vec<_> = calls.filter(|_| check.is_strict()).cloned().collect();
        let is_answer =
            delta.end.as_ref().is_some_and(|end| end.finish != Finish::Length && !end.called_tools);
        let answer = is_answer.then(|| std::mem::take(&mut self.answer));
        if calls.is_empty() && answer.is_none() {
            return Ok(());
        }
        let run = move || {
            calls.iter().try_for_each(|call| check.call(call)).map_err(Error::invalid)?;
            answer.map_or(Ok(()), |answer| check.answer(&answer)).map_err(Error::invalid)
        };
        self.workers.schemas.run(run).await
    }

    fn read(&mut self, Piece { token, mut text, logprobs, finish, .. }: Piece) -> Delta {
        if token.is_some() {
            let now = self.reply.elapsed();
            self.metrics.token(self.latest.replace(now), now);
            self.unread_tokens += 1;
        }
        if let Some(Finish::StopString(stop)) = finish.as_ref().filter(|_| self.reading.keeps_stop) {
            text += stop;
        }
        let mut parts = match &mut self.reading.parser {
            _ if text.is_empty() => Vec::new(),
            Some(parser) => parser.push(&text),
            None => vec![ReplyEvent::Content(text)],
        };
        if let Some(parser) = self.reading.parser.take_if(|_| finish.is_some()) {
            parts.extend(if finish == Some(Finish::EndToken) { parser.finish() } else { parser.cut() });
        }
        for part in &parts {
            let tokens = std::mem::take(&mut self.unread_tokens);
            match part {
                ReplyEvent::Reasoning(_) => self.reasoning_tokens += tokens,
                ReplyEvent::ToolCall(_) => self.called_tools = true,
                _ => {}
            }
        }
        let Self { index, called_tools, reasoning_tokens, ref reply, .. } = *self;
        let end = |finish| End {
            finish,
            called_tools,
            usage: reply.usage(),
            reasoning_tokens,
            speed: reply.speed(),
        };
        let tokens = token.map(|id| Token { id, logprobs }).into_iter().collect();
        Delta { index, tokens, parts, end: finish.map(end) }
    }
}
