//! A chat reply as it streams.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::constraint::GrammarSize;
use super::event::ChatEvent;
use super::reader::{DeltaReader, UncheckedDelta};
use super::turn::AssistantTurn;
use crate::{Piece, Reply, Speed, Usage};

/// The events of one reply, as a blocking iterator or from [`next_async`](Self::next_async).
///
/// It ends after [`ChatEvent::Finished`] or after an error. An answer or a call that doesn't fit its strict schema is
/// an error. Dropping the reply cancels it.
pub struct ChatReply {
    reply: Reply,
    reader: DeltaReader,
    grammar_size: GrammarSize,
    /// Events that have been parsed and checked, but not yet taken.
    ready: VecDeque<Result<ChatEvent>>,
}

impl ChatReply {
    pub(super) fn new(reply: Reply, reader: DeltaReader, grammar_size: GrammarSize) -> Self {
        Self { reply, reader, grammar_size, ready: VecDeque::new() }
    }

    /// The next event, on any executor. Dropping the future loses nothing.
    ///
    /// A finished call or answer is checked against its schema on the calling thread.
    pub async fn next_async(&mut self) -> Option<Result<ChatEvent>> {
        while self.ready.is_empty() {
            let piece = self.reply.next_async().await?;
            self.queue_events(piece);
        }
        self.ready.pop_front()
    }

    /// Waits until [`next`](Iterator::next) would return at once, but no longer than `timeout`. Returns whether it
    /// would.
    pub fn wait(&mut self, timeout: Duration) -> bool {
        let start = Instant::now();
        while self.ready.is_empty() {
            let Some(piece) = self.reply.next_within(timeout.saturating_sub(start.elapsed())) else {
                return true;
            };
            self.queue_events(piece);
            if start.elapsed() >= timeout {
                break;
            }
        }
        !self.ready.is_empty()
    }

    /// Stops generating. The reply then gives the text that its parser was holding back, and ends with no
    /// [`ChatEvent::Finished`].
    pub fn cancel(&mut self) {
        self.reply.cancel();
        let held = self.reader.release_held();
        self.queue_checked(Ok(held));
    }

    /// Waits for the rest of the reply.
    pub fn into_turn(self) -> Result<AssistantTurn> {
        let mut turn = AssistantTurn::default();
        for event in self {
            turn.add(event?);
        }
        Ok(turn)
    }

    /// The next token with the events that it completes. Dropping the future loses nothing.
    ///
    /// This is for a program that needs token ids or log-probabilities, or that checks schemas on another thread. Read
    /// a reply either by deltas or by events, and not by both.
    pub async fn next_delta_async(&mut self) -> Option<Result<UncheckedDelta>> {
        let piece = self.reply.next_async().await?;
        Some(piece.map(|piece| self.reader.read(piece, &self.reply)))
    }

    /// The blocking form of [`next_delta_async`](Self::next_delta_async).
    pub fn next_delta(&mut self) -> Option<Result<UncheckedDelta>> {
        let piece = self.reply.next()?;
        Some(piece.map(|piece| self.reader.read(piece, &self.reply)))
    }

    /// The token counts so far.
    pub fn usage(&self) -> Usage {
        self.reply.usage()
    }

    /// The speed so far.
    pub fn speed(&self) -> Speed {
        self.reply.speed()
    }

    /// The time from the start of the reply until the engine sampled the latest token that has been read.
    pub fn elapsed(&self) -> Duration {
        self.reply.elapsed()
    }

    /// How many tokens the engine has generated that have not been read yet. They wait in memory.
    pub fn unread(&self) -> usize {
        self.reply.unread()
    }

    /// About how much memory the reply's grammar has grown to. Replies that started from one setup share it.
    pub fn grammar_bytes(&self) -> usize {
        self.grammar_size.bytes()
    }

    fn queue_events(&mut self, piece: Result<Piece>) {
        let delta = piece.map(|piece| self.reader.read(piece, &self.reply));
        self.queue_checked(delta);
    }

    fn queue_checked(&mut self, delta: Result<UncheckedDelta>) {
        match delta.and_then(UncheckedDelta::check) {
            Ok(delta) => {
                self.ready.extend(delta.events.into_iter().map(Ok));
                self.ready.extend(delta.end.map(ChatEvent::Finished).map(Ok));
            }
            Err(error) => {
                self.reply.cancel();
                self.reader.discard_held();
                self.ready.push_back(Err(error));
            }
        }
    }
}

impl Iterator for ChatReply {
    type Item = Result<ChatEvent>;

    fn next(&mut self) -> Option<Self::Item> {
        while self.ready.is_empty() {
            let piece = self.reply.next()?;
            self.queue_events(piece);
        }
        self.ready.pop_front()
    }
}
