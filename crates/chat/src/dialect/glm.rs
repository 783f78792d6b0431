//! GLM 4.5 and later: `<tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value></tool_call>`.

use super::{Dialect, JSON, Parsed};
use crate::tool::{Tool, is_name, typed_call};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const KEY: &str = "<arg_key>";
const END_KEY: &str = "</arg_key>";
const VALUE: &str = "<arg_value>";
const END_VALUE: &str = "</arg_value>";

pub(super) static GLM: Dialect = Dialect {
    name: "glm",
    signs: &[OPEN, KEY, END_KEY, VALUE, END_VALUE],
    openers: &[OPEN],
    closers: &[CLOSE],
    advance: |place, text| place.after_tags(text, VALUE, END_VALUE),
    parse,
    lead: OPEN,
    grammar: |lark, tools, several| {
        let call = lark.any(tools, |lark, tool| {
            let fields = lark.fields(tool, |key| format!("{KEY}{key}{END_KEY}\n{VALUE}"), "", END_VALUE);
            format!("{} {fields} {}", lark.text(&format!("{}\n", tool.name)), lark.text(CLOSE))
        });
        lark.series(&call, "\n<tool_call>", several)
    },
    ..JSON
};

fn parse<'a>(_: &str, block: &'a str, tools: &[Tool]) -> Parsed<'a> {
    let (name, mut rest) = block.split_at(block.find(KEY).unwrap_or(block.len()));
    let mut texts = Vec::new();
    while let Some(field) = rest.trim_start().strip_prefix(KEY) {
        let (key, after) = field.split_once(END_KEY)?;
        let (value, after) = after.trim_start().strip_prefix(VALUE)?.split_once(END_VALUE)?;
        texts.push((key.trim(), value));
        rest = after;
    }
    is_name(name.trim()).then(|| (vec![typed_call(name.trim(), &texts, tools)], rest))
}
