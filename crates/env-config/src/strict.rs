//! mlxcel's parsers, traps and all, so that its users' scripts mean here what they mean there.

use crate::parser::{Rejected, code_list};
use crate::value::Value;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Strict {
    /// On whenever the variable exists.
    Presence,
    /// `0` or `1`, and on by default.
    ZeroOrOne,
    /// On only when unset or exactly `1`.
    OnlyOne,
    /// Off only at exactly `0`.
    UnlessZero,
    /// The first character decides.
    First {
        on: &'static str,
        off: &'static str,
        otherwise: Option<bool>,
    },
    /// On if C's `atoi` gives anything but zero.
    Atoi {
        unset: Option<bool>,
    },
    Integer {
        range: (u64, u64),
        unset: Option<u64>,
    },
    /// Another parser, for which an empty value is bad rather than unset.
    NonEmpty(&'static Strict),
    Among(&'static [u64]),
    /// Three modes, by the first character.
    PadMode,
    /// HIP target ids, with `;` between them.
    Targets,
    /// The name is no variable, so any text is as good as another.
    Unread,
}

const PAD_MODES: [(&str, &str); 2] = [("0nNfF", "heuristic"), ("aA2", "always")];
const PAD_DEFAULT: &str = "cached";

impl Strict {
    /// The greatest C `int`.
    pub(crate) const MAX: u64 = i32::MAX as u64;

    /// What the parser accepts, as Markdown.
    pub(crate) fn values(self) -> String {
        match self {
            Self::Presence => "presence: any value, even `0`, is on".into(),
            Self::ZeroOrOne => "`0`, `1`".into(),
            Self::OnlyOne => "exactly `1` for on; anything else, even empty, is off".into(),
            Self::UnlessZero => "exactly `0` for off; anything else is on".into(),
            Self::First { on, off, .. } => {
                let sets = [(on, "on"), (off, "off")].into_iter().filter(|(set, _)| !set.is_empty());
                first_characters(sets)
            }
            Self::Atoi { .. } => "a number, on unless zero; other text, even `true`, is off".into(),
            Self::Integer { range: (least, most), .. } => format!("an integer from {least} to {most}"),
            Self::NonEmpty(parser) => parser.values(),
            Self::Among(numbers) => code_list(numbers),
            Self::PadMode => first_characters(PAD_MODES),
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

    pub(crate) fn parse(self, text: &str) -> Result<Option<Value>, Rejected> {
        let starts_in = |set: &str| text.starts_with(|first| set.contains(first));
        Ok(Some(match self {
            Self::Presence => Value::Switch(true),
            Self::OnlyOne => Value::Switch(text == "1"),
            Self::UnlessZero => Value::Switch(text != "0"),
            Self::Atoi { .. } => Value::Switch(atoi_is_nonzero(text)),
            Self::NonEmpty(parser) => parser.parse(text)?.ok_or(Rejected)?,
            Self::Unread => Value::Text(text.into()),
            _ if text.is_empty() => return Ok(None),
            Self::ZeroOrOne => Value::Switch(among(&[0, 1], text)? == 1),
            Self::First { on, .. } if starts_in(on) => Value::Switch(true),
            Self::First { off, .. } if starts_in(off) => Value::Switch(false),
            Self::First { otherwise, .. } => Value::Switch(otherwise.ok_or(Rejected)?),
            Self::Integer { range: (least, most), .. } => {
                Value::Number(text.parse().ok().filter(|n| (least..=most).contains(n)).ok_or(Rejected)?)
            }
            Self::Among(numbers) => Value::Number(among(numbers, text)?),
            Self::PadMode => {
                let mode = PAD_MODES.into_iter().find(|(set, _)| starts_in(set));
                Value::Text(mode.map_or(PAD_DEFAULT, |(_, mode)| mode).into())
            }
            Self::Targets => {
                let ids: Vec<_> = text.split(';').map(str::trim).filter(|id| !id.is_empty()).collect();
                Value::Text(ids.iter().all(|id| is_target(id)).then(|| ids.join(";")).ok_or(Rejected)?)
            }
        }))
    }
}

fn first_characters<'a>(sets: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let sets = sets.into_iter().map(|(set, meaning)| format!("{} for {meaning}", code_list(set.chars())));
    format!("first character {}", Vec::from_iter(sets).join("; "))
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
