//! A model's name on the hub.

use std::fmt;
use std::str::FromStr;

use anyhow::{Error, Result, ensure};
use celer_env_config::Url;

const HUB_HOSTS: [&str; 3] = ["hf.co", "huggingface.co", "www.huggingface.co"];

/// `owner/name[:TYPE][@revision]`. Every part is safe to use in a path and in a URL.
#[derive(Clone, Debug)]
pub(crate) struct Repo {
    /// `owner/name`.
    pub(crate) id: String,
    /// A part of the name of one of its GGUF files, such as `Q4_K_M`.
    pub(crate) tag: Option<String>,
    /// A branch, a tag or a commit.
    pub(crate) revision: Option<String>,
}

impl Repo {
    pub(crate) fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }
}

/// Whether a name from a user or a server can be one step of a path, with nothing to escape.
pub(crate) fn is_plain(part: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.' | '+');
    (1..=200).contains(&part.len()) && !part.starts_with('.') && part.chars().all(allowed)
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

/// What a user gave as a model, for a message. An address that was pasted may hold a token.
pub(crate) fn quote(model: &str) -> String {
    if model.contains("://") { format!("{:?}", Url::new(model)) } else { format!("{model:?}") }
}

/// The name in an address on the hub, with or without its scheme: that of a model's page, of a revision's files or of
/// a GGUF file.
fn from_address(text: &str) -> Option<String> {
    let address = text.strip_prefix("https://").or(text.strip_prefix("http://")).unwrap_or(text);
    let (host, path) = address.split(['?', '#']).next()?.split_once('/')?;
    HUB_HOSTS.iter().find(|known| host.eq_ignore_ascii_case(known))?;
    let path = path.trim_end_matches('/');
    let (id, file, revision) = match Vec::from_iter(path.split('/'))[..] {
        [owner, name, "tree", revision] => (format!("{owner}/{name}"), None, revision),
        [owner, name, "blob" | "resolve", revision, .., file] if file.ends_with(".gguf") => {
            (format!("{owner}/{name}"), Some(file), revision)
        }
        _ => return Some(path.into()),
    };
    let revision = (revision != "main").then(|| revision.into());
    Some(Repo { id, tag: file.map(str::to_owned), revision }.to_string())
}

impl FromStr for Repo {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The shell may have completed a name with a slash.
        let name = from_address(text).unwrap_or_else(|| text.trim_end_matches('/').into());
        // The type and the revision may come in either order.
        let marked = |mark, other| name.split_once(mark).and_then(|(_, rest)| rest.split(other).next());
        let (tag, revision) = (marked(':', '@'), marked('@', ':'));
        let id = name.split([':', '@']).next().unwrap_or_default();
        // The cache's folder names use "--" for the slash, so with these, two names could share a folder.
        let valid = id.split('/').count() == 2
            && !["--", "-/", "/-"].iter().any(|dashes| id.contains(dashes))
            && [':', '@'].iter().all(|&mark| name.matches(mark).count() <= 1)
            && id
                .split('/')
                .chain(tag)
                .chain(revision.iter().flat_map(|revision| revision.split('/')))
                .all(is_plain);
        ensure!(valid, "{} is not a Hugging Face name like owner/name or owner/name@revision", quote(text));
        Ok(Self { id: id.to_owned(), tag: tag.map(str::to_owned), revision: revision.map(str::to_owned) })
    }
}

impl fmt::Display for Repo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        if let Some(revision) = &self.revision {
            write!(f, "@{revision}")?;
        }
        Ok(())
    }
}
