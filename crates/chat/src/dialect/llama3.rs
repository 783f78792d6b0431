//! Llama 3: the whole reply is one `{"name": …, "parameters": …}`, sometimes after `<|python_tag|>`.

use super::{Dialect, JSON, json};

pub(super) static LLAMA3: Dialect = Dialect {
    name: "llama3",
    signs: &["<|start_header_id|>", "ipython"],
    openers: &["<|python_tag|>"],
    grammar: |lark, tools, _| json::grammar(lark, tools, "parameters"),
    ..JSON
};
