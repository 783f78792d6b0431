//! Hermes, Qwen 2.5 and 3, Granite 4 and many more: `<tool_call>{"name": …, "arguments": …}</tool_call>`.

use super::{Dialect, JSON, json};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";

pub(super) static HERMES: Dialect = Dialect {
    name: "hermes",
    signs: &[OPEN, CLOSE],
    openers: &[OPEN],
    closers: &[CLOSE],
    write: Some(|calls| {
        calls
            .iter()
            .map(|call| format!("{OPEN}\n{}\n{CLOSE}", json::write(call)))
            .collect::<Vec<_>>()
            .join("\n")
    }),
    lead: OPEN,
    grammar: |lark, tools, several| {
        let call =
            format!(r#""\n" {} {}"#, json::grammar(lark, tools, "arguments"), lark.text("\n</tool_call>"));
        lark.series(&call, "\n<tool_call>", several)
    },
    ..JSON
};
