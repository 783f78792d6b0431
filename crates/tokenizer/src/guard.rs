//! Keeps the spelling of a control token as text where a user, a tool or the model wrote it.
//!
//! Before rendering, a mark goes inside each such spelling, so that neither the template nor the tokenizer
//! knows it. The tokenizer takes the marks out after it has matched the template's own control tokens.

use std::cmp::Reverse;
use std::ops::Range;

use aho_corasick::AhoCorasick;
use anyhow::{Context, Result};

use crate::Tokenizer;

/// What marking a text takes, as a multiple of its size.
const MARKING_COPIES: usize = 4;

/// The spellings that steer a model.
pub struct Controls {
    finder: AhoCorasick,
    /// Sorted.
    ids: Vec<u32>,
}

impl Controls {
    /// Every special token, and each other added token that is markup: many families flag neither their
    /// roles nor their tool tags as special, but the template spells those.
    pub fn new(tokenizer: &Tokenizer, markup: &str) -> Result<Self> {
        let is_markup = |text: &str| text.contains(['<', '[', '|', '｜']) && markup.contains(text);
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
        celer_allowance::spend(MARKING_COPIES * text.len())?;
        let guard = Guard::new(self.specials()?, text)?;
        let (_, ids) = guard.encode(self, &guard.marked(text, &[]))?;
        Ok(ids)
    }
}

/// Guards the texts of one request.
pub struct Guard<'a> {
    controls: &'a Controls,
    mark: char,
}

impl<'a> Guard<'a> {
    /// Picks a mark that the `request`, given as one text, does not hold.
    pub fn new(controls: &'a Controls, request: &str) -> Result<Self> {
        // Unicode sets these aside for a program's internal use.
        let mark = ('\u{FDD0}'..='\u{FDEF}')
            .find(|&mark| !request.contains(mark) && !request.contains(&escaped(mark)))
            .context("the request holds all of the noncharacters U+FDD0 to U+FDEF; remove one")?;
        Ok(Self { controls, mark })
    }

    /// The text with a mark inside each control token's spelling, except for the spellings that are `kept`.
    pub fn marked(&self, text: &str, kept: &[&str]) -> String {
        self.marked_where(text, |spelling| !kept.contains(&spelling))
    }

    /// The text with a mark inside each control token's spelling that `is_guarded`.
    pub fn marked_where(&self, text: &str, is_guarded: impl Fn(&str) -> bool) -> String {
        let found = self.controls.finder.find_overlapping_iter(text);
        let found = found.filter(|found| is_guarded(&text[found.range()]));
        let mut places: Vec<_> = found.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        places.sort_unstable();
        let mut marked = String::new();
        let mut copied = 0;
        for place in places {
            marked.push_str(&text[std::mem::replace(&mut copied, place)..place]);
            marked.push(self.mark);
        }
        marked + &text[copied..]
    }

    /// The prompt without its marks, and its ids.
    pub fn encode(&self, tokenizer: &Tokenizer, prompt: &str) -> Result<(String, Vec<u32>)> {
        celer_allowance::spend(2 * prompt.len())?;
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
