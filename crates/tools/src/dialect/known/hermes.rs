//! Hermes: `<tool_call>{"name": …, "arguments": …}</tool_call>`.
//!
//! Templates that speak it mostly show it, so it is not registered. It is what a model with no syntax of its own
//! is taught, since most have met it in training.

use super::Known;
use crate::dialect::{Envelope, Syntax};

pub(in crate::dialect) static HERMES: Known = Known {
    name: "hermes",
    signs: &["<tool_call>", "</tool_call>"],
    syntaxes: || {
        let call = Syntax::enveloped("<tool_call>\n", Envelope::new("name", "arguments"), "\n</tool_call>");
        vec![call.within("", "\n", "")]
    },
    frame: None,
};
