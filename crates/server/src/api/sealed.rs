//! Reasoning in a form that a client sends back without reading it. It is opaque to the client, but no secret.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

/// Tells ours from what another provider signed, which a client may also send.
const MARK: &str = "celer:";

pub(super) fn seal(reasoning: &str) -> String {
    BASE64_STANDARD.encode([MARK, reasoning].concat())
}

pub(super) fn open(sealed: &str) -> Option<String> {
    let text = String::from_utf8(BASE64_STANDARD.decode(sealed).ok()?).ok()?;
    text.strip_prefix(MARK).map(str::to_owned)
}
