//! Gets into a prompt what its template would refuse, drop or change.
//!
//! The template is given a stand-in, which is a number that the request does not hold. Once the prompt is
//! rendered, the real thing takes its place.

use std::ops::Range;

use anyhow::{Context, Result};
use celer_template::ChatRequest;

/// A stand-in is a prefix of 10 digits and its own number in 8, so it fits in 63 bits.
const PREFIXES: Range<u64> = 7_310_946_285..7_310_946_349;
const NUMBER_DIGITS: usize = 8;
/// More than a template writes between the start of its calls and the first tool's name.
const MAX_LEAD_BYTES: usize = 256;

#[derive(Clone)]
pub(crate) struct StandIns {
    prefix: String,
    originals: Vec<Original>,
}

#[derive(Clone)]
struct Original {
    text: String,
    /// For a tool's name: text to put before the call's markup, which starts with `lead`.
    preamble: Option<Preamble>,
}

#[derive(Clone)]
struct Preamble {
    text: String,
    lead: String,
}

impl StandIns {
    pub(crate) fn new(request: &ChatRequest) -> Result<Self> {
        let text = serde_json::to_string(request)?;
        let prefix = PREFIXES.map(|prefix| prefix.to_string()).find(|prefix| !text.contains(prefix));
        let prefix = prefix
            .with_context(|| format!("the request holds all of the numbers {PREFIXES:?}; remove one"))?;
        Ok(Self { prefix, originals: Vec::new() })
    }

    fn add(&mut self, original: Original) -> String {
        self.originals.push(original);
        format!("{}{:0NUMBER_DIGITS$}", self.prefix, self.originals.len() - 1)
    }

    /// A text that the request does not hold, and that resolving leaves as it is.
    pub(crate) fn unique_text(&self) -> String {
        format!("{}x", self.prefix)
    }

    /// For a turn that the template needs, but refuses if it is empty.
    pub(crate) fn for_nothing(&mut self) -> String {
        self.add(Original { text: String::new(), preamble: None })
    }

    /// For the name in a turn's first call, where the template drops the text that came before the call.
    pub(crate) fn for_name_after(&mut self, name: &str, preamble: String, lead: &str) -> String {
        self.add(Original {
            text: name.into(),
            preamble: Some(Preamble { text: preamble, lead: lead.into() }),
        })
    }

    /// Replaces the numbers in valid JSON that have more digits than 64 bits hold.
    pub(crate) fn for_long_numbers(&mut self, json: &str) -> String {
        const SAFE_LENGTH: usize = 16;
        let mut replaced = String::new();
        let mut rest = json;
        while let Some(start) = rest.find(|c: char| c == '"' || c == '-' || c.is_ascii_digit()) {
            replaced.push_str(&rest[..start]);
            let token;
            (token, rest) = rest[start..].split_at(token_length(&rest[start..]));
            let is_exact = |text: &str| {
                text.parse::<serde_json::Number>()
                    .is_ok_and(|number| text.len() <= SAFE_LENGTH || number.to_string() == text)
            };
            if token.starts_with('"') || is_exact(token) {
                replaced.push_str(token);
            } else {
                replaced += &self.add(Original { text: token.into(), preamble: None });
            }
        }
        replaced + rest
    }

    pub(crate) fn resolve(mut self, prompt: &str) -> String {
        let mut pieces = prompt.split(&self.prefix);
        let mut resolved = pieces.next().unwrap_or_default().to_owned();
        for piece in pieces {
            let number = piece.get(..NUMBER_DIGITS).and_then(|digits| digits.parse::<usize>().ok());
            let Some(original) = number.and_then(|number| self.originals.get_mut(number)) else {
                resolved.extend([&self.prefix, piece]);
                continue;
            };
            if let Some(Preamble { text, lead }) = original.preamble.take() {
                let from = resolved.floor_char_boundary(resolved.len().saturating_sub(MAX_LEAD_BYTES));
                let at = resolved[from..].rfind(&lead).map_or(resolved.len(), |at| from + at);
                resolved.insert_str(at, &text);
            }
            resolved.extend([&original.text, &piece[NUMBER_DIGITS..]]);
        }
        resolved
    }
}

/// The length of the string or the number that valid JSON starts with.
fn token_length(json: &str) -> usize {
    let mut values = serde_json::Deserializer::from_str(json).into_iter::<serde::de::IgnoredAny>();
    values.next();
    values.byte_offset().max(1)
}
