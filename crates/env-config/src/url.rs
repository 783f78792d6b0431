//! An address that may hold a password.

use std::fmt;

use crate::secret::HIDDEN;

/// An address. It prints without its user name, password and query, any of which may be a credential.
#[derive(Clone, PartialEq, Eq)]
pub struct Url(String);

impl Url {
    pub fn new(url: impl Into<String>) -> Self {
        Self(url.into())
    }

    /// The whole address, for the request that needs it.
    pub fn expose(&self) -> &str {
        &self.0
    }
}

/// No URL parser is used, because an address that is malformed must keep its secret too: people leave out the
/// scheme, and write a password's `/`, `#` and `@` unescaped.
impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rest = self.0.as_str();
        if let Some((scheme, after)) = rest.split_once("://")
            && scheme.chars().all(|c| c.is_ascii_alphanumeric())
        {
            write!(f, "{scheme}://")?;
            rest = after;
        }
        let query_start = rest.find('?');
        if let Some(at) = rest.rfind('@') {
            f.write_str(HIDDEN)?;
            // Either the password has a `?` or the query has an `@`, so no part is safe to show.
            if query_start.is_some_and(|start| start < at) {
                return Ok(());
            }
            rest = &rest[at..];
        }
        match rest.split_once('?') {
            Some((place, _)) => write!(f, "{place}?{HIDDEN}"),
            None => f.write_str(rest),
        }
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.to_string(), f)
    }
}
