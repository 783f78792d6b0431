//! What a request's replies take, from the moment that they are admitted until their last byte is sent.

use std::sync::Arc;

use celer::Bytes;

use super::{MemoryPool, Reservation};
use crate::error::{Error, Result};

/// The tokens of each reply that are reserved at the start. Most replies end long before their limit.
const FIRST_TOKENS: usize = 256;
/// The text that a token is expected to have. What it really has is counted as it comes.
const USUAL_TOKEN_BYTES: usize = 4;
/// Events that a stream's client has not read yet, which it never needs to ask the pool for.
const BACKLOG_BYTES: usize = 64 << 10;

/// The bytes that are kept of a request and its replies.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    /// Whatever the replies' length.
    pub(crate) fixed: usize,
    pub(crate) per_token: usize,
    pub(crate) per_text_byte: usize,
    pub(crate) per_logprob: usize,
}

impl Footprint {
    /// A stream keeps only what its parser and its schema's check need.
    const STREAM: Self = Self { fixed: BACKLOG_BYTES, per_token: 8, per_text_byte: 4, per_logprob: 0 };
    /// A whole reply is kept as deltas, then as JSON for each choice, and then as one text.
    const WHOLE: Self = Self { fixed: 0, per_token: 80, per_text_byte: 8, per_logprob: 256 };

    pub(crate) fn usual(streams: bool) -> Self {
        if streams { Self::STREAM } else { Self::WHOLE }
    }

    /// What a prompt's log-probabilities take. They come all at once, even in a stream.
    pub(crate) fn of_scored_prompt(tokens: usize, top: usize) -> usize {
        tokens * (Self::WHOLE.per_token + (top + 1) * Self::WHOLE.per_logprob)
    }

    #[must_use]
    pub(crate) fn plus(self, bytes: usize) -> Self {
        Self { fixed: self.fixed + bytes, ..self }
    }
}

/// Keeps a request's reservation as large as what it holds.
pub(crate) struct Account {
    reservation: Reservation,
    footprint: Footprint,
    /// Log-probabilities for each token.
    logprobs: usize,
    /// What the tokens so far take.
    replied: usize,
}

impl Account {
    pub(crate) fn new(pool: &Arc<MemoryPool>, footprint: Footprint, top_logprobs: Option<usize>) -> Self {
        let logprobs = top_logprobs.map_or(0, |top| top + 1);
        Self { reservation: pool.empty_reservation(), footprint, logprobs, replied: 0 }
    }

    /// Reserves all that a request takes, if that is known from the start.
    pub(crate) fn of_known_size(pool: &Arc<MemoryPool>, bytes: usize) -> Result<Self> {
        let footprint = Footprint { fixed: bytes, per_token: 0, per_text_byte: 0, per_logprob: 0 };
        let mut account = Self::new(pool, footprint, None);
        account.reserve(bytes, Reservation::admit)?;
        Ok(account)
    }

    /// The most tokens in each of `replies` that a request could ever have memory for.
    pub(crate) fn max_tokens(&self, replies: usize) -> usize {
        self.limit().saturating_sub(self.footprint.fixed) / (replies * self.token_bytes(USUAL_TOKEN_BYTES))
    }

    /// Reserves for the start of replies of up to `tokens`, or for all of them if they can't end sooner.
    pub(crate) fn open(&mut self, replies: usize, tokens: usize, is_certain: bool) -> Result<()> {
        let tokens = if is_certain { tokens } else { tokens.min(FIRST_TOKENS) };
        let bytes = self.footprint.fixed + replies * tokens * self.token_bytes(USUAL_TOKEN_BYTES);
        self.reserve(bytes, Reservation::admit)
    }

    /// Adds what a compiled grammar holds to the reservation.
    pub(crate) fn add_grammar(&mut self, bytes: usize) -> Result<()> {
        self.reserve(self.reservation.bytes() + bytes, Reservation::admit)
    }

    pub(crate) fn add_token(&mut self, text_bytes: usize) {
        self.replied += self.token_bytes(text_bytes);
    }

    /// Reserves for what is held now, with the grammar's current size and the `passing` bytes that are on their way to
    /// the client.
    pub(crate) fn settle(&mut self, grammar_bytes: usize, passing: usize) -> Result<()> {
        let held = self.held() + grammar_bytes;
        self.reserve(held + passing.saturating_sub(BACKLOG_BYTES), Reservation::grow)
    }

    /// What is left to hold once the replies have become `bytes` that wait to be sent.
    pub(crate) fn close(mut self, bytes: usize) -> Reservation {
        self.reservation.shrink(bytes);
        self.reservation
    }

    /// The bytes that are kept of the request and its replies so far.
    pub(crate) fn held(&self) -> usize {
        self.footprint.fixed + self.replied
    }

    pub(crate) fn limit(&self) -> usize {
        self.reservation.pool().largest()
    }

    fn token_bytes(&self, text_bytes: usize) -> usize {
        let Footprint { per_token, per_text_byte, per_logprob, .. } = self.footprint;
        per_token + text_bytes * per_text_byte + self.logprobs * per_logprob
    }

    fn reserve(&mut self, bytes: usize, raise: fn(&mut Reservation, usize) -> bool) -> Result<()> {
        if raise(&mut self.reservation, bytes) {
            Ok(())
        } else if bytes <= self.limit() {
            Err(Error::out_of_memory())
        } else {
            let limit = Bytes(self.limit() as u64);
            Err(Error::invalid(format!(
                "the request's prompts, grammar and unsent replies take over the limit of {limit} of memory; ask for less"
            )))
        }
    }
}
