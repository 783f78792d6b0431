//! Chat templates.

use std::sync::LazyLock;

use arbitrary::{Arbitrary, Unstructured};
use celer_template::{ChatRequest, ChatTemplate};

use crate::edit::{edit_text, repeat};
use crate::fixtures::{path, read_json};

const SNIPPETS: &str = include_str!("../../crates/template/tests/data/snippets.txt");
/// Pieces of the language, one to a line.
const WORDS: &str = include_str!("../seeds/template-words.txt");

/// A template's source.
#[derive(Debug)]
pub struct Template(String);

impl Arbitrary<'_> for Template {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        static PIECES: LazyLock<[Vec<&str>; 2]> =
            LazyLock::new(|| [SNIPPETS, WORDS].map(|text| text.lines().collect()));
        let [snippets, words] = &*PIECES;
        let mut source = u.choose(snippets)?.replace('⏎', "\n").replace('␍', "\r");
        repeat(u, |u| {
            if u.arbitrary()? {
                return edit_text(&mut source, words, u);
            }
            // An edit at any place is mostly a syntax error. This one parses.
            let mut expression = operand(u)?.to_owned();
            for _ in 0..u.int_in_range(1..=3)? {
                let steps =
                    Vec::from_iter(words.iter().filter(|word| word.starts_with(['|', '.', '[', ' '])));
                expression = format!("({expression}{})", u.choose(&steps)?);
                while expression.contains('$') {
                    expression = expression.replacen('$', operand(u)?, 1);
                }
            }
            source.insert_str(0, &format!("{{% set x = {expression} %}}{{{{ x }}}}"));
            Ok(())
        })?;
        Ok(Self(source))
    }
}

fn operand(u: &mut Unstructured) -> arbitrary::Result<&'static str> {
    const OPERANDS: &[&str] = &[
        "x",
        "messages",
        "messages[0]",
        "tools",
        "none",
        "true",
        "0",
        "1",
        "(-1)",
        "3",
        "99999",
        "9223372036854775807",
        "(-9223372036854775807 - 1)",
        "(2 ** 126)",
        "0.5",
        "1e308",
        "''",
        "'é🙂 a\\n'",
        "'role'",
        "'%s %5.2f %c'",
        "'{} {:>5} {0[0]:.3e}'",
        "'upper'",
        "[]",
        "[1, 'a', none]",
        "(1, 2)",
        "{'a': [1]}",
        "range(5)",
        "namespace(a=1)",
    ];
    u.choose(OPERANDS).copied()
}

impl Template {
    /// It ends within the fuzzer's limits of time and memory, and with the same prompt each time.
    pub fn check(&self) -> bool {
        static REQUEST: LazyLock<ChatRequest> = LazyLock::new(|| {
            serde_json::from_value(
                read_json(&path("crates/template/tests/data/snippets.json"))["request"].take(),
            )
            .unwrap()
        });
        let template = ChatTemplate::new(&self.0).with_date("2026-01-15".parse().ok());
        template.render(&REQUEST).is_ok_and(|prompt| {
            assert!(template.render(&REQUEST).unwrap() == prompt);
            true
        })
    }
}
