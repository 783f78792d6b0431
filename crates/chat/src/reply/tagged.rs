//! Reads the usual kind of reply: reasoning between tags, then text with blocks of calls in it.

use std::sync::Arc;

use super::{Output, ThinkTags};
use crate::dialect::{Dialect, Place, json};
use crate::scan::{Scan, scan};
use crate::tool::Tool;

/// Each unreadable block is read again as text, so after this many the rest of the reply is only that.
const MAX_UNREADABLE: usize = 64;

#[derive(Clone)]
pub(super) struct Reader {
    dialect: &'static Dialect,
    tags: &'static ThinkTags,
    tools: Arc<[Tool]>,
    /// What interrupts content: the dialect's openers, then markup to drop.
    markers: Vec<&'static str>,
    state: State,
    unreadable: usize,
}

#[derive(Clone, Copy)]
enum State {
    /// Only here can reasoning open. The prompt may have opened it, and the model may repeat the tag.
    Start {
        thinking: bool,
    },
    Thinking,
    /// Only here can a call go without its opener.
    Answer,
    Content,
    Block(Block),
}

#[derive(Clone, Copy)]
struct Block {
    opener: &'static str,
    /// No closer starts before this offset.
    searched: usize,
    /// Where the call stands at the offset `placed`.
    place: Place,
    placed: usize,
}

impl State {
    fn block(opener: &'static str) -> Self {
        Self::Block(Block { opener, searched: 0, place: Place::Head, placed: 0 })
    }
}

impl Reader {
    pub(super) fn new(
        dialect: &'static Dialect,
        tags: &'static ThinkTags,
        thinking: bool,
        tools: Arc<[Tool]>,
    ) -> Self {
        let markers =
            if tools.is_empty() { Vec::new() } else { [dialect.openers, dialect.wrappers].concat() };
        Self { dialect, tags, tools, markers, state: State::Start { thinking }, unreadable: 0 }
    }

    /// Reads what it can from the front of `text`, and says whether to go on.
    pub(super) fn step(&mut self, text: &mut String, last: bool, out: &mut Output) -> bool {
        let next = match self.state {
            // A model can write white space without end, and each look at the start would cross all of it.
            State::Start { .. } | State::Answer if !last && ends_in_long_space(text) => None,
            State::Start { thinking } => self.start(text, last, thinking),
            State::Thinking => {
                pass_until(text, &[self.tags.close], last, |text| out.reasoning(text)).map(|_| {
                    out.end_message();
                    self.markers.extend(self.tags.wrappers);
                    State::Answer
                })
            }
            State::Answer if self.tools.is_empty() => Some(State::Content),
            State::Answer => json::starts_like_call(text)
                .or(last.then_some(false))
                .map(|call| if call { State::block("") } else { State::Content }),
            State::Content => pass_until(text, &self.markers, last, |text| out.content(text)).map(|marker| {
                if self.dialect.openers.contains(&marker) {
                    return State::block(marker);
                }
                out.end_message();
                State::Content
            }),
            State::Block(block) => self.block(text, last, out, block),
        };
        next.map(|next| self.state = next).is_some()
    }

    fn start(&self, text: &mut String, last: bool, thinking: bool) -> Option<State> {
        if let Some(rest) = text.trim_start().strip_prefix(self.tags.open) {
            *text = rest.to_owned();
            return Some(State::Thinking);
        }
        let decided = last || !self.tags.open.starts_with(text.trim_start());
        decided.then_some(if thinking { State::Thinking } else { State::Answer })
    }

    fn block(&mut self, text: &mut String, last: bool, out: &mut Output, mut block: Block) -> Option<State> {
        let Dialect { openers, closers, advance, parse, .. } = self.dialect;
        let Block { opener, searched: from, .. } = block;
        let enders = [closers, &openers[..1]].concat();
        let (end, ender) = match scan(&text[from..], &enders) {
            Scan::Found { at, marker } => {
                let at = from + at;
                (block.place, block.placed) = (advance(block.place, &text[block.placed..at]), at);
                if let Place::Value(_) = block.place {
                    return Some(State::Block(Block { searched: at + enders[marker].len(), ..block }));
                }
                (at, closers.get(marker).map_or(0, |closer| closer.len()))
            }
            Scan::Clear(_) if last => (text.len(), 0),
            Scan::Clear(clear) => {
                self.state = State::Block(Block { searched: from + clear, ..block });
                return None;
            }
        };
        let parsed = if opener.is_empty() {
            // With no opener, only a tool's name tells a call from an answer that happens to be JSON.
            let known = |name: &str| self.tools.iter().any(|tool| tool.name == name);
            json::calls(&text[..end]).filter(|(calls, _)| calls.iter().all(|call| known(&call.name)))
        } else {
            parse(opener, &text[..end], &self.tools)
        };
        match parsed {
            Some((calls, rest)) => {
                out.calls(calls);
                *text = [rest, &text[end + ender..]].concat();
            }
            None => {
                out.content(opener);
                self.unreadable += 1;
                if self.unreadable == MAX_UNREADABLE {
                    self.markers.clear();
                }
            }
        }
        Some(State::Content)
    }
}

fn ends_in_long_space(text: &str) -> bool {
    const LONG: usize = 256;
    text.len().checked_sub(LONG).is_some_and(|at| text[text.floor_char_boundary(at)..].trim_end().is_empty())
}

/// Hands on the text before the first marker, and takes that marker out if there is one.
fn pass_until(
    text: &mut String,
    markers: &[&'static str],
    last: bool,
    pass: impl FnOnce(&str),
) -> Option<&'static str> {
    let (end, marker) = match scan(text, markers) {
        Scan::Found { at, marker } => (at, Some(markers[marker])),
        Scan::Clear(end) => (if last { text.len() } else { end }, None),
    };
    pass(&text[..end]);
    text.drain(..end + marker.map_or(0, str::len));
    marker
}
