//! The ways in which model families write tool calls. Each file describes one: how to know it from a
//! template, how to read it, and the grammar that forces it.

mod deepseek;
mod glm;
mod granite;
pub(crate) mod harmony;
mod hermes;
pub(crate) mod json;
mod llama3;
mod mistral;
mod qwen_xml;

use std::cmp::Ordering;

use crate::grammar::Lark;
use crate::tool::{Tool, ToolCall};

/// The most particular signs come first.
static ALL: [&Dialect; 10] = [
    &harmony::HARMONY,
    &qwen_xml::QWEN_XML,
    &glm::GLM,
    &deepseek::FENCED,
    &deepseek::PLAIN,
    &mistral::NAMED,
    &mistral::LIST,
    &hermes::HERMES,
    &granite::GRANITE,
    &llama3::LLAMA3,
];

/// The one that is taught, in the system turn, to a model whose own is unknown.
pub(crate) static FALLBACK: &Dialect = &hermes::HERMES;

/// The calls at the start of a block, and the text after them.
pub(crate) type Parsed<'a> = Option<(Vec<ToolCall>, &'a str)>;

/// How far into a call the text of a block has come.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Place {
    /// Before the arguments.
    Head,
    Between,
    /// Inside a value that this byte opened, where a closer is only text.
    Value(u8),
}

impl Place {
    /// For a dialect that puts each value between two tags.
    fn after_tags(self, text: &str, open: &str, close: &str) -> Self {
        match text.rfind(open).cmp(&text.rfind(close)) {
            Ordering::Greater => Self::Value(b'<'),
            Ordering::Less => Self::Between,
            Ordering::Equal => self,
        }
    }
}

pub(crate) struct Dialect {
    pub(crate) name: &'static str,
    /// A template speaks the dialect if all of these are in its source or in what it renders.
    signs: &'static [&'static str],
    /// The reply is a series of messages with headers, not text with blocks of calls in it.
    pub(crate) channels: bool,
    /// Each starts a block. The first also ends a block that was left open.
    pub(crate) openers: &'static [&'static str],
    pub(crate) closers: &'static [&'static str],
    /// Markup around the blocks, which is dropped.
    pub(crate) wrappers: &'static [&'static str],
    /// Where a block stands after more of its text, which is cut only just before a closer.
    pub(crate) advance: fn(Place, &str) -> Place,
    /// Reads a block, given its opener.
    pub(crate) parse: for<'a> fn(&str, &'a str, &[Tool]) -> Parsed<'a>,
    /// Writes calls as the model would, for templates that cannot replay them.
    pub(crate) write: Option<fn(&[ToolCall]) -> String>,
    /// What a forced call begins with; empty if nothing marks a call off from text.
    pub(crate) lead: &'static str,
    /// The grammar for what follows `lead`: one call or, if the flag is set, several.
    pub(crate) grammar: fn(&mut Lark, &[Tool], bool) -> String,
}

/// What most dialects have in common.
const JSON: Dialect = Dialect {
    name: "",
    signs: &[],
    channels: false,
    openers: &[],
    closers: &[],
    wrappers: &[],
    advance: crate::loose_json::advance,
    parse: |_, block, _| json::calls(block),
    write: None,
    lead: "",
    grammar: |lark, tools, _| json::grammar(lark, tools, "arguments"),
};

impl Dialect {
    pub(crate) fn candidates(evidence: &str) -> impl Iterator<Item = &'static Self> {
        ALL.into_iter().filter(|dialect| dialect.signs.iter().all(|sign| evidence.contains(sign)))
    }

    /// Every fixed piece of text that the dialect's reader looks for.
    pub(crate) fn markup(&self) -> impl Iterator<Item = &'static str> {
        let own = [self.signs, self.openers, self.closers, self.wrappers].into_iter().flatten().copied();
        own.chain(harmony::MARKUP.into_iter().filter(|_| self.channels)).chain([mistral::CALL_ID])
    }
}
