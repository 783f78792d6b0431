//! Walks through a reply, and decides which of its text is reasoning, which is the answer and which is a call.

use std::sync::Arc;

use super::cursor::{Cursor, Halt, Read};
use super::output::Output;
use super::series::{PartialCall, Series};
use crate::dialect::Dialect;
use crate::tool::Tool;

const FENCE: &str = "```";
/// What is no call is read again as text. After this many long ones, the rest of the reply is only text.
const MAX_FALSE_STARTS: usize = 64;
const LONG_FALSE_START_BYTES: usize = 256;
/// How far back a line is searched for backticks.
const LONG_LINE_BYTES: usize = 512;

#[derive(Clone)]
pub(super) struct Reader {
    dialect: Arc<Dialect>,
    tools: Arc<[Tool]>,
    /// The text up to here is a prefill. It sets the state, but the client already has it.
    given: usize,
    /// The text up to here has been passed on.
    pub(super) at: usize,
    state: State,
    /// The calls of the series at `at` that have been passed on whole.
    calls_sent: usize,
    /// The answer so far has opened a code fence and not closed it.
    is_fenced: bool,
    false_starts: usize,
    pub(super) out: Output,
}

#[derive(Clone, Copy)]
enum State {
    /// Only here can reasoning open, and can a call go without a marker.
    MessageStart,
    /// The prompt may have opened the reasoning, and the model may repeat the mark.
    ReasoningStart,
    Reasoning,
    Answer,
}

/// How sure it is that a call's markup is meant as one, going by the text before it.
#[derive(Clone, Copy, PartialEq)]
enum Setting {
    /// The call is passed on as it is written.
    Plain,
    /// It is a mention if the sentence goes on after it.
    InSentence,
    /// It is an example if the fence closes after it.
    InFence,
    /// It is a call only if the reply ends on it.
    InReasoning,
    /// The reply starts with a fence. It is a call only if there is nothing else.
    FencedReply,
}

impl Reader {
    pub(super) fn new(dialect: Arc<Dialect>, tools: Arc<[Tool]>, given: usize, out: Output) -> Self {
        let state = State::MessageStart;
        Self { dialect, tools, given, at: 0, state, calls_sent: 0, is_fenced: false, false_starts: 0, out }
    }

    /// Reads as much as it can.
    pub(super) fn read(&mut self, reply: Cursor) {
        while self.at < reply.text.len() {
            let cursor = reply.moved_to(self.at);
            let next = match self.state {
                State::MessageStart => self.message_start(cursor),
                State::ReasoningStart => self.reasoning_start(cursor),
                State::Reasoning => self.reasoning(cursor),
                State::Answer => self.answer(cursor),
            };
            match next {
                Ok(state) => self.state = state,
                Err(_) => return,
            }
        }
    }

    fn message_start(&mut self, mut cursor: Cursor) -> Read<State> {
        let dialect = self.dialect.clone();
        let frame = &dialect.frame;
        if cursor.skip_space().eat(&frame.reasoning_open)? {
            self.at = cursor.at;
            return Ok(State::ReasoningStart);
        }
        // Some calls open with the markup that ends a message, so they come first.
        if self.calls(cursor, Setting::Plain, false)? {
            return Ok(State::Answer);
        }
        for mark in &frame.breaks {
            if cursor.eat(mark)? {
                return Ok(self.pass_markup(cursor.at, State::MessageStart));
            }
        }
        for open in &frame.answer_opens {
            if cursor.eat_markup(open)? {
                return Ok(self.pass_markup(cursor.at, State::Answer));
            }
        }
        if self.seeks_calls() && !self.calls(cursor, Setting::Plain, true)? && cursor.eat(FENCE)? {
            cursor.attempt(|cursor| cursor.run(FENCE.len() * 8, |c| c.is_alphanumeric() || c == '_'))?;
            self.calls(*cursor.skip_space(), Setting::FencedReply, true)?;
        }
        Ok(State::Answer)
    }

    fn reasoning_start(&mut self, mut cursor: Cursor) -> Read<State> {
        if cursor.skip_space().eat(&self.dialect.frame.reasoning_open)? {
            self.at = cursor.at;
        }
        Ok(State::Reasoning)
    }

    fn reasoning(&mut self, mut cursor: Cursor) -> Read<State> {
        let dialect = self.dialect.clone();
        let close = dialect.frame.reasoning_close.as_str();
        let markers = [&[close][..], &self.call_markers(&dialect)].concat();
        let found = cursor.seek(&markers);
        self.pass_text(cursor, Output::reasoning);
        match found? {
            // The closing mark may start with the marker of a call.
            Some(_) if cursor.eat(close)? => return Ok(self.pass_markup(cursor.at, State::MessageStart)),
            // A call that the model only sketches must not run on through the reasoning's end.
            Some(_)
                if !cursor.rest().contains(close) && self.calls(cursor, Setting::InReasoning, false)? => {}
            Some(_) => {
                self.pass_text(cursor.moved_to(cursor.at + cursor.peek()?.len_utf8()), Output::reasoning)
            }
            None => {}
        }
        Ok(State::Reasoning)
    }

    fn answer(&mut self, mut cursor: Cursor) -> Read<State> {
        let dialect = self.dialect.clone();
        let breaks = &dialect.frame.breaks;
        let mut markers = self.call_markers(&dialect);
        if self.seeks_calls() {
            markers.push(FENCE);
        }
        markers.extend(breaks.iter().map(String::as_str));
        let found = cursor.seek(&markers);
        self.pass_text(cursor, Output::content);
        let Some(marker) = found?.map(|index| markers[index]) else { return Ok(State::Answer) };

        let before = &cursor.text[..cursor.at];
        if marker == FENCE {
            // One that closes may follow code on its line, but one that opens starts a line.
            let starts_line =
                before.trim_end_matches([' ', '\t']).chars().next_back().is_none_or(|c| "\n>".contains(c));
            self.is_fenced = !self.is_fenced && starts_line;
            self.pass_text(cursor.moved_to(cursor.at + FENCE.len()), Output::content);
            return Ok(State::Answer);
        }
        // The inner tags of what was just taken for a mention don't make a call either.
        let is_inner = self
            .call_markers(&dialect)
            .iter()
            .any(|outer| *outer != marker && before.trim_end().ends_with(outer));
        if !is_inner
            && let Some(setting) = self.setting(before)
            && self.calls(cursor, setting, false)?
        {
            return Ok(State::Answer);
        }
        for mark in breaks {
            if cursor.eat(mark)? {
                return Ok(self.pass_markup(cursor.at, State::MessageStart));
            }
        }
        self.pass_text(cursor.moved_to(cursor.at + cursor.peek()?.len_utf8()), Output::content);
        Ok(State::Answer)
    }

    /// `None` at the start of inline code, which only ever mentions a call.
    fn setting(&self, before: &str) -> Option<Setting> {
        let recent = &before[before.floor_char_boundary(before.len().saturating_sub(LONG_LINE_BYTES))..];
        let line = recent.rsplit('\n').next().unwrap_or_default();
        let is_in_code = line.replace(FENCE, "").matches('`').count() % 2 == 1;
        match (line.chars().next_back(), line.trim_end_matches(' ').chars().next_back()) {
            _ if self.is_fenced => Some(Setting::InFence),
            (Some('`'), _) if is_in_code => None,
            _ if is_in_code => Some(Setting::InSentence),
            (_, None | Some('.' | '!' | '?' | '>')) => Some(Setting::Plain),
            (Some(' ' | '"' | '\'' | '(' | '*' | '`'), _) => Some(Setting::InSentence),
            _ => Some(Setting::Plain),
        }
    }

    fn seeks_calls(&self) -> bool {
        !self.tools.is_empty() && self.false_starts < MAX_FALSE_STARTS
    }

    fn call_markers<'a>(&self, dialect: &'a Dialect) -> Vec<&'a str> {
        if !self.seeks_calls() {
            return Vec::new();
        }
        let mut markers: Vec<_> = dialect.leads.iter().filter_map(|lead| lead.pattern.marker()).collect();
        markers.sort_unstable();
        markers.dedup();
        markers
    }

    /// Passes on the series of calls that starts here, and says whether there is one.
    fn calls(&mut self, start: Cursor, setting: Setting, starts_message: bool) -> Read<bool> {
        if self.tools.is_empty() {
            return Ok(false);
        }
        let dialect = self.dialect.clone();
        let tools = self.tools.clone();
        let mut furthest = start.at;
        for lead in dialect.leads.iter().filter(|lead| starts_message || lead.pattern.marker().is_some()) {
            let needs_known_name = lead.needs_known_name || setting != Setting::Plain;
            let mut series =
                Series { syntax: &lead.syntax, tools: &tools, needs_known_name, partials: Vec::new() };
            let mut cursor = start;
            let outcome = series.read(&mut cursor, &lead.pattern);
            furthest = furthest.max(cursor.at);
            let is_meant = match outcome {
                _ if setting == Setting::Plain && !series.partials.is_empty() => true,
                Ok(()) => is_meant(&mut cursor, setting)?,
                Err(Halt::Mismatch) => false,
                Err(Halt::Pending) => return Err(Halt::Pending),
            };
            if is_meant {
                return self.pass_calls(&series.partials, cursor, outcome).map(|()| true);
            }
        }
        self.false_starts += usize::from(furthest - start.at > LONG_FALSE_START_BYTES);
        Ok(false)
    }

    fn pass_calls(&mut self, partials: &[PartialCall], cursor: Cursor, outcome: Read<()>) -> Read<()> {
        for partial in &partials[self.calls_sent..] {
            if partial.end.is_none_or(|end| end > self.given) {
                self.out.call(partial);
            }
            self.calls_sent += usize::from(partial.end.is_some());
        }
        match (outcome, partials) {
            (Err(Halt::Pending), _) => return outcome,
            (Err(Halt::Mismatch), [earlier @ .., broken]) => {
                let start = if earlier.is_empty() { self.at } else { broken.start };
                self.out.broken_call(&cursor.text[start..cursor.at], self.given.saturating_sub(start));
            }
            _ => self.out.end_message(),
        }
        self.at = cursor.at;
        self.calls_sent = 0;
        Ok(())
    }

    /// Passes the text up to the cursor to one of the output's methods.
    fn pass_text(&mut self, cursor: Cursor, pass: fn(&mut Output, &str, usize)) {
        pass(&mut self.out, &cursor.text[self.at..cursor.at], self.given.saturating_sub(self.at));
        self.at = cursor.at;
    }

    fn pass_markup(&mut self, end: usize, next: State) -> State {
        self.out.end_message();
        self.at = end;
        self.is_fenced = false;
        next
    }
}

/// Whether a whole series of calls is meant as that, going by the text after it.
fn is_meant(cursor: &mut Cursor, setting: Setting) -> Read<bool> {
    let mut ahead = *cursor;
    match setting {
        Setting::Plain => Ok(true),
        Setting::InSentence => {
            ahead.attempt(|cursor| cursor.run(usize::MAX, |c| c == ' '))?;
            Ok(ahead.has_ended()? || ahead.rest().is_empty() || ahead.peek()? == '\n')
        }
        Setting::InFence => Ok(ahead.seek(&[FENCE])?.is_none()),
        Setting::InReasoning => ahead.has_ended(),
        Setting::FencedReply => {
            cursor.skip_space().eat(FENCE)?;
            cursor.has_ended()
        }
    }
}
