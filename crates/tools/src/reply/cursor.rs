//! A place in a reply that may still be growing. Every decision either is final or asks for more text, so a
//! reply reads the same however it was cut into pieces.

use celer_tokenizer::scan::{Scan, scan};

use crate::dialect::{Pattern, Piece};
use crate::tool::{MAX_NAME_BYTES, is_name_char};

/// The most text that a pattern's filler stands for.
const MAX_FILLER_BYTES: usize = 64;

/// How far a reply has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    Growing,
    /// The model ended it, so closers that are missing were forgotten.
    Ended,
    /// A limit ended it, so a call with no closers may lack more than those.
    Cut,
}

/// Why reading stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Halt {
    /// The text is something else.
    Mismatch,
    /// It depends on what comes next.
    Pending,
}

pub(crate) type Read<T> = Result<T, Halt>;

#[derive(Clone, Copy)]
pub(crate) struct Cursor<'a> {
    pub(crate) text: &'a str,
    pub(crate) at: usize,
    pub(crate) progress: Progress,
}

impl<'a> Cursor<'a> {
    /// At the start of a text that is complete.
    pub(crate) fn over(text: &'a str) -> Self {
        Self { text, at: 0, progress: Progress::Ended }
    }

    pub(crate) fn moved_to(self, at: usize) -> Self {
        Self { at, ..self }
    }

    pub(crate) fn rest(&self) -> &'a str {
        &self.text[self.at..]
    }

    /// Waits for the reply to end.
    pub(crate) fn settled(&self) -> Read<()> {
        if self.progress == Progress::Growing { Err(Halt::Pending) } else { Ok(()) }
    }

    /// Why something can't be read once the text has run out.
    pub(crate) fn ran_out(&self) -> Halt {
        self.settled().err().unwrap_or(Halt::Mismatch)
    }

    /// Whether the model ended the reply here, but for white space.
    pub(crate) fn has_ended(&self) -> Read<bool> {
        if !self.rest().trim_start().is_empty() {
            return Ok(false);
        }
        self.settled().map(|()| self.progress == Progress::Ended)
    }

    pub(crate) fn skip_space(&mut self) -> &mut Self {
        self.at = self.text.len() - self.rest().trim_start().len();
        self
    }

    pub(crate) fn peek(&self) -> Read<char> {
        self.rest().chars().next().ok_or(self.ran_out())
    }

    /// Passes `text` if that comes next.
    pub(crate) fn eat(&mut self, text: &str) -> Read<bool> {
        if self.rest().starts_with(text) {
            self.at += text.len();
            return Ok(true);
        }
        if text.starts_with(self.rest()) {
            self.settled()?;
        }
        Ok(false)
    }

    pub(crate) fn expect(&mut self, text: &str) -> Read<()> {
        if self.eat(text)? { Ok(()) } else { Err(Halt::Mismatch) }
    }

    /// Passes the characters that `fits` takes, of which there must be from one to `most` bytes.
    pub(crate) fn run(&mut self, most: usize, fits: impl Fn(char) -> bool) -> Read<&'a str> {
        let rest = self.rest();
        let window = &rest[..rest.ceil_char_boundary(most.saturating_add(1))];
        let length = window.find(|c| !fits(c)).unwrap_or(window.len());
        if length == rest.len() && length <= most {
            self.settled()?;
        }
        self.at += length;
        if (1..=most).contains(&length) { Ok(&rest[..length]) } else { Err(Halt::Mismatch) }
    }

    /// Moves to the first of the markers and says which it is. With none, it moves over all that can't begin one.
    pub(crate) fn seek(&mut self, markers: &[impl AsRef<str>]) -> Read<Option<usize>> {
        match scan(self.rest(), markers) {
            Scan::Found { at, marker } => {
                self.at += at;
                Ok(Some(marker))
            }
            Scan::Clear(clear) => {
                self.at += clear;
                self.settled()?;
                self.at = self.text.len();
                Ok(None)
            }
        }
    }

    /// Tries a reading, and stays in place if that does not match.
    pub(crate) fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Read<T>) -> Read<Option<T>> {
        let mut ahead = *self;
        match read(&mut ahead) {
            Ok(found) => {
                *self = ahead;
                Ok(Some(found))
            }
            Err(Halt::Mismatch) => Ok(None),
            Err(Halt::Pending) => Err(Halt::Pending),
        }
    }

    /// Passes white space and a pattern, and gives the tool's name if the pattern has one.
    pub(crate) fn markup(&mut self, pattern: &Pattern) -> Read<Option<&'a str>> {
        if !pattern.is_blank() {
            self.skip_space();
        }
        self.pieces(pattern.trimmed())
    }

    /// Passes a pattern if that comes next.
    pub(crate) fn eat_markup(&mut self, pattern: &Pattern) -> Read<bool> {
        Ok(self.attempt(|cursor| cursor.markup(pattern))?.is_some())
    }

    /// Passes whichever of a closing pattern's parts the model wrote.
    pub(crate) fn closers(&mut self, pattern: &Pattern) -> Read<()> {
        for part in pattern.0.split(|piece| matches!(piece, Piece::Gap(_))) {
            // A part that could be any word would take a word of the text that follows.
            if matches!(part.first(), Some(Piece::Text(_) | Piece::Either(_))) {
                self.attempt(|cursor| cursor.skip_space().pieces(part))?;
            }
        }
        Ok(())
    }

    pub(crate) fn pieces(&mut self, pieces: &[Piece]) -> Read<Option<&'a str>> {
        let Some((piece, rest)) = pieces.split_first() else { return Ok(None) };
        match piece {
            Piece::Text(text) => self.expect(text)?,
            Piece::Gap(_) => _ = self.skip_space(),
            Piece::Index => _ = self.run(MAX_NAME_BYTES, |c| c.is_ascii_digit())?,
            Piece::Id => _ = self.run(MAX_NAME_BYTES, is_name_char)?,
            Piece::Name => return self.name(rest),
            Piece::Filler => return self.filler(rest),
            Piece::Either(options) => {
                for option in options {
                    if let Some(name) = self.attempt(|cursor| cursor.pieces(&[&option.0, rest].concat()))? {
                        return Ok(name);
                    }
                }
                return Err(Halt::Mismatch);
            }
        }
        self.pieces(rest)
    }

    /// The longest name after which the pieces match. A name may hold the sign that follows it, as in `a:b:0`.
    fn name(&mut self, rest: &[Piece]) -> Read<Option<&'a str>> {
        let start = self.at;
        let word = self.run(2 * MAX_NAME_BYTES, is_name_char)?;
        let signs = word.rmatch_indices(|c: char| !c.is_alphanumeric()).map(|(at, _)| at);
        for length in
            [word.len()].into_iter().chain(signs).filter(|length| (1..=MAX_NAME_BYTES).contains(length))
        {
            self.at = start + length;
            if let Some(later) = self.attempt(|cursor| cursor.pieces(rest))? {
                return Ok(later.or(Some(&word[..length])));
            }
        }
        Err(Halt::Mismatch)
    }

    fn filler(&mut self, rest: &[Piece]) -> Read<Option<&'a str>> {
        let end = self.at + MAX_FILLER_BYTES;
        while self.at <= end {
            if let Some(name) = self.attempt(|cursor| cursor.pieces(rest))? {
                return Ok(name);
            }
            self.at += self.peek()?.len_utf8();
        }
        Err(Halt::Mismatch)
    }
}
