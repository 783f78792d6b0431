//! Mistral: `[TOOL_CALLS][{"name": …, "arguments": …}]`, and from Small 3.2 on `[TOOL_CALLS]name[ARGS]{…}`.

use super::{Dialect, JSON, Parsed, json};
use crate::tool::Tool;

const OPEN: &str = "[TOOL_CALLS]";
const ARGS: &str = "[ARGS]";
/// Some models write an id of their own between the name and the arguments.
pub(super) const CALL_ID: &str = "[CALL_ID]";

pub(super) static LIST: Dialect = Dialect {
    name: "mistral-list",
    signs: &[OPEN],
    openers: &[OPEN],
    lead: OPEN,
    grammar: json::list_grammar,
    ..JSON
};

pub(super) static NAMED: Dialect = Dialect {
    name: "mistral",
    signs: &[OPEN, ARGS],
    openers: &[OPEN],
    parse,
    lead: OPEN,
    grammar: |lark, tools, several| {
        let id = format!("({} /[a-zA-Z0-9]{{9}}/)?", lark.text(CALL_ID));
        let call = lark.any(tools, |lark, tool| {
            format!("{} {id} {} {}", lark.text(&tool.name), lark.text(ARGS), lark.arguments(tool))
        });
        lark.series(&call, OPEN, several)
    },
    ..JSON
};

fn parse<'a>(_: &str, block: &'a str, _: &[Tool]) -> Parsed<'a> {
    json::calls(block).or_else(|| {
        let (head, arguments) = block.split_once(ARGS)?;
        json::named_call(head.split(CALL_ID).next()?, arguments).map(|(call, rest)| (vec![call], rest))
    })
}
