//! A reply as it streams: tokens from the engine, turned into text on the reader's side.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use celer_engine::{FinishReason, Update};
use celer_tokenizer::{Detokenizer, StopStrings};
use flume::RecvTimeoutError;

use crate::loop_guard::LoopGuard;
use crate::worker::{Report, Ticket, engine_stopped};
use crate::{Logprobs, Tokenizer, Usage};

/// The pieces of one reply, as a blocking iterator or from [`next_async`](Self::next_async).
///
/// Dropping it cancels the request.
pub struct Reply {
    /// Gone once the engine's part is over.
    ticket: Option<Ticket>,
    text: Detokenizer,
    stops: StopStrings,
    end_tokens: Vec<u32>,
    /// No stop string counts within these.
    min_tokens: usize,
    loop_guard: Option<(LoopGuard, Tokenizer)>,
    /// The last piece, where it is known before it is asked for.
    last: Option<Piece>,
    usage: Usage,
    started: Instant,
    sampled: Option<TokenTimes>,
}

/// When the engine sampled a reply's first token, and the latest that has been read.
#[derive(Clone, Copy)]
struct TokenTimes {
    first: Instant,
    latest: Instant,
}

/// One token and the text that it completes. The last piece has no token, and says why the reply ended.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Piece {
    /// An end token is reported, but adds no text.
    pub token: Option<u32>,
    /// Empty while a character is incomplete or a stop string may be beginning.
    pub text: String,
    pub logprobs: Option<Logprobs>,
    /// Those of each token of the prompt but the first, if they were asked for. They come in a first piece of their own.
    pub prompt_logprobs: Vec<Logprobs>,
    pub finish: Option<Finish>,
}

/// Why a reply ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    EndToken,
    StopString(String),
    /// The reply reached its limit or the end of the context.
    Length,
    /// The reply kept repeating itself, and [`Request::stop_loops`](crate::Request::stop_loops) was on.
    Loop,
}

impl Finish {
    /// Whether the model would have gone on. APIs that know only `stop` and `length` call this `length`.
    pub fn is_cut_short(&self) -> bool {
        matches!(self, Self::Length | Self::Loop)
    }
}

/// Tokens a second, or zero where there was nothing to time.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Speed {
    /// The prompt's uncached tokens, over the time to the first token.
    pub prefill: f64,
    /// The tokens after the first.
    pub decode: f64,
}

impl Reply {
    pub(crate) fn new(
        ticket: Ticket,
        text: Detokenizer,
        stops: StopStrings,
        end_tokens: Vec<u32>,
        min_tokens: usize,
    ) -> Self {
        Self {
            started: ticket.issued,
            ticket: Some(ticket),
            text,
            stops,
            end_tokens,
            min_tokens,
            loop_guard: None,
            last: None,
            usage: Usage::default(),
            sampled: None,
        }
    }

    pub(crate) fn guarded_by(self, guard: Option<LoopGuard>, tokenizer: &Tokenizer) -> Self {
        Self { loop_guard: guard.map(|guard| (guard, tokenizer.clone())), ..self }
    }

    /// The next piece, on any executor. Dropping the future loses nothing.
    pub async fn next_async(&mut self) -> Option<Result<Piece>> {
        let Some(ticket) = &self.ticket else { return self.last.take().map(Ok) };
        let report = ticket.reports.recv_async().await;
        Some(self.read(report.ok()))
    }

    /// The next piece, or an empty one if none comes in time.
    pub fn next_within(&mut self, timeout: Duration) -> Option<Result<Piece>> {
        let Some(ticket) = &self.ticket else { return self.last.take().map(Ok) };
        Some(match ticket.reports.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout) => Ok(Piece::default()),
            report => self.read(report.ok()),
        })
    }

    /// Stops generating, and gives no more pieces.
    pub(crate) fn cancel(&mut self) {
        self.ticket = None;
        self.last = None;
    }

    /// How many pieces the engine has generated that have not been read yet. They wait in memory.
    pub fn unread(&self) -> usize {
        self.ticket.as_ref().map_or(0, |ticket| ticket.reports.len())
    }

    /// Waits for the rest of the text.
    pub fn text(self) -> Result<String> {
        self.map(|piece| Ok(piece?.text)).collect()
    }

    /// The counts as of the pieces that have been read.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// The time from the request until the engine sampled the latest token that has been read, however late that was.
    pub fn elapsed(&self) -> Duration {
        self.sampled.map_or(Duration::ZERO, |times| times.latest - self.started)
    }

    /// The speed as of the pieces that have been read.
    pub fn speed(&self) -> Speed {
        let Some(TokenTimes { first, latest }) = self.sampled else { return Speed::default() };
        let rate = |tokens: usize, from: Instant, to: Instant| {
            if to > from { tokens as f64 / (to - from).as_secs_f64() } else { 0.0 }
        };
        Speed {
            prefill: rate(self.usage.prompt_tokens - self.usage.cached_tokens, self.started, first),
            decode: rate(self.usage.generated_tokens.saturating_sub(1), first, latest),
        }
    }

    fn read(&mut self, report: Option<Report>) -> Result<Piece> {
        let ticket = self.ticket.take();
        let Report { update, usage, at, .. } = report.ok_or_else(engine_stopped)?;
        match update {
            Update::Token { token, logprobs } => {
                self.usage = usage;
                self.sampled.get_or_insert(TokenTimes { first: at, latest: at }).latest = at;
                let text = self.text_of(token);
                match self.stop_string() {
                    Some(finish) => self.last = Some(Piece { finish: Some(finish), ..Piece::default() }),
                    None if self.loops_with(token) => self.last = Some(self.last_piece(Finish::Loop)),
                    None => self.ticket = ticket,
                }
                Ok(Piece { token: Some(token), text, logprobs, ..Piece::default() })
            }
            Update::Finished(reason) => {
                self.usage = usage;
                Ok(self.last_piece(match reason {
                    FinishReason::EndToken => Finish::EndToken,
                    FinishReason::Length => Finish::Length,
                }))
            }
            Update::PromptLogprobs(prompt_logprobs) => {
                self.ticket = ticket;
                Ok(Piece { prompt_logprobs, ..Piece::default() })
            }
            Update::Logits { .. } | Update::Vector(_) => {
                Err(anyhow!("the engine gave numbers in place of a token"))
            }
            Update::Failed(error) => Err(error),
        }
    }

    /// It has the text that was held back, which may yet complete a stop string.
    fn last_piece(&mut self, finish: Finish) -> Piece {
        let mut text = self.stops.push(&self.text.finish());
        let finish = self.stop_string().unwrap_or(finish);
        text += &self.stops.finish();
        Piece { text, finish: Some(finish), ..Piece::default() }
    }

    fn loops_with(&mut self, token: u32) -> bool {
        let Some((guard, tokenizer)) = &mut self.loop_guard else { return false };
        guard.push(tokenizer.token_bytes(token))
            && self.usage.generated_tokens >= self.min_tokens
            && !self.end_tokens.contains(&token)
    }

    fn text_of(&mut self, token: u32) -> String {
        if self.end_tokens.contains(&token) {
            return String::new();
        }
        if self.usage.generated_tokens <= self.min_tokens {
            return self.text.push(token);
        }
        match self.text.hidden_spelling(token) {
            Some(spelling) => self.stops.push_hidden(spelling),
            None => self.stops.push(&self.text.push(token)),
        }
    }

    fn stop_string(&self) -> Option<Finish> {
        self.stops.matched().map(|stop| Finish::StopString(stop.into()))
    }
}

impl Iterator for Reply {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        let Some(ticket) = &self.ticket else { return self.last.take().map(Ok) };
        let report = ticket.reports.recv();
        Some(self.read(report.ok()))
    }
}
