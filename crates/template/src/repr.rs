//! Python's `str` and `repr`.

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

use crate::jinja::invalid;

/// As deep as serde_json lets a request be, and a little for what a template wraps around it.
pub(crate) const MAX_DEPTH: usize = 150;

/// Text being built from a value. It pays as it grows, since shared parts can make it huge.
pub(crate) struct Text<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    pub(crate) out: String,
    paid: usize,
}

impl<'a, 'template, 'env> Text<'a, 'template, 'env> {
    pub(crate) fn new(state: &'a State<'template, 'env>) -> Self {
        Self { state, out: String::new(), paid: 0 }
    }

    /// Pays for one more value, and for the text written since the last.
    pub(crate) fn enter(&mut self, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid("a value is nested too deeply"));
        }
        let unpaid = self.out.len() - std::mem::replace(&mut self.paid, self.out.len());
        self.state.consume_fuel(1 + unpaid as u64 / 64)
    }

    fn repr(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        self.enter(depth)?;
        let (open, close) = match value.kind() {
            ValueKind::Map => ("{", "}"),
            _ if value.is_tuple() => ("(", if value.len() == Some(1) { ",)" } else { ")" }),
            ValueKind::Seq | ValueKind::Iterable => ("[", "]"),
            _ => {
                self.out.push_str(&scalar_repr(value));
                return Ok(());
            }
        };
        self.out.push_str(open);
        for (index, (key, item)) in children(value).enumerate() {
            if index > 0 {
                self.out.push_str(", ");
            }
            if let Some(key) = key {
                self.repr(&key, depth + 1)?;
                self.out.push_str(": ");
            }
            self.repr(&item, depth + 1)?;
        }
        self.out.push_str(close);
        Ok(())
    }
}

/// A dict's keys and values, or a list's items with no keys. Anything else has none.
pub(crate) fn children(value: &Value) -> Box<dyn Iterator<Item = (Option<Value>, Value)>> {
    let object = value.as_object();
    if value.kind() == ValueKind::Map {
        let pairs = object.and_then(|object| object.try_iter_pairs());
        Box::new(pairs.into_iter().flatten().map(|(key, item)| (Some(key), item)))
    } else {
        Box::new(object.and_then(|object| object.try_iter()).into_iter().flatten().map(|item| (None, item)))
    }
}

/// Python's `str(value)`.
pub(crate) fn to_str(state: &State, value: &Value) -> Result<String, Error> {
    if value.is_undefined() || value.kind() == ValueKind::String {
        return Ok(value.as_str().unwrap_or_default().to_owned());
    }
    let mut text = Text::new(state);
    text.repr(value, 0)?;
    Ok(text.out)
}

fn scalar_repr(value: &Value) -> String {
    match (value.as_str(), as_float(value)) {
        (Some(text), _) => quote(text),
        (_, Some(number)) => float_repr(number),
        _ if value.is_undefined() => "Undefined".to_owned(),
        _ => value.to_string(),
    }
}

pub(crate) fn as_float(value: &Value) -> Option<f64> {
    if value.is_number() && !value.is_integer() { f64::try_from(value.clone()).ok() } else { None }
}

/// The shortest digits that round-trip. Rust switches to an exponent where Python does, but spells it
/// differently.
pub(crate) fn float_repr(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    let Some((digits, exponent)) = text.split_once('e') else { return text };
    let (sign, exponent) = exponent.strip_prefix('-').map_or(('+', exponent), |rest| ('-', rest));
    format!("{digits}e{sign}{exponent:0>2}")
}

fn quote(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(quote);
    for c in text.chars() {
        match (c, u32::from(c)) {
            ('\\' | '\n' | '\r' | '\t', _) => out.extend(c.escape_default()),
            _ if c == quote => out.extend(['\\', c]),
            _ if is_printable(c) => out.push(c),
            (_, code @ ..=0xFF) => out.push_str(&format!("\\x{code:02x}")),
            (_, code @ ..=0xFFFF) => out.push_str(&format!("\\u{code:04x}")),
            (_, code) => out.push_str(&format!("\\U{code:08x}")),
        }
    }
    out.push(quote);
    out
}

/// Rust's debug escaping has Python's rule, except for a combining mark at the very start of a string.
fn is_printable(c: char) -> bool {
    matches!(c, ' '..='~') || format!("a{c}").escape_debug().nth(1) == Some(c)
}
