//! Keeps the spelling of a control token as text where a user, a tool or the model wrote it.
//!
//! Before rendering, a mark goes inside each such spelling, so that neither the template nor the tokenizer
//! knows it. The tokenizer takes the marks out after it has matched the template's own control tokens.

use std::cmp::Reverse;
use std::ops::Range;

use aho_corasick::AhoCorasick;
use anyhow::{Context, Result};
use serde_json::{Map, Value};

use crate::{ChatRequest, Tokenizer, allowance};

/// What marking a text takes, as a multiple of its size.
const MARKING_COPIES: usize = 4;

/// The spellings that steer a model.
pub(crate) struct Controls {
    finder: AhoCorasick,
    /// Sorted.
    ids: Vec<u32>,
}

impl Controls {
    /// Every special token, and each other added token that is markup: many families flag neither their
    /// roles nor their tool tags as special, but the template spells those.
    pub(crate) fn new(tokenizer: &Tokenizer, markup: &str) -> Result<Self> {
        let is_markup = |text: &str| text.contains(['<', '[', '|']) && markup.contains(text);
        let mut tokens: Vec<_> = tokenizer.added_tokens().collect();
        tokens.retain(|&(id, text)| {
            text.chars().nth(1).is_some() && (tokenizer.is_special(id) || is_markup(text))
        });
        tokens.sort_unstable();
        let finder = AhoCorasick::new(tokens.iter().map(|&(_, text)| text))?;
        Ok(Self { finder, ids: tokens.iter().map(|&(id, _)| id).collect() })
    }

    /// The spellings in a short text, from the left and the longest first, with their ids.
    pub(crate) fn find(&self, text: &str) -> Vec<(Range<usize>, u32)> {
        let mut found: Vec<_> = self
            .finder
            .find_overlapping_iter(text)
            .map(|found| (found.range(), self.ids[found.pattern()]))
            .collect();
        found.sort_by_key(|(range, _)| (range.start, Reverse(range.end)));
        found.dedup_by(|(later, _), (earlier, _)| later.start < earlier.end);
        found
    }
}

impl Tokenizer {
    /// Encodes text in which the spelling of a special token is only text. Nothing is added.
    pub fn encode_as_text(&self, text: &str) -> Result<Vec<u32>> {
        allowance::spend(MARKING_COPIES * text.len())?;
        let mut request = ChatRequest::user(text);
        let guard = Guard::protect(self.specials()?, &mut request, &[])?;
        guard.encode(self, request.messages[0].text()).map(|(_, ids)| ids)
    }
}

/// Guards one request.
pub(super) struct Guard<'a> {
    controls: &'a Controls,
    mark: char,
}

impl<'a> Guard<'a> {
    /// Marks the request. System turns are left alone, as the application's own words, and so are the
    /// `assistant_markup` that templates look for in the model's earlier turns.
    pub(super) fn protect(
        controls: &'a Controls,
        request: &mut ChatRequest,
        assistant_markup: &[&str],
    ) -> Result<Self> {
        let text = serde_json::to_string(request)?;
        // Unicode sets these aside for a program's internal use.
        let mark =
            ('\u{FDD0}'..='\u{FDEF}').find(|&mark| !text.contains(mark) && !text.contains(&escaped(mark)));
        let mark = mark.context("the request holds all of the noncharacters U+FDD0 to U+FDEF; remove one")?;
        let guard = Self { controls, mark };
        for message in request.messages.iter_mut().filter(|message| message.role() != "system") {
            let kept = if message.role() == "assistant" { assistant_markup } else { &[] };
            guard.mark_object(&mut message.0, kept);
        }
        request.tools.iter_mut().flatten().for_each(|tool| guard.mark_value(tool, &[]));
        guard.mark_object(&mut request.chat_template_kwargs, &[]);
        Ok(guard)
    }

    fn mark_object(&self, object: &mut Map<String, Value>, kept: &[&str]) {
        object.values_mut().for_each(|value| self.mark_value(value, kept));
        *object =
            std::mem::take(object).into_iter().map(|(key, value)| (self.marked(&key, kept), value)).collect();
    }

    fn mark_value(&self, value: &mut Value, kept: &[&str]) {
        match value {
            Value::String(text) => *text = self.marked(text, kept),
            Value::Array(items) => items.iter_mut().for_each(|item| self.mark_value(item, kept)),
            Value::Object(object) => self.mark_object(object, kept),
            _ => {}
        }
    }

    fn marked(&self, text: &str, kept: &[&str]) -> String {
        let found = self.controls.finder.find_overlapping_iter(text);
        let found = found.filter(|found| !kept.contains(&&text[found.range()]));
        let mut places: Vec<_> = found.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        places.sort_unstable();
        let (mut marked, mut copied) = (String::new(), 0);
        for place in places {
            marked.push_str(&text[std::mem::replace(&mut copied, place)..place]);
            marked.push(self.mark);
        }
        marked + &text[copied..]
    }

    /// The prompt without its marks, and its ids.
    pub(super) fn encode(&self, tokenizer: &Tokenizer, prompt: &str) -> Result<(String, Vec<u32>)> {
        allowance::spend(2 * prompt.len())?;
        let prompt = prompt.replace(&escaped(self.mark), &self.mark.to_string());
        if !prompt.contains(self.mark) {
            return tokenizer.encode(&prompt).map(|ids| (prompt, ids));
        }
        let ids = tokenizer.encode_marked(&prompt, Some(self.mark), &self.controls.ids)?;
        Ok((prompt.replace(self.mark, ""), ids))
    }
}

/// The mark as it comes out of a template that prints it in a dict, or as ASCII JSON.
fn escaped(mark: char) -> String {
    format!("\\u{:04x}", u32::from(mark))
}
