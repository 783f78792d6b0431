//! A request's running replies, as one stream of deltas.

use std::sync::Arc;
use std::time::Duration;

use celer::{NothingAllowed, Piece, Reply};
use celer_chat::{ReplyEvent, ReplyParser};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};

use crate::constraint::GrammarFailure;
use crate::delta::{Delta, End, Token};
use crate::error::{Error, Result};
use crate::metrics::Metrics;

/// Dropping it cancels the replies.
pub(crate) struct Generation {
    deltas: SelectAll<BoxStream<'static, Result<Delta>>>,
    pub(crate) count: usize,
    /// The length of the first prompt.
    pub(crate) prompt_tokens: usize,
}

impl Generation {
    pub(crate) fn new(choices: impl Iterator<Item = Choice>, prompt_tokens: usize) -> Self {
        let next = |mut choice: Choice| async { Some((choice.next().await?, choice)) };
        let deltas = stream::select_all(choices.map(|choice| stream::unfold(choice, next).boxed()));
        Self { count: deltas.len(), deltas, prompt_tokens }
    }

    /// The next delta of any reply. Dropping the future loses nothing.
    pub(crate) async fn next(&mut self) -> Option<Result<Delta>> {
        self.deltas.next().await
    }
}

/// One reply.
pub(crate) struct Choice {
    index: usize,
    reply: Reply,
    /// A raw prompt's reply is all content.
    parser: Option<ReplyParser>,
    metrics: Arc<Metrics>,
    /// When its latest token was drawn.
    latest: Option<Duration>,
    /// Tokens that have given no part yet. They count towards the next.
    unread_tokens: usize,
    reasoning_tokens: usize,
    called_tools: bool,
}

impl Choice {
    pub(crate) fn new(
        index: usize,
        reply: Reply,
        parser: Option<ReplyParser>,
        metrics: Arc<Metrics>,
    ) -> Self {
        Self {
            index,
            reply,
            parser,
            metrics,
            latest: None,
            unread_tokens: 0,
            reasoning_tokens: 0,
            called_tools: false,
        }
    }

    async fn next(&mut self) -> Option<Result<Delta>> {
        Some(match self.reply.next_async().await? {
            Ok(piece) => Ok(self.read(piece)),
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

    fn read(&mut self, Piece { token, text, logprobs, finish, .. }: Piece) -> Delta {
        if token.is_some() {
            let now = self.reply.elapsed();
            self.metrics.token(self.latest.replace(now), now);
            self.unread_tokens += 1;
        }
        let mut parts = match &mut self.parser {
            _ if text.is_empty() => Vec::new(),
            Some(parser) => parser.push(&text),
            None => vec![ReplyEvent::Content(text)],
        };
        parts.extend(self.parser.take_if(|_| finish.is_some()).into_iter().flat_map(ReplyParser::finish));
        for part in &parts {
            let tokens = std::mem::take(&mut self.unread_tokens);
            match part {
                ReplyEvent::Reasoning(_) => self.reasoning_tokens += tokens,
                ReplyEvent::ToolCall(_) => self.called_tools = true,
                ReplyEvent::Content(_) => {}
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
