//! Qwen3-Coder and Qwen 3.5: `<tool_call><function=name><parameter=key>value</parameter></function></tool_call>`.

use super::{Dialect, JSON, Parsed, json};
use crate::tool::{Tool, is_name, typed_call};

const OPEN: &str = "<tool_call>";
const CLOSE: &str = "</tool_call>";
const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";

pub(super) static QWEN_XML: Dialect = Dialect {
    name: "qwen-xml",
    signs: &[OPEN, FUNCTION, PARAMETER],
    // Models leave the outer tag out at times.
    openers: &[OPEN, FUNCTION],
    closers: &[END_FUNCTION, CLOSE],
    wrappers: &[CLOSE],
    advance: |place, text| place.after_tags(text, PARAMETER, END_PARAMETER),
    parse,
    lead: OPEN,
    grammar: |lark, tools, several| {
        let call = lark.any(tools, |lark, tool| {
            let fields = lark.fields(tool, |key| format!("{PARAMETER}{key}>\n"), "\n", END_PARAMETER);
            let head = lark.text(&format!("\n{FUNCTION}{}>\n", tool.name));
            format!("{head} {fields} {}", lark.text("</function>\n</tool_call>"))
        });
        lark.series(&call, "\n<tool_call>", several)
    },
    ..JSON
};

fn parse<'a>(opener: &str, block: &'a str, tools: &[Tool]) -> Parsed<'a> {
    let function = if opener == FUNCTION { Some(block) } else { block.trim_start().strip_prefix(FUNCTION) };
    let Some(function) = function else { return json::calls(block) };
    let (name, mut rest) = function.split_once('>').filter(|(name, _)| is_name(name))?;
    let (mut texts, mut any_closed) = (Vec::new(), true);
    while let Some(field) = rest.trim_start().strip_prefix(PARAMETER) {
        let (key, after) = field.split_once('>')?;
        // A value whose closing tag is missing runs to the next tag. With none, the reply was cut short.
        let unclosed = || Some(after.split_at(after.find(PARAMETER).or_else(|| after.find(END_FUNCTION))?));
        let closed = any_closed.then(|| after.split_once(END_PARAMETER)).flatten();
        any_closed = closed.is_some();
        let (value, after) = closed.or_else(unclosed)?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        texts.push((key, value.strip_suffix('\n').unwrap_or(value)));
        rest = after;
    }
    Some((vec![typed_call(name, &texts, tools)], rest.trim_start().trim_start_matches(END_FUNCTION)))
}
