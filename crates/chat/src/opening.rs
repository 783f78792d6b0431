//! How much of the model's turn a prompt already holds: an opened reasoning, or a client's prefill.

use celer_tools::{Frame, Thinking};

pub(crate) struct Opening {
    /// The turn so far, for the reader to start from.
    pub(crate) text: String,
    pub(crate) thinking: Thinking,
    /// The part of it that is the answer.
    pub(crate) answer_start: String,
}

impl Opening {
    /// `open_invitation` is how the template ends a prompt when it opens the reasoning itself.
    pub(crate) fn of(prompt: &str, prefill: Option<&str>, frame: &Frame, open_invitation: &str) -> Self {
        let open = frame.reasoning_open.as_str();
        let close = frame.reasoning_close.as_str();
        let prefill = prefill.unwrap_or_default();
        // Templates trim a message, and rewrite the reasoning in it.
        let prefill = if prompt.ends_with(prefill) { prefill } else { prefill.trim() };
        let before = prompt.strip_suffix(prefill).unwrap_or_default().trim_end();
        let is_opened = before.ends_with(open) || before.ends_with(open_invitation);

        let opens = is_opened || prefill.trim_start().starts_with(open);
        let (thinking, answer_start) = match prefill.rsplit_once(close) {
            Some((_, answer)) => (Thinking::Never, answer),
            None if opens => (Thinking::Open, ""),
            None if frame.reasons && prefill.trim().is_empty() && !before.ends_with(close) => {
                (Thinking::Optional, "")
            }
            None => (Thinking::Never, prefill),
        };
        let starts_inside = is_opened || (!opens && prefill.contains(close));
        let text = if starts_inside { [open, prefill].concat() } else { prefill.to_owned() };
        Self { text, thinking, answer_start: answer_start.trim_start().to_owned() }
    }
}
