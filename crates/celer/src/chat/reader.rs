//! Parses a reply's pieces into deltas, and checks what they complete against the strict schemas.

use std::mem;
use std::sync::Arc;

use anyhow::Result;
use celer_tools::{ReplyCheck, ReplyEvent, ReplyParser};

use super::event::{ChatDelta, ChatEvent, ReplyEnd};
use crate::{Finish, Piece, Reply, ToolCall};

/// A delta that may complete a tool call or an answer which has yet to be checked against its schema.
///
/// Checking can take a second, so a server does it away from the thread that serves its connections.
#[must_use]
pub struct UncheckedDelta {
    delta: ChatDelta,
    check: Option<Arc<ReplyCheck>>,
    /// The whole answer, if this delta ends a reply that must be checked as one.
    answer: Option<String>,
}

impl UncheckedDelta {
    /// Whether [`check`](Self::check) has anything to do. For most deltas it has nothing, and returns at once.
    pub fn needs_check(&self) -> bool {
        let is_strict = self.check.as_ref().is_some_and(|check| check.is_strict());
        self.answer.is_some() || is_strict && self.calls().next().is_some()
    }

    /// Gives the delta, unless it completes a call or an answer that doesn't fit its schema. After an error, drop the
    /// reply.
    pub fn check(self) -> Result<ChatDelta> {
        if let Some(check) = &self.check {
            for call in self.calls() {
                check.call(call)?;
            }
            if let Some(answer) = &self.answer {
                check.answer(answer)?;
            }
        }
        Ok(self.delta)
    }

    fn calls(&self) -> impl Iterator<Item = &ToolCall> {
        self.delta.events.iter().filter_map(|event| match event {
            ChatEvent::ToolCall(call) => Some(call),
            _ => None,
        })
    }
}

pub(super) struct DeltaReader {
    /// Without one, the whole reply is text.
    parser: Option<ReplyParser>,
    check: Option<Arc<ReplyCheck>>,
    keeps_stop: bool,
    /// The text so far, which is kept only if it will be checked.
    answer: String,
    /// Tokens that have given no event yet. They count towards the next one.
    silent_tokens: usize,
    reasoning_tokens: usize,
    called_tools: bool,
}

impl DeltaReader {
    pub(super) fn new(parser: Option<ReplyParser>, check: Option<Arc<ReplyCheck>>, keeps_stop: bool) -> Self {
        Self {
            parser,
            check,
            keeps_stop,
            answer: String::new(),
            silent_tokens: 0,
            reasoning_tokens: 0,
            called_tools: false,
        }
    }

    /// Reads the piece that `reply` has just given.
    pub(super) fn read(&mut self, piece: Piece, reply: &Reply) -> UncheckedDelta {
        let Piece { token, text, logprobs, prompt_logprobs, finish } = piece;
        if token.is_some() {
            self.silent_tokens += 1;
        }
        let events = self.parse(text, finish.as_ref());
        for event in &events {
            self.record(event);
        }
        let end = finish.map(|finish| ReplyEnd {
            finish,
            called_tools: self.called_tools,
            usage: reply.usage(),
            reasoning_tokens: self.reasoning_tokens,
            speed: reply.speed(),
        });
        let answer = end.as_ref().and_then(|end| self.answer_to_check(end));
        UncheckedDelta {
            delta: ChatDelta { token, logprobs, prompt_logprobs, events, end },
            check: self.check.clone(),
            answer,
        }
    }

    /// A delta of what the parser has held back, for a reply that was cancelled.
    pub(super) fn release_held(&mut self) -> UncheckedDelta {
        let delta = ChatDelta { events: self.close_parser(ReplyParser::cut), ..ChatDelta::default() };
        UncheckedDelta { delta, check: self.check.clone(), answer: None }
    }

    /// Drops what the parser has held back, so that nothing follows an error.
    pub(super) fn discard_held(&mut self) {
        self.parser = None;
    }

    fn parse(&mut self, mut text: String, finish: Option<&Finish>) -> Vec<ChatEvent> {
        if let Some(Finish::StopString(stop)) = finish
            && self.keeps_stop
        {
            text += stop;
        }
        let mut events = Vec::new();
        if !text.is_empty() {
            match &mut self.parser {
                Some(parser) => events.extend(parser.push(&text).into_iter().map(ChatEvent::from_parsed)),
                None => events.push(ChatEvent::Text(text)),
            }
        }
        match finish {
            Some(Finish::EndToken) => events.extend(self.close_parser(ReplyParser::finish)),
            Some(Finish::StopString(_) | Finish::Length | Finish::Loop) => {
                events.extend(self.close_parser(ReplyParser::cut))
            }
            None => {}
        }
        events
    }

    /// Gives the events that the parser has held back.
    fn close_parser(&mut self, close: fn(ReplyParser) -> Vec<ReplyEvent>) -> Vec<ChatEvent> {
        let held = self.parser.take().map(close).unwrap_or_default();
        held.into_iter().map(ChatEvent::from_parsed).collect()
    }

    fn record(&mut self, event: &ChatEvent) {
        let tokens = mem::take(&mut self.silent_tokens);
        match event {
            ChatEvent::Reasoning(_) => self.reasoning_tokens += tokens,
            ChatEvent::ToolCall(_) => self.called_tools = true,
            ChatEvent::Text(text) if self.check.is_some() => self.answer += text,
            _ => {}
        }
    }

    /// A reply that was cut short can't be expected to fit, and one that called a tool has no answer yet.
    fn answer_to_check(&mut self, end: &ReplyEnd) -> Option<String> {
        if self.check.is_none() || end.finish.is_cut_short() || end.called_tools {
            return None;
        }
        Some(mem::take(&mut self.answer))
    }
}
