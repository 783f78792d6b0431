//! mlxcel's parsers, traps and all, so that its users' scripts mean here what they mean there.

use crate::markdown::code_list;
use crate::value::{Rejected, Value};

/// A parser for which case and spaces count. Each `unset` is what an unset variable means.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Strict {
    /// On whenever the variable exists.
    Presence,
    /// `0` or `1`, and on by default.
    ZeroOrOne,
    /// On only when unset or exactly `1`.
    OnlyOne,
    /// Off only at exactly `0`.
    UnlessZero,
    /// The first character decides.
    First { on: &'static str, off: &'static str, otherwise: Option<bool> },
    /// On if C's `atoi` gives anything but zero.
    Atoi { unset: Option<bool> },
    /// A whole number in base 10, from the least to the greatest of `range`.
    Integer { range: (u64, u64), unset: Option<u64> },
    /// Another parser, for which an empty value is bad rather than unset.
    NonEmpty(&'static Strict),
    /// One of these numbers.
    Among(&'static [u64]),
    /// Three modes, by the first character.
    PadMode,
    /// HIP target ids, with `;` between them.
    Targets,
    /// The name is no variable, so any text is as good as another.
    Unread,
}

/// What a value means if it starts with one of some characters.
struct Initials {
    characters: &'static str,
    meaning: &'static str,
}

const PAD_MODES: [Initials; 2] = [
    Initials { characters: "0nNfF", meaning: "heuristic" },
    Initials { characters: "aA2", meaning: "always" },
];
const PAD_DEFAULT: &str = "cached";

impl Strict {
    /// The greatest C `int`.
    pub const MAX: u64 = i32::MAX as u64;

    /// What the parser accepts, as Markdown.
    pub(crate) fn values(self) -> String {
        match self {
            Self::Presence => "presence: any value, even `0`, is on".into(),
            Self::ZeroOrOne => "`0`, `1`".into(),
            Self::OnlyOne => "exactly `1` for on; anything else, even empty, is off".into(),
            Self::UnlessZero => "exactly `0` for off; anything else is on".into(),
            Self::First { on, off, .. } => describe_initials(&[
                Initials { characters: on, meaning: "on" },
                Initials { characters: off, meaning: "off" },
            ]),
            Self::Atoi { .. } => "a number, on unless zero; other text, even `true`, is off".into(),
            Self::Integer { range: (least, most), .. } => format!("an integer from {least} to {most}"),
            Self::NonEmpty(parser) => parser.values(),
            Self::Among(numbers) => code_list(numbers),
            Self::PadMode => describe_initials(&PAD_MODES),
            Self::Targets => "target ids with `;` between them, as in `gfx1151;gfx942`".into(),
            Self::Unread => "none".into(),
        }
    }

    /// What an unset variable means; `None` where the backend decides.
    pub(crate) fn unset(self) -> Option<Value> {
        match self {
            Self::Presence => Some(Value::Switch(false)),
            Self::ZeroOrOne | Self::OnlyOne | Self::UnlessZero => Some(Value::Switch(true)),
            Self::First { otherwise: on, .. } | Self::Atoi { unset: on } => on.map(Value::Switch),
            Self::Integer { unset, .. } => unset.map(Value::Number),
            Self::NonEmpty(parser) => parser.unset(),
            Self::PadMode => Some(Value::Text(PAD_DEFAULT.into())),
            Self::Among(_) | Self::Targets | Self::Unread => None,
        }
    }

    /// `Ok(None)` means that the text states nothing, as if the variable were unset.
    pub(crate) fn parse(self, text: &str) -> Result<Option<Value>, Rejected> {
        let value = match self {
            // To these parsers, an empty value is a value like any other.
            Self::Presence => Value::Switch(true),
            Self::OnlyOne => Value::Switch(text == "1"),
            Self::UnlessZero => Value::Switch(text != "0"),
            Self::Atoi { .. } => Value::Switch(atoi_is_nonzero(text)),
            Self::NonEmpty(parser) => parser.parse(text)?.ok_or(Rejected)?,
            Self::Unread => Value::Text(text.into()),

            _ if text.is_empty() => return Ok(None),
            Self::ZeroOrOne => Value::Switch(among(&[0, 1], text)? == 1),
            Self::First { on, .. } if starts_with_any(text, on) => Value::Switch(true),
            Self::First { off, .. } if starts_with_any(text, off) => Value::Switch(false),
            Self::First { otherwise, .. } => Value::Switch(otherwise.ok_or(Rejected)?),
            Self::Integer { range: (least, most), .. } => Value::Number(integer(least, most, text)?),
            Self::Among(numbers) => Value::Number(among(numbers, text)?),
            Self::PadMode => Value::Text(pad_mode(text).into()),
            Self::Targets => Value::Text(targets(text)?),
        };
        Ok(Some(value))
    }
}

fn describe_initials(choices: &[Initials]) -> String {
    let mut phrases = Vec::new();
    for choice in choices {
        if !choice.characters.is_empty() {
            phrases.push(format!("{} for {}", code_list(choice.characters.chars()), choice.meaning));
        }
    }
    format!("first character {}", phrases.join("; "))
}

fn starts_with_any(text: &str, characters: &str) -> bool {
    text.starts_with(|first| characters.contains(first))
}

fn integer(least: u64, most: u64, text: &str) -> Result<u64, Rejected> {
    match text.parse() {
        Ok(number) if (least..=most).contains(&number) => Ok(number),
        _ => Err(Rejected),
    }
}

fn pad_mode(text: &str) -> &'static str {
    let mode = PAD_MODES.iter().find(|mode| starts_with_any(text, mode.characters));
    mode.map_or(PAD_DEFAULT, |mode| mode.meaning)
}

/// The list without its spaces and empty entries.
fn targets(text: &str) -> Result<String, Rejected> {
    let ids: Vec<_> = text.split(';').map(str::trim).filter(|id| !id.is_empty()).collect();
    if ids.iter().all(|id| is_target(id)) { Ok(ids.join(";")) } else { Err(Rejected) }
}

fn among(numbers: &[u64], text: &str) -> Result<u64, Rejected> {
    numbers.iter().copied().find(|number| number.to_string() == text).ok_or(Rejected)
}

fn atoi_is_nonzero(text: &str) -> bool {
    let text = text.trim_ascii_start();
    let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
    digits.chars().take_while(char::is_ascii_digit).any(|digit| digit != '0')
}

/// Such as `gfx1151`, `gfx11-generic` or `gfx90a:xnack+`.
fn is_target(id: &str) -> bool {
    let mut parts = id.split(':');
    let Some(processor) = parts.next().and_then(|name| name.strip_prefix("gfx")) else { return false };
    let well_formed = match processor.strip_suffix("-generic") {
        Some(family) => family.split('-').all(|number| number.parse::<u8>().is_ok()),
        None => {
            matches!(processor.len(), 3 | 4) && processor.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f'))
        }
    };
    well_formed && parts.all(|feature| matches!(feature.strip_suffix(['+', '-']), Some("xnack" | "sramecc")))
}
