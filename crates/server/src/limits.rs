//! What one request may ask for. `docs/limits.md` lists these.

use std::time::Duration;

pub(crate) const BODY_BYTES: usize = 8 << 20;
/// For a model that can see. It holds the largest picture in base64.
pub(crate) const BODY_BYTES_WITH_PICTURES: usize = 64 << 20;
/// Time to send a body.
pub(crate) const BODY_TIME: Duration = Duration::from_secs(120);
/// Time to send the headers. It also closes an idle connection, later than clients' pools give one up.
pub(crate) const HEADER_TIME: Duration = Duration::from_secs(120);
/// A request's line and headers. It is also the most that a connection buffers in either direction.
pub(crate) const HEADER_BYTES: usize = 64 << 10;
/// Replies to one request: `n` times its prompts.
pub(crate) const CHOICES: usize = 128;
/// Inputs to embed, or documents to rerank.
pub(crate) const TEXTS: usize = 2048;
pub(crate) const MESSAGES: usize = 10_000;
pub(crate) const TOOLS: usize = 1024;
/// As for the whole name of a tool.
pub(crate) const NAMESPACE_BYTES: usize = 256;
pub(crate) const STOP_STRINGS: usize = 64;
pub(crate) const STOP_TOKENS: usize = 256;
pub(crate) const STOP_BYTES: usize = 1024;
pub(crate) const TOP_LOGPROBS: usize = 20;
pub(crate) const LOGIT_BIASES: usize = 4096;
/// A reply's schema, or one tool's, as compact JSON.
pub(crate) const SCHEMA_BYTES: usize = 128 << 10;
/// What one request may take from the stored responses, in bodies of the largest size.
pub(crate) const REFERENCED_BODIES: usize = 2;
