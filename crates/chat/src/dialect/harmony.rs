//! gpt-oss: a reply is a series of messages, each with a header that names its channel and its recipient.
//!
//! `<|channel|>analysis<|message|>…<|end|><|start|>assistant<|channel|>final<|message|>…<|return|>`

use super::{Dialect, JSON, json};
use crate::grammar::Lark;
use crate::reply::Output;
use crate::scan::{Scan, scan};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const CONSTRAIN: &str = "<|constrain|>";
/// What opens and closes the reasoning.
pub(crate) const REASONING: (&str, &str) = ("<|channel|>analysis<|message|>", END);
/// The last two belong to the next header, and end a message that was left open.
const ENDERS: [&str; 5] = [END, "<|call|>", "<|return|>", START, CHANNEL];
pub(super) const MARKUP: [&str; 7] = [START, CHANNEL, MESSAGE, END, CONSTRAIN, ENDERS[1], ENDERS[2]];

pub(super) static HARMONY: Dialect = Dialect {
    name: "harmony",
    signs: &[START, CHANNEL, MESSAGE],
    channels: true,
    // A call ends the turn, so there is never a second.
    grammar: |lark, tools, _| {
        lark.any_call(
            tools,
            |name| format!("{CHANNEL}commentary to=functions.{name} {CONSTRAIN}json{MESSAGE}"),
            "",
        )
    },
    ..JSON
};

/// The grammar of the reasoning that may come first, and of the header of an answer.
pub(crate) fn frame(lark: &mut Lark) -> (String, String) {
    let (header, thought) = (lark.text(REASONING.0), lark.until_avoiding(END, &ENDERS));
    (
        format!("({header} {thought} {})?", lark.text("<|start|>assistant")),
        lark.text("<|channel|>final<|message|>"),
    )
}

/// The part of the reply that is being read.
#[derive(Clone)]
pub(crate) enum Reader {
    /// It does not end before `searched`.
    Header {
        searched: usize,
    },
    Reasoning,
    Content,
    Call {
        name: String,
        arguments: String,
    },
}

impl Reader {
    const HEADER: Self = Self::Header { searched: 0 };

    pub(crate) fn after(prompt: &str) -> Self {
        if prompt.ends_with("<|start|>assistant") { Self::HEADER } else { Self::Content }
    }

    /// Reads what it can from the front of `text`, and says whether to go on.
    pub(crate) fn step(&mut self, text: &mut String, last: bool, out: &mut Output) -> bool {
        if let Self::Header { searched } = self {
            let Some(end) = text[*searched..].find(MESSAGE).map(|at| *searched + at) else {
                *searched = text.floor_char_boundary(text.len().saturating_sub(MESSAGE.len()));
                // With no markup at all, the model has simply answered.
                if last && !text.contains("<|") {
                    out.content(text);
                }
                return false;
            };
            *self = Self::from_header(&text[..end]);
            text.drain(..end + MESSAGE.len());
        }
        let (end, ender) = match scan(text, &ENDERS) {
            Scan::Found { at, marker } => (at, Some(ENDERS[marker])),
            Scan::Clear(end) => (if last { text.len() } else { end }, None),
        };
        match self {
            Self::Reasoning => out.reasoning(&text[..end]),
            Self::Call { arguments, .. } => arguments.push_str(&text[..end]),
            _ => out.content(&text[..end]),
        }
        text.drain(..end + ender.filter(|&ender| ender != START && ender != CHANNEL).map_or(0, str::len));
        if ender.is_some() || last {
            match std::mem::replace(self, Self::HEADER) {
                Self::Call { name, arguments } => {
                    out.calls(json::named_call(&name, &arguments).map(|(call, _)| call))
                }
                _ => out.end_message(),
            }
        }
        ender.is_some()
    }

    fn from_header(header: &str) -> Self {
        let word_after =
            |mark| header.split_once(mark)?.1.split(|c: char| c.is_whitespace() || c == '<').next();
        match word_after("to=").map(|recipient| recipient.trim_start_matches("functions.")) {
            Some(name) if crate::tool::is_name(name) && name != "assistant" => {
                Self::Call { name: name.to_owned(), arguments: String::new() }
            }
            _ if word_after(CHANNEL) == Some("analysis") => Self::Reasoning,
            _ => Self::Content,
        }
    }
}
