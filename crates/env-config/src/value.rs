//! What a variable parses to.

use std::fmt;
use std::path::PathBuf;

use serde::{Serialize, Serializer};

use crate::secret::{HIDDEN, Secret};
use crate::url::Url;

/// A parsed value. In JSON a switch is a boolean, a number is one, and everything else is its printed form.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    Switch(bool),
    Number(u64),
    Text(String),
    Path(PathBuf),
    Url(Url),
    Secret(Secret),
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Switch(on) => f.write_str(if *on { "on" } else { "off" }),
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => f.write_str(text),
            Self::Path(path) => path.display().fmt(f),
            Self::Url(url) => url.fmt(f),
            Self::Secret(_) => f.write_str(HIDDEN),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Switch(on) => serializer.serialize_bool(*on),
            Self::Number(number) => serializer.serialize_u64(*number),
            other => serializer.collect_str(other),
        }
    }
}

/// The text is not among the values that a parser accepts.
pub(crate) struct Rejected;
