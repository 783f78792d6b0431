//! The ways a variable's text is read. Each one also says what it accepts, so the two can't drift.

use std::ffi::OsStr;
use std::path::PathBuf;

use crate::markdown::code_list;
use crate::secret::{HIDDEN, Secret};
use crate::strict::Strict;
use crate::url::Url;
use crate::value::{Rejected, Value};

const ON: [&str; 4] = ["1", "true", "on", "yes"];
const OFF: [&str; 4] = ["0", "false", "off", "no"];

/// How a variable's text is read. Except for [`Parser::Strict`], an empty value counts as unset, and the case and
/// the surrounding space of a word are ignored.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Parser {
    /// On or off. `unset` is the default, or `None` where the choice is made later.
    Switch {
        unset: Option<bool>,
    },
    /// One of these words. `unset` is as for a switch.
    OneOf {
        words: &'static [&'static str],
        unset: Option<&'static str>,
    },
    Path,
    Url,
    /// Any text. The download that needs it judges it, and does not go round a proxy that is misspelt.
    Proxy,
    Hosts,
    Secret,
    /// A secret that is never rejected: a server that ignored its key would be open to everyone.
    Keys,
    /// The value of a flag, which its command judges.
    Flag,
    /// The values of a flag that may be repeated, separated by commas.
    FlagList,
    /// A flag's port. Kubernetes gives every pod `NAME_PORT=tcp://ADDRESS` for each service, which counts as unset.
    Port,
    Strict(Strict),
}

impl Parser {
    /// What the parser accepts, as Markdown.
    pub(crate) fn values(self) -> String {
        match self {
            Self::Switch { .. } => format!("{}; {}", code_list(ON), code_list(OFF)),
            Self::OneOf { words, .. } => code_list(words),
            Self::Path => "a path".into(),
            Self::Url => "an `http://` or `https://` address".into(),
            Self::Proxy => "an `http://`, `https://`, `socks5://` or `socks5h://` address".into(),
            Self::Hosts => "host names separated by commas, or `*`".into(),
            Self::Secret => "a token".into(),
            Self::Keys => "keys separated by commas".into(),
            Self::Flag | Self::Port => "as for the flag".into(),
            Self::FlagList => "as for the flag, separated by commas".into(),
            Self::Strict(strict) => strict.values(),
        }
    }

    /// What an unset variable means, where the parser knows.
    pub(crate) fn unset(self) -> Option<Value> {
        match self {
            Self::Switch { unset } => unset.map(Value::Switch),
            Self::OneOf { unset, .. } => unset.map(|word| Value::Text(word.into())),
            Self::Strict(strict) => strict.unset(),
            _ => None,
        }
    }

    /// The text as a warning may quote it.
    pub(crate) fn quote(self, raw: &OsStr) -> String {
        match self {
            Self::Secret | Self::Keys => HIDDEN.into(),
            Self::Url | Self::Proxy => format!("{:?}", Url::new(raw.to_string_lossy())),
            Self::Switch { .. }
            | Self::OneOf { .. }
            | Self::Path
            | Self::Hosts
            | Self::Strict(_)
            | Self::Flag
            | Self::FlagList
            | Self::Port => {
                format!("{raw:?}")
            }
        }
    }

    /// `Ok(None)` means that the text states nothing, as if the variable were unset.
    pub(crate) fn parse(self, raw: &OsStr) -> Result<Option<Value>, Rejected> {
        // Trimming also forgives the carriage return that a CRLF env file leaves behind.
        let text = raw.to_str().map(str::trim).ok_or(Rejected);
        if matches!(text, Ok("")) && !matches!(self, Self::Strict(_)) {
            return Ok(None);
        }
        let value = match self {
            Self::Strict(strict) => return strict.parse(raw.to_string_lossy().trim_end_matches('\r')),
            Self::Switch { .. } => Value::Switch(reads_as(text?).ok_or(Rejected)?),
            Self::OneOf { words, .. } => Value::Text(find(words, text?).ok_or(Rejected)?.into()),
            Self::Path => Value::Path(path(raw)),
            Self::Url => Value::Url(http_url(text?)?),
            Self::Proxy => Value::Url(Url::new(text?)),
            Self::Port if text.as_ref().is_ok_and(|text| text.starts_with("tcp://")) => return Ok(None),
            Self::Hosts | Self::Flag | Self::FlagList | Self::Port => Value::Text(text?.into()),
            Self::Secret => Value::Secret(Secret::new(text?)),
            Self::Keys => Value::Secret(Secret::new(raw.to_string_lossy().trim_end_matches('\r'))),
        };
        Ok(Some(value))
    }
}

/// Whether a person would take the text for on or for off.
pub(crate) fn reads_as(text: &str) -> Option<bool> {
    if find(&ON, text).is_some() {
        Some(true)
    } else if find(&OFF, text).is_some() {
        Some(false)
    } else {
        None
    }
}

fn find(words: &[&'static str], text: &str) -> Option<&'static str> {
    words.iter().copied().find(|word| word.eq_ignore_ascii_case(text))
}

/// A path needn't be Unicode, and its spaces are its own.
fn path(raw: &OsStr) -> PathBuf {
    match raw.to_str() {
        Some(text) => text.trim_end_matches('\r').into(),
        None => raw.into(),
    }
}

fn http_url(text: &str) -> Result<Url, Rejected> {
    let url = text.trim_end_matches('/');
    let (scheme, _) = url.split_once("://").ok_or(Rejected)?;
    find(&["http", "https"], scheme).ok_or(Rejected)?;
    Ok(Url::new(url))
}
