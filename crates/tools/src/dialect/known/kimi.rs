//! Kimi K2, some of whose templates can't show a call inside transformers' sandbox.

use super::Known;
use crate::dialect::{NAME, Syntax};

const OPEN: &str = "<|tool_calls_section_begin|>";

inventory::submit! {
    Known { name: "kimi-k2", signs: &[OPEN], syntaxes, frame: None }
}

fn syntaxes() -> Vec<Syntax> {
    let head = format!("<|tool_call_begin|>functions.{NAME}:0<|tool_call_argument_begin|>");
    vec![Syntax::new(&head, "<|tool_call_end|>").within(OPEN, "", "<|tool_calls_section_end|>")]
}
