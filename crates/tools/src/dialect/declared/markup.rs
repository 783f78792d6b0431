//! Turns a `response_template`'s delimiters, which may be regular expressions, into patterns.

use anyhow::{Context, Result, ensure};
use regex_syntax::hir::{Class, Hir, HirKind};
use serde_json::Value;

use crate::dialect::{Pattern, Piece};
use crate::regex::parse_without_look_around;

/// A reply is matched against a pattern's choices by trying each, so there must be few.
const MAX_SOURCE_BYTES: usize = 1024;
const MAX_CHOICES: usize = 8;

/// The ways to spell a field's `open` or `close`. `name` is the group that captures the tool's name.
pub(super) fn delimiter(field: &Value, side: &str, name: &str) -> Result<Vec<Pattern>> {
    if let Some(source) = field[format!("{side}_pattern")].as_str() {
        let mut markup = Markup::new(name, &[]);
        markup.add(&parse(source)?);
        return Ok(markup.finish()?.into_iter().flat_map(first_choices).collect());
    }
    let literals = field[side].as_array().map_or(std::slice::from_ref(&field[side]), Vec::as_slice);
    Ok(literals.iter().filter_map(Value::as_str).map(Pattern::new).collect())
}

/// A pattern for each choice at its start, so that each starts with text to search for.
fn first_choices(pattern: Pattern) -> Vec<Pattern> {
    match pattern.trimmed() {
        [Piece::Text(start), Piece::Either(options), rest @ ..] if start.len() <= "<|".len() => {
            let whole = |option| Pattern::from(Piece::Text(start.clone())) + option + &Pattern(rest.to_vec());
            options.iter().map(whole).collect()
        }
        [Piece::Either(options), rest @ ..] => {
            options.iter().map(|option| option.clone() + &Pattern(rest.to_vec())).collect()
        }
        _ => vec![pattern],
    }
}

fn parse(source: &str) -> Result<Hir> {
    ensure!(source.len() <= MAX_SOURCE_BYTES, "a pattern is over {MAX_SOURCE_BYTES} bytes long");
    parse_without_look_around(source).with_context(|| format!("the pattern {source:?} can't be read"))
}

pub(super) struct Markup<'a> {
    name_group: &'a str,
    /// The groups at which the pattern is cut, and which are left out.
    cuts: &'a [&'a str],
    done: Vec<Pattern>,
    current: Pattern,
    choices: usize,
}

impl<'a> Markup<'a> {
    /// The patterns before, between and after these groups.
    pub(super) fn split(source: &str, cuts: &'a [&'a str]) -> Result<Vec<Pattern>> {
        let mut markup = Self::new("", cuts);
        markup.add(&parse(source)?);
        markup.finish()
    }

    fn new(name_group: &'a str, cuts: &'a [&'a str]) -> Self {
        Self { name_group, cuts, done: Vec::new(), current: Pattern::default(), choices: 0 }
    }

    fn finish(mut self) -> Result<Vec<Pattern>> {
        ensure!(self.choices <= MAX_CHOICES, "a pattern has more than {MAX_CHOICES} choices and wildcards");
        self.done.push(self.current);
        Ok(self.done)
    }

    fn push(&mut self, more: &Pattern) {
        self.current = std::mem::take(&mut self.current) + more;
    }

    fn push_choice(&mut self, piece: Piece) {
        self.choices += 1;
        self.push(&piece.into());
    }

    /// The pattern for a part alone.
    fn option(&mut self, part: &Hir) -> Pattern {
        let outer = std::mem::take(&mut self.current);
        self.add(part);
        std::mem::replace(&mut self.current, outer)
    }

    fn add(&mut self, part: &Hir) {
        match part.kind() {
            HirKind::Empty | HirKind::Look(_) => {}
            HirKind::Literal(bytes) => self.push(&Pattern::new(&String::from_utf8_lossy(&bytes.0))),
            HirKind::Concat(parts) => parts.iter().for_each(|part| self.add(part)),
            HirKind::Capture(group) => match group.name.as_deref() {
                Some(name) if name == self.name_group => self.push(&Piece::Name.into()),
                Some(name) if self.cuts.contains(&name) => self.done.push(std::mem::take(&mut self.current)),
                _ => self.add(&group.sub),
            },
            HirKind::Alternation(parts) => {
                let options = parts.iter().map(|part| self.option(part)).collect();
                self.push_choice(Piece::Either(options));
            }
            // A name has to be kept apart from the word after it.
            HirKind::Class(_) if is_space(part) => self.push(&Pattern::new(" ")),
            HirKind::Repetition(repeat) if is_space(&repeat.sub) => {
                self.push(&Piece::Gap(" ".repeat(repeat.min.min(1) as usize)).into());
            }
            HirKind::Repetition(repeat) if repeat.max == Some(1) => {
                let options = vec![self.option(&repeat.sub), Pattern::default()];
                self.push_choice(Piece::Either(options));
            }
            HirKind::Repetition(repeat) if only(&repeat.sub, char::is_numeric) => {
                self.push(&Piece::Index.into())
            }
            HirKind::Class(_) | HirKind::Repetition(_) => self.push_choice(Piece::Filler),
        }
    }
}

fn is_space(part: &Hir) -> bool {
    only(part, char::is_whitespace)
}

/// Whether the part is a literal or a class of such characters alone.
fn only(part: &Hir, test: fn(char) -> bool) -> bool {
    match part.kind() {
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().flat_map(|range| range.start()..=range.end()).all(test)
        }
        HirKind::Literal(bytes) => String::from_utf8_lossy(&bytes.0).chars().all(test),
        _ => false,
    }
}
