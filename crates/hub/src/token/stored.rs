//! The `stored_tokens` file of `hf auth login`, which has a section for each token:
//!
//! ```ini
//! [oauth-alice]
//! hf_token = hf_oauth_…
//! refresh_token = …
//! expires_at = 1798761600
//! ```
//!
//! It is edited by lines, so that the user's other tokens, whose names may be any text, stay as Python wrote them.

use std::io::{self, ErrorKind};
use std::path::Path;

use celer_env_config::Secret;

/// The fields of one section. Only a token from a browser login has the last two.
pub(super) struct StoredToken {
    pub(super) token: Secret,
    pub(super) refresh_token: Option<Secret>,
    /// In seconds since 1970.
    pub(super) expires_at: Option<u64>,
}

pub(super) struct StoredTokens {
    sections: Vec<Section>,
}

#[derive(Default)]
struct Section {
    /// The line with the name in brackets. It is empty for what comes before the first.
    header: String,
    body: String,
}

impl StoredTokens {
    pub(super) fn read(path: &Path) -> io::Result<Self> {
        let text = match std::fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            text => text?,
        };
        let (mut sections, mut current) = (Vec::new(), Section::default());
        for line in text.split_inclusive('\n') {
            if line.starts_with('[') {
                sections.push(current);
                current = Section { header: line.into(), body: String::new() };
            } else {
                current.body.push_str(line);
            }
        }
        sections.push(current);
        Ok(Self { sections })
    }

    /// The header of the section that holds this token.
    pub(super) fn header_of(&self, token: &Secret) -> Option<&str> {
        let holds = |section: &&Section| section.field("hf_token") == Some(token.expose());
        Some(&self.sections.iter().find(holds)?.header)
    }

    pub(super) fn get(&self, header: &str) -> Option<StoredToken> {
        let section = self.sections.iter().find(|section| section.header == header)?;
        Some(StoredToken {
            token: Secret::new(section.field("hf_token")?),
            refresh_token: section.field("refresh_token").map(Secret::new),
            expires_at: section.field("expires_at").and_then(|time| time.parse().ok()),
        })
    }

    /// The file's text, with new fields in one section.
    pub(super) fn text_with(&self, header: &str, stored: &StoredToken) -> String {
        let mut body = format!("hf_token = {}\n", stored.token.expose());
        body.extend(stored.refresh_token.iter().map(|token| format!("refresh_token = {}\n", token.expose())));
        body.extend(stored.expires_at.map(|time| format!("expires_at = {time}\n")));
        body.push('\n');
        let mut text = String::new();
        for section in &self.sections {
            text.push_str(&section.header);
            text.push_str(if section.header == header { &body } else { &section.body });
        }
        text
    }
}

impl Section {
    fn field(&self, name: &str) -> Option<&str> {
        let mut fields = self.body.lines().filter_map(|line| line.split_once(['=', ':']));
        fields.find(|(key, _)| key.trim().eq_ignore_ascii_case(name)).map(|(_, value)| value.trim())
    }
}
