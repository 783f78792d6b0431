//! Compares stretches of markup by their tags, words and signs, whatever white space lies between those.

use super::{ID, NAME};

/// Longer than any tag that a template writes.
const MAX_TAG_BYTES: usize = 64;

/// A tag such as `<tool_call>` or `[ARGS]`, a word, or any other character but white space.
#[derive(Clone, Copy)]
pub(super) struct Atom<'a> {
    pub(super) text: &'a str,
    pub(super) start: usize,
}

impl Atom<'_> {
    pub(super) fn end(&self) -> usize {
        self.start + self.text.len()
    }

    pub(super) fn is_tag(&self) -> bool {
        self.text.len() > 1 && self.text.starts_with(['<', '['])
    }
}

pub(super) fn atoms(text: &str) -> Vec<Atom<'_>> {
    let mut atoms = Vec::new();
    let mut rest = text.trim_start();
    while let Some(first) = rest.chars().next() {
        let word = rest.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(rest.len());
        let length = tag_length(rest).unwrap_or(word.max(first.len_utf8()));
        atoms.push(Atom { text: &rest[..length], start: text.len() - rest.len() });
        rest = rest[length..].trim_start();
    }
    atoms
}

fn tag_length(text: &str) -> Option<usize> {
    let (closer, inside): (char, fn(char) -> bool) = match text.chars().next()? {
        '<' => ('>', |c| !c.is_whitespace() && !"<>[]".contains(c) && !NAME.contains(c) && !ID.contains(c)),
        '[' => (']', |c| c.is_ascii_uppercase() || "_/".contains(c)),
        _ => return None,
    };
    let end = 1 + text[1..].find(|c| !inside(c))?;
    ((2..MAX_TAG_BYTES).contains(&end) && text[end..].starts_with(closer)).then_some(end + 1)
}

/// Splits `text` after the atoms that `other` begins with too.
pub(super) fn split_shared_start<'a>(text: &'a str, other: &str) -> (&'a str, &'a str) {
    let shared = atoms(text).into_iter().zip(atoms(other)).take_while(|(a, b)| a.text == b.text);
    text.split_at(shared.last().map_or(0, |(atom, _)| atom.end()))
}

/// Splits `text` before the atoms that `other` ends with too.
pub(super) fn split_shared_end<'a>(text: &'a str, other: &str) -> (&'a str, &'a str) {
    let pairs = atoms(text).into_iter().rev().zip(atoms(other).into_iter().rev());
    let shared = pairs.take_while(|(a, b)| a.text == b.text);
    text.split_at(shared.last().map_or(text.len(), |(atom, _)| atom.start))
}

pub(super) fn strip_start<'a>(text: &'a str, start: &str) -> Option<&'a str> {
    let (_, unmatched) = split_shared_start(start, text);
    let (_, rest) = split_shared_start(text, start);
    if is_blank(unmatched) { Some(rest) } else { None }
}

pub(super) fn strip_end<'a>(text: &'a str, end: &str) -> Option<&'a str> {
    let (unmatched, _) = split_shared_end(end, text);
    let (rest, _) = split_shared_end(text, end);
    if is_blank(unmatched) { Some(rest) } else { None }
}

pub(super) fn is_blank(text: &str) -> bool {
    text.trim().is_empty()
}
