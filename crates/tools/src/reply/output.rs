//! Collects a reader's findings as events, without the white space that only set markup off.

use super::ReplyEvent;
use super::series::PartialCall;
use crate::tool::ToolCall;

#[derive(Clone)]
pub(super) struct Output {
    events: Vec<ReplyEvent>,
    reasoning: Spacing,
    content: Spacing,
    /// White space around the content is no part of it.
    trims_content: bool,
    calls_left: usize,
    /// How much of its arguments the call that has started has given.
    sent_arguments: Option<usize>,
}

/// Holds white space back until more text shows that it is not at an edge.
#[derive(Clone, Default)]
struct Spacing {
    held: String,
    started: bool,
    /// Markup has just passed, so white space is skipped.
    after_markup: bool,
}

impl Spacing {
    /// The first `given` bytes of the text are a prefill, which the client already has.
    fn pass(&mut self, text: &str, given: usize) -> Option<String> {
        let (given, text) = text.split_at(given.min(text.len()));
        if !given.trim().is_empty() {
            *self = Self { held: String::new(), started: true, after_markup: false };
        }
        let text = if self.after_markup { text.trim_start() } else { text };
        let (words, space) = text.split_at(text.trim_end().len());
        if words.is_empty() {
            self.held.push_str(space);
            return None;
        }
        self.started = true;
        self.after_markup = false;
        Some(std::mem::replace(&mut self.held, space.to_owned()) + words)
    }

    /// Text on both sides of the markup keeps the space that came before it, or else gets a line break.
    fn markup(&mut self) {
        self.after_markup = true;
        if !self.started {
            self.held.clear();
        } else if self.held.is_empty() {
            self.held.push('\n');
        }
    }
}

impl Output {
    pub(super) fn new(max_calls: usize, trims_content: bool) -> Self {
        Self {
            events: Vec::new(),
            reasoning: Spacing { after_markup: true, ..Spacing::default() },
            content: Spacing { after_markup: trims_content, ..Spacing::default() },
            trims_content,
            calls_left: max_calls,
            sent_arguments: None,
        }
    }

    pub(super) fn reasoning(&mut self, text: &str, given: usize) {
        self.events.extend(self.reasoning.pass(text, given).map(ReplyEvent::Reasoning));
    }

    pub(super) fn content(&mut self, text: &str, given: usize) {
        self.events.extend(self.content.pass(text, given).map(ReplyEvent::Content));
    }

    /// Gives what is new in a call. Each call is passed until it is whole or broken, and then the next.
    pub(super) fn call(&mut self, partial: &PartialCall) {
        let Some(name) = &partial.name else { return };
        if self.calls_left == 0 {
            return;
        }
        if self.sent_arguments.is_none() {
            self.events.push(ReplyEvent::CallStarted { name: name.clone() });
        }
        // Some clients run a call as soon as its arguments are whole JSON, so the last brace waits for its end.
        let ready = match partial.arguments.strip_suffix('}') {
            Some(unclosed) if partial.end.is_none() => unclosed,
            _ => &partial.arguments,
        };
        let sent = self.sent_arguments.replace(ready.len()).unwrap_or(0);
        let more = ready.get(sent..).filter(|more| !more.is_empty());
        self.events.extend(more.map(|more| ReplyEvent::CallArguments(more.into())));
        if partial.end.is_some() {
            let call = ToolCall { name: name.clone(), arguments: partial.arguments.clone() };
            self.events.push(ReplyEvent::ToolCall(call));
            self.calls_left -= 1;
            self.sent_arguments = None;
            self.end_message();
        }
    }

    /// Gives up on the call that has started. This is its text so far.
    pub(super) fn broken_call(&mut self, text: &str, given: usize) {
        let text = self.content.pass(text, given);
        match self.sent_arguments.take() {
            Some(_) => self.events.push(ReplyEvent::BrokenCall(text.unwrap_or_default())),
            None => self.events.extend(text.map(ReplyEvent::Content)),
        }
    }

    /// Notes that markup has ended a stretch of reasoning or content.
    pub(super) fn end_message(&mut self) {
        self.reasoning.markup();
        self.content.markup();
    }

    pub(super) fn take(&mut self) -> Vec<ReplyEvent> {
        std::mem::take(&mut self.events)
    }

    pub(super) fn finish(mut self) -> Vec<ReplyEvent> {
        if !self.trims_content && !self.content.after_markup && !self.content.held.is_empty() {
            self.events.push(ReplyEvent::Content(self.content.held));
        }
        self.events
    }
}
