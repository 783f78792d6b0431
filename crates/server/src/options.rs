//! How a server is set up.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Error, Result, ensure};
use subtle::ConstantTimeEq;

use crate::ImageHost;

/// Start from [`Options::new`] and set what differs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The model's name in lists and replies. A catalog has names of its own.
    pub name: String,
    /// More names that it answers to. A request for any other `owner/name` gets a 404, and any other label will do.
    pub aliases: Vec<String>,
    /// With any, every route but `/health` needs one of them.
    pub api_keys: Vec<ApiKey>,
    /// Other sites whose pages may call the server.
    pub origins: Vec<Origin>,
    /// The hosts from which pictures may be fetched. With none, a picture must come as a data URL.
    pub image_hosts: Vec<ImageHost>,
    /// Replies that each model runs at once. Load it with as many [`sequences`](celer::LoadOptions::sequences).
    pub parallel: usize,
    /// Replies that may wait beyond those. More are refused.
    pub queue: usize,
    /// The most tokens in a reply, whatever its request allows.
    pub max_tokens: usize,
    /// A stream that has been silent for this long gets a comment, and an event if its API has one for that.
    pub keep_alive: Duration,
    /// A client that sends none of its body, or reads none of its response, for this long is cut off.
    pub stall_timeout: Duration,
    /// The bytes that requests may take beside the model and its cache. By default, 1 GiB for each 64 of `parallel`
    /// and 1 GiB more for a model that can see, or what the process has to spare if that is less.
    pub request_memory: Option<u64>,
    /// How long running requests may go on after the signal to stop.
    pub drain_timeout: Duration,
    /// Ends a reply that keeps repeating itself, if neither its request nor its model's files say how to sample, and
    /// nothing limits its tokens.
    pub stop_loops: bool,
    /// Logs a line for each request as a note. Otherwise that line is for debugging.
    pub log_requests: bool,
}

impl Options {
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            aliases: Vec::new(),
            api_keys: Vec::new(),
            origins: Vec::new(),
            image_hosts: Vec::new(),
            parallel: 64,
            queue: 512,
            max_tokens: usize::MAX,
            keep_alive: Duration::from_secs(2),
            stall_timeout: Duration::from_secs(60),
            request_memory: None,
            drain_timeout: Duration::from_secs(600),
            stop_loops: true,
            log_requests: true,
        }
    }
}

/// A secret that clients send in a header. It is never printed.
#[derive(Clone)]
pub struct ApiKey(String);

impl ApiKey {
    pub(crate) fn is(&self, offered: &str) -> bool {
        self.0.as_bytes().ct_eq(offered.as_bytes()).into()
    }
}

impl FromStr for ApiKey {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let key = text.trim();
        ensure!(!key.is_empty(), "an API key can't be empty");
        ensure!(key.bytes().all(|byte| matches!(byte, b' '..=b'~')), "an API key must be printable ASCII");
        Ok(Self(key.into()))
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}

/// A site, such as `https://chat.example.com`, or `*` for all.
#[derive(Clone, Debug)]
pub struct Origin(String);

impl Origin {
    pub(crate) fn covers(&self, origin: &str) -> bool {
        self.0 == "*" || self.0.eq_ignore_ascii_case(origin)
    }
}

impl FromStr for Origin {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let (scheme, host) = text.split_once("://").unwrap_or_default();
        ensure!(
            text == "*" || !(scheme.is_empty() || host.is_empty() || host.contains(['/', '*'])),
            "write an origin like https://chat.example.com or http://localhost:3000, or * for all"
        );
        // Browsers leave a scheme's own port out.
        let plain = text.strip_suffix(if scheme == "https" { ":443" } else { ":80" });
        Ok(Self(plain.unwrap_or(&text).into()))
    }
}
