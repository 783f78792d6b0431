//! Reads arguments that each have markup of their own, such as `<parameter=city>Paris</parameter>`.
//!
//! Strings are bare text there, so a value may hold what looks like its own end. A value is passed on while
//! there is no doubt where it ends. If there is, [`readings`](super::readings) decides once the reply is over.

use super::cursor::{Cursor, Halt, Progress, Read};
use super::literal::{Literal, push_escaped};
use super::readings;
use super::series::PartialCall;
use crate::dialect::{Fields, Padding, Pattern, Syntax, Wrapper};
use crate::schema::Types;
use crate::tool::{Signature, is_name_char};

const MAX_KEY_BYTES: usize = 128;

pub(super) struct FieldReader<'a> {
    pub(super) syntax: &'a Syntax,
    pub(super) fields: &'a Fields,
    pub(super) signature: &'a Signature,
}

/// What follows a call's head, or one of its values.
pub(super) enum Next<'a> {
    /// The cursor is at its value.
    Field { key: &'a str, wrapper: &'a Wrapper },
    /// The cursor is past the call's tail.
    End(End),
}

/// How a call ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    BeforeAnotherCall,
    /// All of the series' closers are there.
    Closed,
    /// Some are missing.
    Unclosed,
}

impl<'a> FieldReader<'a> {
    /// Reads the arguments and the call's tail.
    pub(super) fn read(&self, cursor: &mut Cursor<'a>, name: String, partial: &mut PartialCall) -> Read<()> {
        let mut next = self.next(cursor, &Pattern::default())?;
        partial.name = Some(name);
        let out = &mut partial.arguments;
        let mut used = Vec::new();
        out.push('{');
        while let Next::Field { key, wrapper } = next {
            push_key(out, key, used.is_empty());
            used.push(key);
            next = match cursor.attempt(|cursor| self.typed_value(cursor, key, wrapper))? {
                Some((json, next)) => {
                    out.push_str(&json);
                    next
                }
                None => self.text_value(cursor, wrapper, &used, out)?,
            };
        }
        out.push('}');
        Ok(())
    }

    /// Reads up to the next value, or to the end of the call.
    pub(super) fn next(&self, cursor: &mut Cursor<'a>, separator: &Pattern) -> Read<Next<'a>> {
        let field = cursor.attempt(|cursor| {
            cursor.markup(separator)?;
            cursor.markup(&self.fields.open)?;
            self.key(cursor)
        });
        match field? {
            Some(field) => Ok(field),
            None => self.end(cursor).map(Next::End),
        }
    }

    /// Reads a key and what opens its value. A declared key may hold any character.
    fn key(&self, cursor: &mut Cursor<'a>) -> Read<Next<'a>> {
        let start = cursor.skip_space().at;
        for parameter in &self.signature.parameters {
            let declared =
                |cursor: &mut Cursor<'a>| cursor.expect(&parameter.key).and_then(|()| self.wrapper(cursor));
            if let Some(wrapper) = cursor.attempt(declared)? {
                return Ok(Next::Field { key: &parameter.key, wrapper });
            }
        }
        let is_tagged = !self.fields.open.is_blank();
        while cursor.at - start < MAX_KEY_BYTES {
            match cursor.peek()? {
                c if is_name_char(c) || (is_tagged && !"\n<>".contains(c)) => cursor.at += c.len_utf8(),
                _ => break,
            }
            let key = &cursor.text[start..cursor.at];
            if let Some(wrapper) = cursor.attempt(|cursor| self.wrapper(cursor))? {
                return Ok(Next::Field { key, wrapper });
            }
        }
        Err(Halt::Mismatch)
    }

    /// Passes the longest opening of a wrapper that comes next.
    fn wrapper(&self, cursor: &mut Cursor<'a>) -> Read<&'a Wrapper> {
        let mut longest: Option<(usize, &Wrapper)> = None;
        for wrapper in &self.fields.wrappers {
            let mut ahead = *cursor;
            if ahead.eat_markup(&wrapper.open)? && longest.is_none_or(|(end, _)| ahead.at > end) {
                longest = Some((ahead.at, wrapper));
            }
        }
        let (end, wrapper) = longest.ok_or(Halt::Mismatch)?;
        cursor.at = end;
        Ok(wrapper)
    }

    fn end(&self, cursor: &mut Cursor<'a>) -> Read<End> {
        let Syntax { tail, close, .. } = self.syntax;
        let start = cursor.at;
        let has_tail = cursor.eat_markup(tail)?;
        if !has_tail {
            cursor.closers(tail)?;
        }
        let mut ahead = *cursor;
        if self.another_call_follows(ahead)? {
            return Ok(if has_tail { End::BeforeAnotherCall } else { End::Unclosed });
        }
        if has_tail && (ahead.eat_markup(close)? || ahead.has_ended()?) {
            return Ok(End::Closed);
        }
        ahead.closers(close)?;
        // Once a closer has been written, a limit can't have cut an argument off.
        if has_tail || ahead.has_ended()? || (cursor.at > start && ahead.rest().trim().is_empty()) {
            Ok(End::Unclosed)
        } else {
            Err(Halt::Mismatch)
        }
    }

    fn another_call_follows(&self, mut cursor: Cursor) -> Read<bool> {
        let Some(separator) = &self.syntax.separator else { return Ok(false) };
        Ok(cursor.eat_markup(separator)? && cursor.eat_markup(&self.syntax.head)?)
    }

    /// Reads a value that is not bare text, and what follows it. The wrapper and the schema say if it may be one.
    pub(super) fn typed_value(
        &self,
        cursor: &mut Cursor<'a>,
        key: &str,
        wrapper: &Wrapper,
    ) -> Read<(String, Next<'a>)> {
        let declared = self.signature.parameter(key).map_or(Types::ALL, |parameter| parameter.types);
        let allowed = match (wrapper.holds_bare_text, wrapper.types & declared) {
            (false, _) => Types::ALL,
            _ if wrapper.types == Types::STRING => Types::NONE,
            (_, both) if both.has(Types::STRING) => both.without(Types::STRING),
            _ => Types::ALL.without(Types::STRING),
        };
        if allowed == Types::NONE {
            return Err(Halt::Mismatch);
        }
        let mut json = String::new();
        let types =
            Literal { notation: &self.syntax.notation, mends: false, out: &mut json }.value(cursor)?;
        let is_fraction = types == Types::NUMBER && json.contains(['.', 'e', 'E']);
        if !allowed.has(if is_fraction { Types::FRACTION } else { types }) {
            return Err(Halt::Mismatch);
        }
        cursor.closers(&wrapper.close)?;
        Ok((json, self.next(cursor, &self.fields.separator)?))
    }

    /// Reads a value of bare text as a string, and what follows it.
    fn text_value(
        &self,
        cursor: &mut Cursor<'a>,
        wrapper: &'a Wrapper,
        used: &[&'a str],
        out: &mut String,
    ) -> Read<Next<'a>> {
        if !wrapper.holds_bare_text {
            return Err(Halt::Mismatch);
        }
        skip_padding(cursor, wrapper)?;
        let start = *cursor;
        let outcome = self.certain_end(cursor, wrapper, used);
        let text = without_padding(&start.text[start.at..cursor.at], wrapper);
        out.push('"');
        push_escaped(out, text);
        if let Some((after, next)) = outcome? {
            out.push('"');
            *cursor = after;
            return Ok(next);
        }

        cursor.settled()?;
        let reading = readings::best(self, start, wrapper, used).ok_or(Halt::Mismatch)?;
        push_escaped(out, reading.first_value.get(text.len()..).unwrap_or_default());
        out.push('"');
        for (key, json) in &reading.later_fields {
            push_key(out, key, false);
            out.push_str(json);
        }
        cursor.at = reading.end;
        Ok(Next::End(End::Closed))
    }

    /// Moves over the text that is part of the value in every reading. If the value plainly ends there, it gives
    /// what follows, and the place after that.
    fn certain_end(
        &self,
        cursor: &mut Cursor<'a>,
        wrapper: &Wrapper,
        used: &[&str],
    ) -> Read<Option<(Cursor<'a>, Next<'a>)>> {
        let tags = self.tags(wrapper);
        while cursor.seek(&tags)? == Some(0) {
            let mut ahead = *cursor;
            let Some(next) = ahead.attempt(|cursor| self.after_value(cursor, wrapper))? else {
                cursor.at += cursor.peek()?.len_utf8();
                continue;
            };
            let is_certain = match next {
                Next::Field { key, .. } => !used.contains(&key) && !self.forbids(key),
                Next::End(End::Unclosed) => false,
                Next::End(end) => {
                    self.missing(used) == 0 && !self.stray_closer_follows(ahead, wrapper, end)?
                }
            };
            return Ok(is_certain.then_some((ahead, next)));
        }
        Ok(None)
    }

    /// What closes a value, and then the other tags that put its end in doubt.
    pub(super) fn tags<'b>(&'b self, wrapper: &'b Wrapper) -> Vec<&'b str> {
        let Syntax { opens, head, tail, .. } = self.syntax;
        let others = [&self.fields.open, tail, &opens[0], head].into_iter().filter_map(Pattern::marker);
        wrapper.close.first_text().into_iter().chain(others).collect()
    }

    pub(super) fn after_value(&self, cursor: &mut Cursor<'a>, wrapper: &Wrapper) -> Read<Next<'a>> {
        cursor.pieces(wrapper.close.trimmed())?;
        self.next(cursor, &self.fields.separator)
    }

    pub(super) fn forbids(&self, key: &str) -> bool {
        self.signature.is_closed && self.signature.parameter(key).is_none()
    }

    /// How many required arguments are not among these.
    pub(super) fn missing(&self, used: &[&str]) -> usize {
        let parameters = self.signature.parameters.iter();
        parameters
            .filter(|parameter| parameter.is_required && !used.contains(&parameter.key.as_str()))
            .count()
    }

    /// Whether the text after a call ends a value that it never opened. The call's end was then part of that value.
    pub(super) fn stray_closer_follows(
        &self,
        mut cursor: Cursor<'a>,
        wrapper: &Wrapper,
        end: End,
    ) -> Read<bool> {
        if end == End::BeforeAnotherCall {
            return Ok(false);
        }
        let leads: Vec<_> = self.syntax.leads().collect();
        let mut markers = Vec::from_iter(wrapper.close.first_text());
        markers.extend(leads.iter().filter_map(Pattern::marker));
        while let Some(marker) = cursor.seek(&markers)? {
            let mut ahead = cursor;
            if marker == 0 && ahead.attempt(|cursor| self.after_value(cursor, wrapper))?.is_some() {
                // A lone quote at the very end is more likely the text's own.
                return Ok(ahead.at > cursor.at + markers[0].len() || ahead.progress == Progress::Cut);
            }
            for lead in leads.iter().filter(|lead| lead.marker().is_some()) {
                if { cursor }.eat_markup(lead)? {
                    return Ok(false);
                }
            }
            cursor.at += cursor.peek()?.len_utf8();
        }
        Ok(false)
    }
}

fn push_key(out: &mut String, key: &str, is_first: bool) {
    out.push_str(if is_first { "\"" } else { ",\"" });
    push_escaped(out, key);
    out.push_str("\":");
}

pub(super) fn skip_padding(cursor: &mut Cursor, wrapper: &Wrapper) -> Read<()> {
    match &wrapper.padding {
        Padding::Exactly { before, .. } => cursor.eat(before).map(drop),
        Padding::Any => cursor.skip_space().peek().map(drop),
    }
}

/// Takes the padding off a value's end, or as much of that as has come.
pub(super) fn without_padding<'a>(text: &'a str, wrapper: &Wrapper) -> &'a str {
    match &wrapper.padding {
        Padding::Exactly { after, .. } => {
            let starts = (1..=after.len()).rev().filter_map(|length| after.get(..length));
            starts.filter_map(|start| text.strip_suffix(start)).next().unwrap_or(text)
        }
        Padding::Any => text.trim_end(),
    }
}
