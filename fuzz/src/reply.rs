//! A reply as it streams: tokens to text, stop strings, reasoning and tool calls.

use std::sync::LazyLock;

use arbitrary::{Arbitrary, Unstructured};
use celer_chat::ReplyRules;
use celer_text_fixtures::families::{MARKUP, read, tool_request};
use celer_tokenizer::{Detokenizer, StopStrings};
use celer_tools::ReplyParser;

use crate::edit::{edit_text, repeat};
use crate::fixtures::{CHATS, TOKENIZER};

/// A reply in each dialect, one to a line.
const REPLIES: &str = include_str!("../seeds/replies.txt");
const WORDS: &[&str] = &[
    " ",
    "\n",
    "    ",
    "é",
    "🙂",
    "<",
    ">",
    "[",
    "]",
    "{",
    "}",
    "\"",
    "'",
    "\\",
    ",",
    ";",
    ":",
    "None",
    "book",
    "function",
    "```json",
    "analysis",
    " to=functions.book",
    "<function=book>",
    "</function>",
    "<parameter=seats>",
    "</parameter>",
    r#"{"name": "book""#,
    r#""arguments": "#,
];

/// What a model wrote, and the lengths of the pieces that it arrives in.
#[derive(Debug)]
pub struct Reply {
    text: String,
    lengths: [u8; 4],
}

impl Arbitrary<'_> for Reply {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        let words = Vec::from_iter(MARKUP.split(' ').chain(WORDS.iter().copied()));
        let mut text = u.choose(&Vec::from_iter(REPLIES.lines()))?.replace('⏎', "\n");
        let lengths = u.arbitrary()?;
        repeat(u, |u| edit_text(&mut text, &words, u))?;
        Ok(Self { text, lengths })
    }
}

impl Reply {
    /// Every reader gives the same result in pieces as it does for the whole.
    pub fn check(&self) -> bool {
        static PARSERS: LazyLock<Vec<ReplyParser>> = LazyLock::new(|| {
            let prompts = CHATS.iter().flat_map(|chat| {
                [false, true].map(|think| chat.prepare(tool_request(think), &ReplyRules::default()))
            });
            prompts.map(|prompt| prompt.unwrap().parser).collect()
        });
        let pieces = self.pieces();
        let mut has_calls = false;
        for parser in &*PARSERS {
            let whole = read(parser.clone(), [&self.text]);
            assert_eq!(read(parser.clone(), &pieces), whole);
            has_calls |= !whole.calls.is_empty();
        }
        self.check_stops(&pieces);
        self.check_decoding();
        has_calls
    }

    fn pieces(&self) -> Vec<&str> {
        let mut rest = self.text.as_str();
        let mut lengths = self.lengths.iter().cycle();
        let next = || {
            let end = rest.ceil_char_boundary(1 + usize::from(lengths.next()? % 32));
            let piece;
            (piece, rest) = rest.split_at(end);
            (end > 0).then_some(piece)
        };
        std::iter::from_fn(next).collect()
    }

    /// The stops are stretches of the text, and one that it only begins.
    fn check_stops(&self, pieces: &[&str]) {
        let text = &self.text;
        let stretch =
            |length: u8| text.chars().skip(usize::from(length)).take(1 + usize::from(length % 9)).collect();
        let mut stops: Vec<String> = self.lengths.map(stretch).into();
        stops[0].push('!');
        stops.retain(|stop| !stop.is_empty());
        let first = stops.iter().filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at))).min();
        let mut reader = StopStrings::new(&stops);
        let shown = pieces.iter().map(|piece| reader.push(piece)).collect::<String>() + &reader.finish();
        assert_eq!(shown, text[..first.map_or(text.len(), |(_, at)| at)]);
        assert_eq!(reader.matched(), first.map(|(end, at)| &text[at..end]));
    }

    /// Any ids at all, here the text's bytes, decode as their joined bytes do.
    fn check_decoding(&self) {
        let ids = || self.text.bytes().map(|byte| u32::from(byte) + u32::from(self.lengths[0]));
        let bytes = Vec::from_iter(ids().flat_map(|id| TOKENIZER.token_bytes(id)).copied());
        let mut reader = Detokenizer::new(&TOKENIZER).keep_special();
        let text = ids().map(|id| reader.push(id)).collect::<String>() + &reader.finish();
        assert_eq!(text, String::from_utf8_lossy(&bytes));
    }
}
