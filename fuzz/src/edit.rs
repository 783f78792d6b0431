//! Turns the fuzzer's bytes into edits of JSON, of text and of plain bytes.

use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use serde_json::{Value, json};

/// More would seldom leave anything that a parser accepts.
const MAX_EDITS: usize = 12;

static EDGES: LazyLock<Vec<Value>> = LazyLock::new(|| {
    let whole = [0, 1, 2, 3, 7, 8, 32, 33, 4096, 4097, 1 << 22, (1 << 31) - 1, 1 << 32, u64::MAX];
    let others = json!([
        -1,
        i64::MIN,
        0.5,
        1e-45,
        3e38,
        1e300,
        null,
        true,
        false,
        "",
        " ",
        "é🙂\u{0}",
        "..",
        "/",
        "<|im_end|>",
        "\u{FDD0}",
        "\\ufdd0",
        [],
        {},
        [[]],
        [0],
        [0, 0],
        [""],
        [{}],
    ]);
    whole.map(Value::from).into_iter().chain(others.as_array().unwrap().clone()).collect()
});

/// Valid documents, and every value that each key has in any of them.
pub(crate) struct Samples {
    documents: Vec<Value>,
    members: Vec<(String, Vec<Value>)>,
}

impl Samples {
    pub(crate) fn new(documents: Vec<Value>) -> Self {
        let (mut members, mut seen) = (BTreeMap::<_, Vec<_>>::new(), HashSet::new());
        let mut pending = Vec::from_iter(&documents);
        while let Some(value) = pending.pop() {
            pending.extend(value.as_array().into_iter().flatten());
            for (key, member) in value.as_object().into_iter().flatten().filter(|&pair| seen.insert(pair)) {
                members.entry(key.clone()).or_default().push(member.clone());
                pending.push(member);
            }
        }
        Self { members: members.into_iter().collect(), documents }
    }

    /// One of the documents after some edits, and its place among them.
    pub(crate) fn draw(&self, u: &mut Unstructured) -> Result<(usize, Value)> {
        let index = u.choose_index(self.documents.len())?;
        let mut document = self.documents[index].clone();
        repeat(u, |u| self.edit(&mut document, u))?;
        Ok((index, document))
    }

    fn edit(&self, document: &mut Value, u: &mut Unstructured) -> Result<()> {
        let kind = u.int_in_range(0..=7)?;
        let depth = u.int_in_range(1..=8)?;
        let (key, place) = descend(document, "", depth, u)?;
        let (other_key, others) = u.choose(&self.members)?;
        match (kind, place) {
            (0, place) => {
                let usual = self.members.iter().find(|(name, _)| *name == key).map_or(others, |(_, all)| all);
                *place = u.choose(usual)?.clone();
            }
            // Sizes that must agree change together.
            (1, place) if place.is_number() => {
                let old = place.clone();
                replace_all(document, &old, u.choose(&EDGES)?);
            }
            (2, Value::Object(members)) if !members.is_empty() => {
                let key = members.keys().nth(u.choose_index(members.len())?).unwrap().clone();
                members.shift_remove(&key);
            }
            (2, Value::Array(items)) if !items.is_empty() => _ = items.remove(u.choose_index(items.len())?),
            (3, Value::Object(members)) => _ = members.insert(other_key.clone(), u.choose(&EDGES)?.clone()),
            (1..=6, Value::Object(members)) => {
                _ = members.insert(other_key.clone(), u.choose(others)?.clone())
            }
            (3, Value::Array(items)) => items.reverse(),
            (1..=6, Value::Array(items)) if !items.is_empty() => items.push(u.choose(items)?.clone()),
            (1..=4, Value::String(text)) => edit_text(text, &[other_key.as_str(), "\"", "\\", "\n", "."], u)?,
            (2..=3, place @ Value::Number(_)) => *place = u.arbitrary::<u16>()?.into(),
            (4, place @ Value::Number(_)) => *place = json!(place.as_u64().map(|n| n / 2)),
            (_, place) => *place = u.choose(&EDGES)?.clone(),
        }
        Ok(())
    }
}

/// Edits until the bytes run out.
pub(crate) fn repeat(
    u: &mut Unstructured,
    mut edit: impl FnMut(&mut Unstructured) -> Result<()>,
) -> Result<()> {
    (0..MAX_EDITS).try_for_each(|_| if u.is_empty() { Ok(()) } else { edit(u) })
}

/// A value up to `depth` levels down, and the key that it stands under.
fn descend<'a>(
    value: &'a mut Value,
    key: &str,
    depth: u8,
    u: &mut Unstructured,
) -> Result<(String, &'a mut Value)> {
    let count =
        value.as_object().map(|members| members.len()).or(value.as_array().map(Vec::len)).unwrap_or(0);
    if depth == 0 || count == 0 {
        return Ok((key.to_owned(), value));
    }
    let index = u.choose_index(count)?;
    match value {
        Value::Object(members) => {
            let (key, member) = members.iter_mut().nth(index).unwrap();
            descend(member, key, depth - 1, u)
        }
        list => descend(&mut list[index], "", depth - 1, u),
    }
}

fn replace_all(value: &mut Value, old: &Value, new: &Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| replace_all(item, old, new)),
        Value::Object(members) => members.values_mut().for_each(|member| replace_all(member, old, new)),
        _ if value == old => *value = new.clone(),
        _ => {}
    }
}

/// Puts a run of `words`, or any characters, in the place of a stretch of the text.
pub(crate) fn edit_text(text: &mut String, words: &[&str], u: &mut Unstructured) -> Result<()> {
    let start = text.floor_char_boundary(u.int_in_range(0..=text.len())?);
    let end = text.floor_char_boundary(start + u.choose(&[0, 0, 0, 1, 2, 4, 8, 32])?);
    let mut new = String::new();
    for _ in 0..u.int_in_range(0..=6)? {
        match u.int_in_range(0..=15)? {
            0 => new.push(u.arbitrary()?),
            1 | 2 => new.push(char::from(u.arbitrary::<u8>()? & 0x7f)),
            3 => new += &u.choose(words)?.repeat(u.int_in_range(2..=80)?),
            _ => new += u.choose(words)?,
        }
    }
    text.replace_range(start..end, &new);
    Ok(())
}

/// Changes, adds or drops a few bytes, or cuts the rest off.
pub(crate) fn edit_bytes(bytes: &mut Vec<u8>, u: &mut Unstructured) -> Result<()> {
    let start = u.int_in_range(0..=bytes.len())?;
    let (dropped, added) =
        *u.choose(&[(1, 1), (1, 1), (2, 2), (4, 4), (8, 8), (0, 1), (1, 0), (usize::MAX, 0)])?;
    let new = u.bytes(added.min(u.len()))?;
    bytes.splice(start..start.saturating_add(dropped).min(bytes.len()), new.iter().copied());
    Ok(())
}
