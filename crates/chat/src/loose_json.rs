//! JSON as models write it: with Python's quotes and constants, raw newlines and trailing commas.

use serde_json::Value;

use crate::dialect::Place;

/// The value that the whole text spells.
pub(crate) fn parse(text: &str) -> Option<Value> {
    match text.trim() {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        text if text.starts_with(['{', '[']) => {
            prefix(text).filter(|(_, rest)| rest.is_empty()).map(|(value, _)| value)
        }
        text => serde_json::from_str(text).ok(),
    }
}

/// The object or array at the start of the text, and what follows it.
pub(crate) fn prefix(text: &str) -> Option<(Value, &str)> {
    let mut rest = Some(text.trim_start()).filter(|text| text.starts_with(['{', '[']))?;
    let (mut strict, mut depth) = (String::new(), 0);
    loop {
        let constants = [("True", "true"), ("False", "false"), ("None", "null")];
        if let Some((after, json)) =
            constants.iter().find_map(|(py, json)| Some((rest.strip_prefix(py)?, json)))
        {
            strict.push_str(json);
            rest = after;
        }
        let c = rest.chars().next()?;
        rest = &rest[c.len_utf8()..];
        match c {
            '"' | '\'' => rest = copy_string(rest, c, &mut strict)?,
            ',' if rest.trim_start().starts_with(['}', ']']) => {}
            _ => strict.push(c),
        }
        depth += i32::from(matches!(c, '{' | '[')) - i32::from(matches!(c, '}' | ']'));
        if depth == 0 {
            return Some((serde_json::from_str(&strict).ok()?, rest));
        }
    }
}

/// Copies a string whose opening quote has been read, and returns what follows its closing one.
fn copy_string<'a>(text: &'a str, quote: char, strict: &mut String) -> Option<&'a str> {
    strict.push('"');
    let mut chars = text.chars();
    loop {
        match chars.next()? {
            c if c == quote => break,
            '"' => strict.push_str("\\\""),
            '\\' => match chars.next()? {
                '\'' => strict.push('\''),
                c @ ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') => strict.extend(['\\', c]),
                // A regular expression or a path whose backslash was not doubled.
                c => strict.extend(['\\', '\\', c]),
            },
            c if c < ' ' => strict.push_str(&format!("\\u{:04x}", u32::from(c))),
            c => strict.push(c),
        }
    }
    strict.push('"');
    Some(chars.as_str())
}

/// Where some JSON, with perhaps a name before it, stands after more of its text.
pub(crate) fn advance(mut place: Place, text: &str) -> Place {
    let mut bytes = text.bytes();
    while let Some(byte) = bytes.next() {
        match (place, byte) {
            (Place::Head, b'{') => place = Place::Between,
            (Place::Between, b'"' | b'\'') => place = Place::Value(byte),
            (Place::Value(_), b'\\') => _ = bytes.next(),
            (Place::Value(quote), _) if byte == quote => place = Place::Between,
            _ => {}
        }
    }
    place
}
