//! Granite 3: `<|tool_call|>[{"name": …, "arguments": …}]`. Granite 3.1 often spells the opener without bars.

use super::{Dialect, JSON, json};

const OPEN: &str = "<|tool_call|>";

pub(super) static GRANITE: Dialect = Dialect {
    name: "granite",
    signs: &["<|start_of_role|>"],
    openers: &[OPEN, "<tool_call>"],
    closers: &["</tool_call>"],
    write: Some(|calls| format!("{OPEN}[{}]", calls.iter().map(json::write).collect::<Vec<_>>().join(", "))),
    lead: OPEN,
    grammar: json::list_grammar,
    ..JSON
};
