//! What is needed to build a tokenizer from any file that lists only its tokens.

use std::collections::HashMap;

use serde_json::{Value, json};

/// Finding a piece's merges takes time in the square of its length.
pub(crate) const MAX_PIECE_BYTES: usize = 512;

/// A piece's id, and two pieces that join into it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Merge<'a> {
    pub(crate) id: usize,
    pub(crate) left: &'a str,
    pub(crate) right: &'a str,
}

/// Such a file stores no merges: any two pieces that spell a third are one. They come in no order.
pub(crate) fn splits<'a>(names: &[&'a str], merges: impl Fn(usize) -> bool) -> Vec<Merge<'a>> {
    let ids: HashMap<&str, usize> = names.iter().copied().zip(0..).filter(|&(_, id)| merges(id)).collect();
    let mut found = Vec::new();
    for (name, &id) in &ids {
        for (at, _) in name.char_indices() {
            let (left, right) = name.split_at(at);
            if ids.contains_key(left) && ids.contains_key(right) {
                found.push(Merge { id, left, right });
            }
        }
    }
    found
}

/// A token's spelling and its id.
type Named<'a> = Option<(&'a str, usize)>;

/// The tokens that are put around a raw prompt.
#[derive(Default)]
pub(crate) struct Framing<'a> {
    pub(crate) before: Named<'a>,
    /// It follows each text of a pair.
    pub(crate) after: Named<'a>,
    /// It comes before the second text of a pair.
    pub(crate) between: Named<'a>,
}

impl Framing<'_> {
    pub(crate) fn post_processor(&self) -> Value {
        let Self { before, after, between } = *self;
        let special = |named: Named, token_type: u32| {
            named.map(|(token, _)| json!({"SpecialToken": {"id": token, "type_id": token_type}}))
        };
        let text = |name, token_type: u32| Some(json!({"Sequence": {"id": name, "type_id": token_type}}));
        let single =
            Vec::from_iter([special(before, 0), text("A", 0), special(after, 0)].into_iter().flatten());
        let second = [special(between, 0), text("B", 1), special(after, 1)].into_iter().flatten();
        let pair = Vec::from_iter(single.iter().cloned().chain(second));
        let entry = |(token, id)| (token, json!({"id": token, "ids": [id], "tokens": [token]}));
        let tokens: HashMap<_, _> = [before, after, between].into_iter().flatten().map(entry).collect();
        json!({"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens})
    }
}
