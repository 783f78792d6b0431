//! Weighs a grammar for the costs that llguidance's own limits do not bound.
//!
//! It recurses as deep as a grammar leads it. It also checks its fuel only between the derivatives of a terminal,
//! and one derivative takes time in the square of the optional parts that follow each other.

use std::collections::HashMap;

use anyhow::{Result, ensure};

/// A terminal with this many takes about half a second to compile.
const MAX_OPTIONAL_PARTS: usize = 2048;
/// A class such as `\p{L}` is spelled out as some 15 KB of ranges.
const MAX_UNICODE_CLASSES: usize = 1000;

/// How deep its compiler may recurse, in the levels that a bracket takes.
pub(super) fn stack_levels(lark: &str) -> usize {
    const PER_RULE: usize = 2;
    /// In a schema that a grammar embeds, which goes to llguidance's own compiler for those.
    const PER_SCHEMA_ENTRY: usize = 4;
    // Only those in a user's own grammar can be large.
    let own_grammar = lark.split_once("%lark").map_or("", |(_, rest)| rest);
    let schemas = own_grammar.split_once("%json").map_or("", |(_, rest)| rest);
    PER_RULE * lark.lines().count()
        + lark.matches(['(', '[', '{']).count()
        + PER_SCHEMA_ENTRY * schemas.matches([',', '{']).count()
}

/// At least as many as there are.
fn optional_parts(source: &str) -> usize {
    ["?", "*", "{0", "{,", "||", "|)", "(|", "\"\""].iter().map(|mark| source.matches(mark).count()).sum()
}

pub(super) fn is_affordable_pattern(pattern: &str) -> bool {
    optional_parts(pattern) <= MAX_OPTIONAL_PARTS
}

/// For the text of one schema, regular expression or grammar.
pub(super) fn check_classes(source: &str) -> Result<()> {
    let classes = source.matches("\\p").count() + source.matches("\\P").count();
    ensure!(
        classes <= MAX_UNICODE_CLASSES,
        "it has {classes} Unicode classes, over the limit of {MAX_UNICODE_CLASSES}"
    );
    Ok(())
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-".contains(c)
}

/// The lines that define each rule and terminal of a grammar in Lark.
fn definitions(lark: &str) -> HashMap<&str, Vec<&str>> {
    let mut bodies: HashMap<&str, Vec<&str>> = HashMap::new();
    let mut name = "";
    for line in lark.lines().map(str::trim_start) {
        let mut body = line;
        if line.starts_with(is_name_char)
            && let Some((head, rest)) = line.split_once(':')
        {
            name = head.split(|c| !is_name_char(c)).next().unwrap_or(head);
            body = rest;
        }
        bodies.entry(name).or_default().push(body);
    }
    bodies
}

/// For a grammar in Lark, where a terminal has the parts of each terminal that it names.
pub(super) fn check_terminals(lark: &str) -> Result<()> {
    let bodies = definitions(lark);

    // Terminals can't be recursive, so each is weighed once those that it names have been.
    let mut parts = HashMap::new();
    let mut unweighed = HashMap::new();
    let mut users = HashMap::<_, Vec<_>>::new();
    for (&name, lines) in &bodies {
        let words = lines.iter().flat_map(|line| line.split(|c| !is_name_char(c)));
        let is_terminal =
            |word: &&str| bodies.contains_key(word) && !word.contains(char::is_lowercase) && !word.is_empty();
        let named = if is_terminal(&name) { words.filter(is_terminal).collect() } else { Vec::new() };
        parts.insert(name, lines.iter().copied().map(optional_parts).sum::<usize>());
        unweighed.insert(name, named.len());
        named.into_iter().for_each(|used| users.entry(used).or_default().push(name));
    }
    let mut ready = Vec::from_iter(unweighed.iter().filter(|(_, left)| **left == 0).map(|(&name, _)| name));
    while let Some(name) = ready.pop() {
        let own = parts[name];
        ensure!(
            own <= MAX_OPTIONAL_PARTS,
            "a rule has over {MAX_OPTIONAL_PARTS} optional parts; simplify the grammar"
        );
        for &user in users.get(name).into_iter().flatten() {
            parts.entry(user).and_modify(|parts| *parts += own);
            unweighed.entry(user).and_modify(|left| *left -= 1);
            if unweighed[user] == 0 {
                ready.push(user);
            }
        }
    }
    Ok(())
}
