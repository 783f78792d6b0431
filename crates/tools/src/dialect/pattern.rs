//! A stretch of a dialect's markup, in a form that can be read, written and enforced.

use std::ops::Add;

use super::atoms::{Atom, atoms};

/// Where a tool's name stands in the text that a pattern is made from.
pub(crate) const NAME: &str = "\u{E000}";
/// Where a call's id stands in it.
pub(crate) const ID: &str = "\u{E001}";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Piece {
    /// Exactly this.
    Text(String),
    /// Any white space or none. The template writes this.
    Gap(String),
    /// The tool's name.
    Name,
    /// The call's number in the turn.
    Index,
    /// A word that the model makes up, and that means nothing to a client.
    Id,
    /// A little text of any kind, up to whatever follows.
    Filler,
    /// Any one of these. The first is the one that is written.
    Either(Vec<Pattern>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Pattern(pub(crate) Vec<Piece>);

impl Pattern {
    /// Spacing is free wherever the markup has some, and beside its tags and brackets.
    pub(crate) fn new(markup: &str) -> Self {
        let mut pattern = Self::default();
        let mut previous: Option<Atom> = None;
        for atom in atoms(markup) {
            let space = &markup[previous.map_or(0, |previous| previous.end())..atom.start];
            if !space.is_empty() || previous.is_some_and(|previous| may_part(previous, atom)) {
                pattern.push(Piece::Gap(space.into()));
            }
            pattern.push(match atom.text {
                NAME => Piece::Name,
                ID => Piece::Id,
                digits if digits.bytes().all(|byte| byte.is_ascii_digit()) => Piece::Index,
                text => Piece::Text(text.into()),
            });
            previous = Some(atom);
        }
        let space = &markup[markup.trim_end().len()..];
        if !space.is_empty() {
            pattern.push(Piece::Gap(space.into()));
        }
        pattern
    }

    pub(crate) fn either(options: &[&str]) -> Self {
        Piece::Either(options.iter().map(|option| Self::new(option)).collect()).into()
    }

    pub(crate) fn gap() -> Self {
        Piece::Gap(String::new()).into()
    }

    fn push(&mut self, piece: Piece) {
        match (self.0.last_mut(), piece) {
            (Some(Piece::Text(text)), Piece::Text(more)) | (Some(Piece::Gap(text)), Piece::Gap(more)) => {
                *text += &more;
            }
            (_, piece) => self.0.push(piece),
        }
    }

    /// The pieces without the gaps at either end.
    pub(crate) fn trimmed(&self) -> &[Piece] {
        let is_solid = |piece: &Piece| !matches!(piece, Piece::Gap(_));
        let start = self.0.iter().position(is_solid).unwrap_or(0);
        &self.0[start..self.0.iter().rposition(is_solid).map_or(0, |last| last + 1)]
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.trimmed().is_empty()
    }

    /// The fixed text that it starts with, if it does.
    pub(crate) fn first_text(&self) -> Option<&str> {
        match self.trimmed().first()? {
            Piece::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Its first text, if prose is so unlikely to hold that by chance that it can be searched for.
    pub(crate) fn marker(&self) -> Option<&str> {
        self.first_text().filter(|text| is_marker(text))
    }

    /// Every fixed text in it.
    pub(crate) fn texts(&self) -> Vec<&str> {
        let mut texts = Vec::new();
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => texts.push(text.as_str()),
                Piece::Either(options) => texts.extend(options.iter().flat_map(Self::texts)),
                _ => {}
            }
        }
        texts
    }

    /// As the model would write it, in the call with this name and number.
    pub(crate) fn write(&self, name: &str, index: usize) -> String {
        let write = |piece: &Piece| match piece {
            Piece::Text(text) | Piece::Gap(text) => text.clone(),
            Piece::Name => name.into(),
            Piece::Index => index.to_string(),
            Piece::Id => format!("call{index:05}"),
            Piece::Filler => String::new(),
            Piece::Either(options) => {
                options.first().map(|first| first.write(name, index)).unwrap_or_default()
            }
        };
        self.0.iter().map(write).collect()
    }
}

pub(crate) fn is_marker(text: &str) -> bool {
    const LONG_WORD_BYTES: usize = 6;
    text.len() >= LONG_WORD_BYTES || (text.len() > 2 && text.starts_with(['<', '[', '>']))
}

/// Whether white space between two atoms would leave their meaning as it is.
fn may_part(left: Atom, right: Atom) -> bool {
    let is_bracket = |atom: Atom| "{}[](),".contains(atom.text);
    // Some special tokens are spelled with brackets around a word, and must stay in one piece.
    let binds = |atom: Atom| "<>".contains(atom.text) || atom.text.starts_with(char::is_alphanumeric);
    left.is_tag()
        || right.is_tag()
        || (is_bracket(left) && !binds(right))
        || (is_bracket(right) && !binds(left))
}

impl From<Piece> for Pattern {
    fn from(piece: Piece) -> Self {
        Self(vec![piece])
    }
}

impl Add<&Pattern> for Pattern {
    type Output = Self;

    fn add(mut self, other: &Self) -> Self {
        other.0.iter().for_each(|piece| self.push(piece.clone()));
        self
    }
}
