//! Values as models spell them, rewritten as compact JSON while they are read.
//!
//! Beyond JSON it takes Python's quotes and constants, raw line breaks, trailing commas and a dialect's own
//! notation. Numbers are copied, so they keep every digit.

use serde::de::IgnoredAny;

use super::cursor::{Cursor, Halt, Read};
use crate::dialect::Notation;
use crate::schema::Types;

/// Less than a request may nest, so that the value can be sent back inside one.
const MAX_DEPTH: usize = 100;
const MAX_WORD_BYTES: usize = 256;

/// Appends to `out`, and never takes anything back. So what it has written can be sent before the value ends.
pub(crate) struct Literal<'a> {
    pub(crate) notation: &'a Notation,
    /// The text is known to be a value, so bare keys and forgotten closing brackets are slips to mend.
    pub(crate) mends: bool,
    pub(crate) out: &'a mut String,
}

/// The JSON for a text that is one value and nothing more.
pub fn parse(text: &str) -> Option<String> {
    prefix(text).filter(|(_, rest)| rest.trim().is_empty()).map(|(json, _)| json)
}

/// The JSON for the value that a text starts with, and the text after it.
pub(crate) fn prefix(text: &str) -> Option<(String, &str)> {
    let mut cursor = Cursor::over(text);
    let mut json = String::new();
    Literal { notation: &Notation::default(), mends: false, out: &mut json }.value(&mut cursor).ok()?;
    Some((json, cursor.rest()))
}

/// Appends text as it stands inside a JSON string.
pub(super) fn push_escaped(out: &mut String, text: &str) {
    let quoted = serde_json::to_string(text).unwrap_or_default();
    out.push_str(&quoted[1..quoted.len() - 1]);
}

impl Literal<'_> {
    /// Gives the value's type.
    pub(crate) fn value(&mut self, cursor: &mut Cursor) -> Read<Types> {
        self.nested(cursor, 0)
    }

    fn nested(&mut self, cursor: &mut Cursor, depth: usize) -> Read<Types> {
        if self.string(cursor.skip_space())? {
            return Ok(Types::STRING);
        }
        match cursor.peek()? {
            _ if depth > MAX_DEPTH => Err(Halt::Mismatch),
            '[' => {
                self.list(cursor, "[", "]", |this, cursor| this.nested(cursor, depth + 1).map(drop))?;
                Ok(Types::ARRAY)
            }
            '{' => {
                self.list(cursor, "{", "}", |this, cursor| {
                    this.key(cursor)?;
                    this.out.push(':');
                    this.nested(cursor, depth + 1).map(drop)
                })?;
                Ok(Types::OBJECT)
            }
            '-' | '0'..='9' => {
                let number = cursor.run(usize::MAX, |c| c.is_ascii_digit() || "+-.eE".contains(c))?;
                serde_json::from_str::<IgnoredAny>(number).map_err(|_| Halt::Mismatch)?;
                self.out.push_str(number);
                Ok(Types::NUMBER)
            }
            _ => {
                let (json, types) = match cursor.run("false".len(), |c| c.is_ascii_alphabetic())? {
                    "true" | "True" => ("true", Types::BOOLEAN),
                    "false" | "False" => ("false", Types::BOOLEAN),
                    "null" | "None" => ("null", Types::NULL),
                    _ => return Err(Halt::Mismatch),
                };
                self.out.push_str(json);
                Ok(types)
            }
        }
    }

    fn list(
        &mut self,
        cursor: &mut Cursor,
        open: &str,
        close: &str,
        mut item: impl FnMut(&mut Self, &mut Cursor) -> Read<()>,
    ) -> Read<()> {
        cursor.expect(open)?;
        self.out.push_str(open);
        let mut comma = "";
        while !cursor.skip_space().eat(close)? {
            self.out.push_str(std::mem::replace(&mut comma, ","));
            item(self, cursor)?;
            if !cursor.skip_space().eat(",")? {
                self.close(cursor, close)?;
                break;
            }
        }
        self.out.push_str(close);
        Ok(())
    }

    /// Passes a closing bracket. It may be forgotten where the reply ends or the call's closing markup begins.
    pub(super) fn close(&self, cursor: &mut Cursor, bracket: &str) -> Read<()> {
        let is_closed = cursor.skip_space().eat(bracket)?
            || (self.mends && (cursor.has_ended()? || matches!(cursor.peek()?, '<' | '`')));
        if is_closed { Ok(()) } else { Err(Halt::Mismatch) }
    }

    /// Reads a member's key and its colon, and writes the key.
    pub(super) fn key(&mut self, cursor: &mut Cursor) -> Read<()> {
        if !self.string(cursor.skip_space())? {
            let key = match (self.notation.bare_keys, self.mends) {
                (true, _) => cursor.run(MAX_WORD_BYTES, |c| !":{}\n".contains(c))?,
                (_, true) => cursor.run(MAX_WORD_BYTES, |c| c.is_alphanumeric() || c == '_')?,
                _ => return Err(Halt::Mismatch),
            };
            self.out.push('"');
            push_escaped(self.out, key.trim_end());
            self.out.push('"');
        }
        cursor.skip_space().expect(":")
    }

    /// Reads a string if one comes next.
    fn string(&mut self, cursor: &mut Cursor) -> Read<bool> {
        if let Some((open, close)) = &self.notation.delimiters
            && cursor.eat(open)?
        {
            self.out.push('"');
            self.delimited(cursor, close)?;
        } else if let quote @ ('"' | '\'') = cursor.peek()? {
            cursor.at += 1;
            self.out.push('"');
            self.quoted(cursor, quote)?;
        } else {
            return Ok(false);
        }
        self.out.push('"');
        Ok(true)
    }

    /// Nothing is escaped here, so the delimiter ends the string only where a string can end.
    fn delimited(&mut self, cursor: &mut Cursor, close: &str) -> Read<()> {
        loop {
            let start = cursor.at;
            let found = cursor.seek(&[close]);
            push_escaped(self.out, &cursor.text[start..cursor.at]);
            found?.ok_or(Halt::Mismatch)?;
            cursor.at += close.len();
            let mut ahead = *cursor;
            if cursor.has_ended()? || ",:]})".contains(ahead.skip_space().peek()?) {
                return Ok(());
            }
            push_escaped(self.out, close);
        }
    }

    fn quoted(&mut self, cursor: &mut Cursor, quote: char) -> Read<()> {
        loop {
            let rest = cursor.rest();
            let plain = rest.find([quote, '\\']).unwrap_or(rest.len());
            push_escaped(self.out, &rest[..plain]);
            cursor.at += plain;
            let is_end = cursor.peek()? == quote;
            cursor.at += 1;
            if is_end {
                return Ok(());
            }
            // What is no escape is a regular expression or a path, whose backslash was not doubled.
            let escaped = cursor.attempt(escape)?.unwrap_or('\\');
            push_escaped(self.out, escaped.encode_utf8(&mut [0; 4]));
        }
    }
}

/// The character that follows a backslash stands for.
fn escape(cursor: &mut Cursor) -> Read<char> {
    const HIGH_SURROGATES: std::ops::Range<u32> = 0xD800..0xDC00;
    let letter = cursor.peek()?;
    cursor.at += letter.len_utf8();
    let code = match letter {
        '"' | '\'' | '\\' | '/' => return Ok(letter),
        'b' => 0x08,
        'f' => 0x0C,
        'n' => 0x0A,
        'r' => 0x0D,
        't' => 0x09,
        'x' => hex(cursor, 2)?,
        'u' => hex(cursor, 4)?,
        'U' => hex(cursor, 8)?,
        _ => return Err(Halt::Mismatch),
    };
    let pair = |cursor: &mut Cursor| {
        cursor.expect("\\u")?;
        let units = [code as u16, hex(cursor, 4)? as u16];
        char::decode_utf16(units).next().and_then(Result::ok).ok_or(Halt::Mismatch)
    };
    let whole = if HIGH_SURROGATES.contains(&code) { cursor.attempt(pair)? } else { char::from_u32(code) };
    Ok(whole.unwrap_or(char::REPLACEMENT_CHARACTER))
}

fn hex(cursor: &mut Cursor, digits: usize) -> Read<u32> {
    (0..digits).try_fold(0, |code, _| {
        let digit = cursor.peek()?.to_digit(16).ok_or(Halt::Mismatch)?;
        cursor.at += 1;
        Ok(code << 4 | digit)
    })
}
