//! DeepSeek: each call sits between its own tokens. V3 and R1 write `function`, the name and a fenced block
//! of JSON; V3.1 writes only the name and the JSON.

use super::{Dialect, JSON, Parsed, json};
use crate::grammar::Lark;
use crate::tool::{Tool, ToolCall};

const OPEN_ALL: &str = "<｜tool▁calls▁begin｜>";
const CLOSE_ALL: &str = "<｜tool▁calls▁end｜>";
const OPEN: &str = "<｜tool▁call▁begin｜>";
const CLOSE: &str = "<｜tool▁call▁end｜>";
const SEPARATOR: &str = "<｜tool▁sep｜>";
const FENCE: &str = "```json";

const SHARED: Dialect = Dialect {
    openers: &[OPEN],
    closers: &[CLOSE],
    wrappers: &[OPEN_ALL, CLOSE_ALL],
    parse,
    lead: OPEN_ALL,
    ..JSON
};

pub(super) static FENCED: Dialect = Dialect {
    name: "deepseek-v3",
    signs: &[SEPARATOR, FENCE],
    write: Some(|calls| Form::FENCED.write(calls)),
    grammar: |lark, tools, several| Form::FENCED.grammar(lark, tools, several),
    ..SHARED
};

pub(super) static PLAIN: Dialect = Dialect {
    name: "deepseek-v3.1",
    signs: &[SEPARATOR],
    write: Some(|calls| Form::PLAIN.write(calls)),
    grammar: |lark, tools, several| Form::PLAIN.grammar(lark, tools, several),
    ..SHARED
};

/// The text before a call's arguments, after them, and between two calls.
struct Form {
    head: fn(&str) -> String,
    tail: &'static str,
    between: &'static str,
}

impl Form {
    const FENCED: Self = Self {
        head: |name| format!("{OPEN}function{SEPARATOR}{name}\n{FENCE}\n"),
        tail: "\n```",
        between: "\n",
    };
    const PLAIN: Self = Self { head: |name| format!("{OPEN}{name}{SEPARATOR}"), tail: "", between: "" };

    fn write(&self, calls: &[ToolCall]) -> String {
        let write = |call: &ToolCall| [&(self.head)(&call.name), &call.arguments, self.tail, CLOSE].concat();
        [OPEN_ALL, &calls.iter().map(write).collect::<Vec<_>>().join(self.between), CLOSE_ALL].concat()
    }

    fn grammar(&self, lark: &mut Lark, tools: &[Tool], several: bool) -> String {
        let call = lark.any_call(tools, self.head, &[self.tail, CLOSE].concat());
        format!("{} {}", lark.series(&call, self.between, several), lark.text(CLOSE_ALL))
    }
}

fn parse<'a>(_: &str, block: &'a str, _: &[Tool]) -> Parsed<'a> {
    let (head, tail) = block.split_once(SEPARATOR)?;
    let fenced = tail.split_once(FENCE).filter(|_| head.trim() == "function");
    let (name, arguments) =
        fenced.map_or((head, tail), |(name, code)| (name, code.trim_end().trim_end_matches('`')));
    json::named_call(name, arguments).map(|(call, _)| (vec![call], ""))
}
