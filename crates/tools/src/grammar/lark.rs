//! Writes grammars in llguidance's dialect of Lark.
//!
//! Its lexer never goes back: a terminal takes all the text that it can, unless it is lazy and stops at its first
//! match. So neighbouring stretches of text are joined into one terminal here, and only special tokens part them.

use std::collections::HashMap;

use celer_tokenizer::Tokenizer;
use serde_json::json;

use crate::dialect::{Pattern, Piece};

pub(super) const ANY_TEXT: &str = "/(?s:.*)/";
/// White space as models lay their calls out, with a bound so that a reply can't go on with it for ever.
pub(super) const GAP: &str = r"/[ \t]{0,4}| ?(\r?\n){1,3}[ \t]{0,8}/";
/// Several times what schemas of the largest size come to, unless their combinators multiply.
const MAX_GRAMMAR_BYTES: usize = 8 << 20;

/// One step of a sequence.
#[derive(Clone, PartialEq)]
pub(super) enum Item {
    /// An expression that a terminal may hold.
    Text(String),
    Gap,
    /// Any other expression, such as a special token or a rule's name.
    Rule(String),
}

/// A grammar being written. Each method gives an expression, adding the rules that it needs.
pub(super) struct Lark<'a> {
    tokenizer: &'a Tokenizer,
    rules: String,
    /// The name of each definition, so that none is written twice.
    names: HashMap<String, String>,
    count: usize,
}

pub(super) fn quoted(text: &str) -> String {
    json!(text).to_string()
}

pub(super) fn any_of(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", options.into_iter().collect::<Vec<_>>().join(" | "))
}

impl<'a> Lark<'a> {
    pub(super) fn new(tokenizer: &'a Tokenizer) -> Self {
        Self { tokenizer, rules: String::new(), names: HashMap::new(), count: 0 }
    }

    pub(super) fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.rules)
    }

    /// The grammar will be refused, so there is no use in writing more of it.
    pub(super) fn is_full(&self) -> bool {
        // Each definition is held among the names too, and a request may have two versions of its grammar.
        self.rules.len() > MAX_GRAMMAR_BYTES || celer_allowance::afford(4 * self.rules.len()).is_err()
    }

    /// A name for a rule that is to be defined later.
    pub(super) fn reserve(&mut self, kind: &str) -> String {
        self.count += 1;
        format!("{kind}_{}", self.count)
    }

    /// `head` is the name, with any parameter or option.
    pub(super) fn define(&mut self, head: &str, body: &str) {
        self.rules.extend([head, ": ", body, "\n"]);
    }

    fn named(&mut self, kind: &str, option: &str, body: &str) -> String {
        let key = [kind, body].concat();
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = self.reserve(kind);
        self.define(&[&name, option].concat(), body);
        self.names.insert(key, name.clone());
        name
    }

    pub(super) fn rule(&mut self, body: &str) -> String {
        self.named("rule", "", body)
    }

    pub(super) fn terminal(&mut self, body: &str) -> String {
        self.named("TEXT", "", body)
    }

    pub(super) fn gap(&mut self) -> String {
        self.terminal(GAP)
    }

    /// Exactly this text. Where it spells a special token, that token stands for it.
    pub(super) fn text(&self, text: &str) -> Vec<Item> {
        let mut items = Vec::new();
        let mut written = 0;
        for (range, id) in self.tokenizer.special_spellings(text) {
            if written < range.start {
                items.push(Item::Text(quoted(&text[written..range.start])));
            }
            items.push(Item::Rule(format!("<[{id}]>")));
            written = range.end;
        }
        if written < text.len() {
            items.push(Item::Text(quoted(&text[written..])));
        }
        items
    }

    /// Any of the special tokens that these texts hold.
    pub(super) fn special_tokens(&self, texts: &[&str]) -> Option<String> {
        let mut ids: Vec<_> =
            texts.iter().flat_map(|text| self.tokenizer.special_spellings(text)).map(|(_, id)| id).collect();
        ids.sort_unstable();
        ids.dedup();
        if ids.is_empty() {
            return None;
        }
        Some(format!("<[{}]>", Vec::from_iter(ids.iter().map(u32::to_string)).join(",")))
    }

    /// A pattern's pieces, in a call to the tool of this name.
    pub(super) fn pieces(&mut self, pieces: &[Piece], name: &str) -> Vec<Item> {
        let mut items = Vec::new();
        for piece in pieces {
            match piece {
                Piece::Text(text) => items.extend(self.text(text)),
                Piece::Gap(_) => items.push(Item::Gap),
                Piece::Name => items.push(Item::Text(quoted(name))),
                Piece::Index => items.push(Item::Text("/[0-9]{1,6}/".into())),
                Piece::Id => items.push(Item::Text("/[A-Za-z0-9_-]{1,64}/".into())),
                Piece::Filler => items.push(Item::Text(r"/[^\n]{0,32}/".into())),
                Piece::Either(options) => {
                    let options: Vec<_> = options.iter().map(|option| self.pieces(&option.0, name)).collect();
                    let expression = any_of(options.iter().map(|option| self.sequence(option)));
                    let is_text = options.iter().all(|option| is_plain(option));
                    items.push(if is_text { Item::Text(expression) } else { Item::Rule(expression) });
                }
            }
        }
        items
    }

    /// White space, and then a pattern without the gaps at its ends.
    pub(super) fn markup(&mut self, pattern: &Pattern, name: &str) -> Vec<Item> {
        let mut items = if pattern.is_blank() { Vec::new() } else { vec![Item::Gap] };
        items.extend(self.pieces(pattern.trimmed(), name));
        items
    }

    pub(super) fn sequence(&mut self, items: &[Item]) -> String {
        let runs = items.chunk_by(|a, b| !matches!((a, b), (Item::Rule(_), _) | (_, Item::Rule(_))));
        let parts: Vec<_> = runs
            .map(|run| match run {
                [Item::Rule(rule)] => rule.clone(),
                _ => {
                    let body = self.joined(run);
                    self.terminal(&body)
                }
            })
            .collect();
        if parts.is_empty() { quoted("") } else { parts.join(" ") }
    }

    /// The same, but the text ends as soon as it can. That also ends every terminal that could have gone on.
    /// If a special token is among the items, that shows the end.
    pub(super) fn lazy(&mut self, items: &[Item]) -> String {
        let solid = items.iter().rposition(|item| *item != Item::Gap).map_or(0, |last| last + 1);
        if solid == 0 || !is_plain(items) {
            return self.sequence(items);
        }
        let body = self.joined(&items[..solid]);
        self.named("lazy", "[lazy]", &body)
    }

    /// The body of a terminal for items that are all text.
    pub(super) fn joined(&mut self, items: &[Item]) -> String {
        let mut items = items.to_vec();
        items.dedup_by(|a, b| *a == Item::Gap && *b == Item::Gap);
        let part = |item| match item {
            Item::Text(expression) | Item::Rule(expression) => expression,
            Item::Gap => self.gap(),
        };
        items.into_iter().map(part).collect::<Vec<_>>().join(" ")
    }
}

pub(super) fn is_plain(items: &[Item]) -> bool {
    !items.iter().any(|item| matches!(item, Item::Rule(_)))
}

/// Text that does not hold the `expression` anywhere.
pub(super) fn text_without(expression: &str) -> String {
    format!("({ANY_TEXT} & ~({ANY_TEXT} {expression} {ANY_TEXT}))")
}
