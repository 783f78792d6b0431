//! Collects a reader's findings as events, without the white space that only set markup off.

use super::ReplyEvent;
use crate::tool::ToolCall;

#[derive(Clone)]
pub(crate) struct Output {
    events: Vec<ReplyEvent>,
    reasoning: Spacing,
    content: Spacing,
    calls_left: usize,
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
    fn pass(&mut self, text: &str) -> Option<String> {
        let text = if self.after_markup { text.trim_start() } else { text };
        let (words, space) = text.split_at(text.trim_end().len());
        if words.is_empty() {
            self.held.push_str(space);
            return None;
        }
        (self.started, self.after_markup) = (true, false);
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
    pub(super) fn new(most_calls: usize) -> Self {
        let reasoning = Spacing { after_markup: true, ..Spacing::default() };
        Self { events: Vec::new(), reasoning, content: Spacing::default(), calls_left: most_calls }
    }

    pub(crate) fn reasoning(&mut self, text: &str) {
        self.events.extend(self.reasoning.pass(text).map(ReplyEvent::Reasoning));
    }

    pub(crate) fn content(&mut self, text: &str) {
        self.events.extend(self.content.pass(text).map(ReplyEvent::Content));
    }

    pub(crate) fn calls(&mut self, calls: impl IntoIterator<Item = ToolCall>) {
        for call in calls.into_iter().take(self.calls_left) {
            self.events.push(ReplyEvent::ToolCall(call));
            self.calls_left -= 1;
        }
        self.end_message();
    }

    /// Notes that markup has ended a stretch of reasoning or content.
    pub(crate) fn end_message(&mut self) {
        self.reasoning.markup();
        self.content.markup();
    }

    pub(super) fn take(&mut self) -> Vec<ReplyEvent> {
        std::mem::take(&mut self.events)
    }

    pub(super) fn finish(mut self) -> Vec<ReplyEvent> {
        if !self.content.after_markup && !self.content.held.is_empty() {
            self.events.push(ReplyEvent::Content(self.content.held));
        }
        self.events
    }
}
