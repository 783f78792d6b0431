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

/// The post-processor that puts these tokens around a raw prompt.
pub(crate) fn around(before: Option<(&str, usize)>, after: Option<(&str, usize)>) -> Value {
    let special = |(token, _)| json!({"SpecialToken": {"id": token, "type_id": 0}});
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    let single: Vec<_> =
        [before.map(special), Some(text), after.map(special)].into_iter().flatten().collect();
    let entry = |(token, id)| (token, json!({"id": token, "ids": [id], "tokens": [token]}));
    let tokens: HashMap<_, _> = before.into_iter().chain(after).map(entry).collect();
    json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens})
}
