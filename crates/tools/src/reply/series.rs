//! Reads a series of calls in one syntax.

use std::sync::LazyLock;

use super::cursor::{Cursor, Halt, Read};
use super::fields::FieldReader;
use super::literal::{self, Literal};
use crate::dialect::{Arguments, Envelope, Pattern, Syntax};
use crate::schema::Types;
use crate::tool::{Signature, Tool, is_name};

/// A call, as far as it has been read. Reading more of the reply only ever adds to it.
#[derive(Clone, Debug, Default)]
pub(super) struct PartialCall {
    /// Where its markup starts.
    pub(super) start: usize,
    /// Set once the text is plainly a call.
    pub(super) name: Option<String>,
    /// The start of a JSON object.
    pub(super) arguments: String,
    /// Where it ends, once it is whole.
    pub(super) end: Option<usize>,
}

pub(super) struct Series<'a> {
    pub(super) syntax: &'a Syntax,
    pub(super) tools: &'a [Tool],
    /// The markup is too slight to tell a call by, so the name must be a tool's.
    pub(super) needs_known_name: bool,
    /// Those that have a name. Only the last may not be whole.
    pub(super) partials: Vec<PartialCall>,
}

impl<'a> Series<'a> {
    /// `lead` is all that stands before the first call's arguments. On a mismatch, the cursor is where it arose.
    pub(super) fn read(&mut self, cursor: &mut Cursor<'a>, lead: &Pattern) -> Read<()> {
        self.call(cursor, lead)?;
        if let Some(separator) = &self.syntax.separator {
            let lead = separator.clone() + &Pattern::gap() + &self.syntax.head;
            self.needs_known_name |= lead.marker().is_none() && self.syntax.close.is_blank();
            loop {
                let before = *cursor;
                let count = self.partials.len();
                match self.call(cursor.skip_space(), &lead) {
                    Err(Halt::Mismatch) if self.partials.len() == count => {
                        *cursor = before;
                        break;
                    }
                    outcome => outcome?,
                }
            }
        }
        cursor.closers(&self.syntax.close)
    }

    fn call(&mut self, cursor: &mut Cursor<'a>, lead: &Pattern) -> Read<()> {
        let mut partial = PartialCall { start: cursor.at, ..PartialCall::default() };
        let outcome = cursor.markup(lead).and_then(|name| self.arguments(cursor, name, &mut partial));
        if outcome.is_ok() {
            partial.end = Some(cursor.at);
        }
        if partial.name.is_some() {
            self.partials.push(partial);
        }
        outcome
    }

    /// Reads the arguments and the tail.
    fn arguments(&self, cursor: &mut Cursor<'a>, name: Option<&str>, partial: &mut PartialCall) -> Read<()> {
        let syntax = self.syntax;
        match &syntax.arguments {
            Arguments::Envelope(envelope) => {
                self.envelope(cursor, envelope, partial, false)?;
                // Small models lose count of their braces.
                while !syntax.tail.is_blank() && cursor.attempt(|cursor| cursor.expect("}"))?.is_some() {}
            }
            Arguments::Object => {
                let name = self.checked(name)?;
                let is_empty = cursor.has_ended()?
                    || (!syntax.tail.is_blank() && { *cursor }.eat_markup(&syntax.tail)?);
                if is_empty && !self.needs_known_name {
                    partial.name = Some(name);
                    partial.arguments = "{}".into();
                } else {
                    self.object(cursor, Some(name), partial)?;
                }
            }
            Arguments::Fields(fields) => {
                let name = self.checked(name)?;
                let signature = self.signature(&name);
                return FieldReader { syntax, fields, signature }.read(cursor, name, partial);
            }
        }
        cursor.closers(&syntax.tail)
    }

    fn tool(&self, name: &str) -> Option<&'a Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    fn signature(&self, name: &str) -> &'a Signature {
        static UNKNOWN: LazyLock<Signature> = LazyLock::new(Signature::default);
        self.tool(name).map_or(&UNKNOWN, Tool::signature)
    }

    /// A call to a tool that does not exist is still passed on, so that the client can tell the model.
    fn checked(&self, name: Option<&str>) -> Read<String> {
        let fits = |name: &&str| is_name(name) && (!self.needs_known_name || self.tool(name).is_some());
        name.filter(fits).map(str::to_owned).ok_or(Halt::Mismatch)
    }

    fn literal<'b>(&'b self, out: &'b mut String) -> Literal<'b> {
        Literal { notation: &self.syntax.notation, mends: true, out }
    }

    fn object(&self, cursor: &mut Cursor, name: Option<String>, partial: &mut PartialCall) -> Read<()> {
        if cursor.skip_space().peek()? != '{' {
            return Err(Halt::Mismatch);
        }
        partial.name = name;
        self.literal(&mut partial.arguments).value(cursor).map(drop)
    }

    /// Reads the members in any order, under the usual keys as well as the dialect's own.
    fn envelope(
        &self,
        cursor: &mut Cursor,
        keys: &Envelope,
        partial: &mut PartialCall,
        is_inner: bool,
    ) -> Read<()> {
        let mut name = None;
        let mut has_strange_keys = false;
        while !cursor.skip_space().eat("}")? {
            let mut key = String::new();
            self.literal(&mut key).key(cursor)?;
            let key = key.trim_matches('"');
            let is_object = cursor.skip_space().peek()? == '{';
            let is_arguments = [&keys.arguments_key, "arguments", "parameters"].contains(&key);
            if is_arguments && is_object && partial.arguments.is_empty() {
                self.object(cursor, name.clone(), partial)?;
            } else if key == "function"
                && is_object
                && !is_inner
                && partial.arguments.is_empty()
                && name.is_none()
            {
                cursor.expect("{")?;
                self.envelope(cursor, keys, partial, true)?;
            } else if [&keys.name_key, "name", "function"].contains(&key)
                && name.is_none()
                && partial.name.is_none()
            {
                name = Some(self.checked(self.text(cursor)?.as_deref())?);
            } else if is_arguments && partial.arguments.is_empty() {
                partial.arguments = quoted_arguments(self.text(cursor)?)?;
            } else {
                let is_expected =
                    ["id", "type"].contains(&key) || keys.other_keys.iter().any(|own| own == key);
                has_strange_keys |= !is_expected;
                // An answer in JSON should not be held back for longer than it could be a call.
                if has_strange_keys && name.is_none() && partial.name.is_none() && self.needs_known_name {
                    return Err(Halt::Mismatch);
                }
                self.literal(&mut String::new()).value(cursor)?;
            }
            if !cursor.skip_space().eat(",")? {
                self.literal(&mut String::new()).close(cursor, "}")?;
                break;
            }
        }
        if partial.arguments.is_empty() {
            if has_strange_keys {
                return Err(Halt::Mismatch);
            }
            partial.arguments = "{}".into();
        }
        partial.name = Some(partial.name.take().or(name).ok_or(Halt::Mismatch)?);
        Ok(())
    }

    /// Reads a string or a null.
    fn text(&self, cursor: &mut Cursor) -> Read<Option<String>> {
        let mut json = String::new();
        let types = self.literal(&mut json).value(cursor)?;
        if !types.has(Types::STRING | Types::NULL) {
            return Err(Halt::Mismatch);
        }
        serde_json::from_str(&json).map_err(|_| Halt::Mismatch)
    }
}

/// Arguments that the model wrote as OpenAI's API has them, in a string.
fn quoted_arguments(text: Option<String>) -> Read<String> {
    match text.filter(|text| !text.trim().is_empty()) {
        Some(text) => literal::parse(&text).filter(|json| json.starts_with('{')).ok_or(Halt::Mismatch),
        None => Ok("{}".into()),
    }
}
