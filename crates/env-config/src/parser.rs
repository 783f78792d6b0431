//! The ways a variable's text is read. Each one also says what it accepts, so the two can't drift.

use std::ffi::OsStr;
use std::fmt::Display;

pub(crate) use crate::strict::Strict;
use crate::url::Url;
use crate::value::{HIDDEN, Secret, Value};

const ON: [&str; 4] = ["1", "true", "on", "yes"];
const OFF: [&str; 4] = ["0", "false", "off", "no"];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Parser {
    Switch,
    OneOf(&'static [&'static str]),
    Path,
    Url,
    /// Any text. The download that needs it judges it, and does not go round a proxy that is misspelt.
    Proxy,
    Hosts,
    Secret,
    /// A secret that is never rejected: a server that ignored its key would be open to everyone.
    Keys,
    Strict(Strict),
}

/// The text is not among the parser's values.
pub(crate) struct Rejected;

impl Parser {
    /// What the parser accepts, as Markdown.
    pub(crate) fn values(self) -> String {
        match self {
            Self::Switch => format!("{}; {}", code_list(ON), code_list(OFF)),
            Self::OneOf(words) => code_list(words),
            Self::Path => "a path".into(),
            Self::Url => "an `http://` or `https://` address".into(),
            Self::Proxy => "an `http://`, `https://`, `socks5://` or `socks5h://` address".into(),
            Self::Hosts => "host names separated by commas, or `*`".into(),
            Self::Secret => "a token".into(),
            Self::Keys => "keys separated by commas".into(),
            Self::Strict(strict) => strict.values(),
        }
    }

    /// What an unset variable means, where the parser knows.
    pub(crate) fn unset(self) -> Option<Value> {
        if let Self::Strict(strict) = self { strict.unset() } else { None }
    }

    /// The text as a warning may quote it.
    pub(crate) fn quote(self, raw: &OsStr) -> String {
        match self {
            Self::Secret | Self::Keys => HIDDEN.into(),
            Self::Url | Self::Proxy => format!("{:?}", Url::new(raw.to_string_lossy())),
            Self::Switch | Self::OneOf(_) | Self::Path | Self::Hosts | Self::Strict(_) => format!("{raw:?}"),
        }
    }

    /// `Ok(None)` means that the text states nothing, as if the variable were unset.
    pub(crate) fn parse(self, raw: &OsStr) -> Result<Option<Value>, Rejected> {
        // Trimming also forgives the carriage return that a CRLF env file leaves behind.
        let text = raw.to_str().map(str::trim).ok_or(Rejected);
        if matches!(text, Ok("")) && !matches!(self, Self::Strict(_)) {
            return Ok(None);
        }
        Ok(Some(match self {
            Self::Strict(strict) => return strict.parse(raw.to_string_lossy().trim_end_matches('\r')),
            Self::Switch => Value::Switch(reads_as(text?).ok_or(Rejected)?),
            Self::OneOf(words) => Value::Text(find(words, text?)?.into()),
            // A path needn't be Unicode, and its spaces are its own.
            Self::Path => {
                Value::Path(raw.to_str().map_or(raw, |path| path.trim_end_matches('\r').as_ref()).into())
            }
            Self::Url => Value::Url(Url::new(url(text?)?)),
            Self::Proxy => Value::Url(Url::new(text?)),
            Self::Hosts => Value::Text(text?.into()),
            Self::Secret => Value::Secret(Secret::new(text?)),
            Self::Keys => Value::Secret(Secret::new(raw.to_string_lossy().trim_end_matches('\r'))),
        }))
    }
}

/// Whether a person would take the text for on or for off.
pub(crate) fn reads_as(text: &str) -> Option<bool> {
    find(&ON, text).map(|_| true).or_else(|_| find(&OFF, text).map(|_| false)).ok()
}

fn find(words: &[&'static str], text: &str) -> Result<&'static str, Rejected> {
    words.iter().copied().find(|word| word.eq_ignore_ascii_case(text)).ok_or(Rejected)
}

fn url(text: &str) -> Result<&str, Rejected> {
    let url = text.trim_end_matches('/');
    let (scheme, _) = url.split_once("://").ok_or(Rejected)?;
    find(&["http", "https"], scheme).map(|_| url)
}

pub(crate) fn code_list(words: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(words.into_iter().map(|word| format!("`{word}`"))).join(", ")
}
