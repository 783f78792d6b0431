//! transformers' `tojson` filter, which is Python's `json.dumps`, and a filter that reads JSON.

use celer_allowance::JsonSize;
use minijinja::value::{Rest, Serde, ValueKind, ValueOrKwargs};
use minijinja::{Error, State, Value};

use crate::budget::pay;
use crate::builtins::bind;
use crate::jinja::invalid;
use crate::repr::{Text, as_float, children, float_repr};

const MAX_INDENT: usize = 1024;

struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    comma: String,
    colon: String,
    sort_keys: bool,
}

pub(crate) fn tojson(state: &State, value: &Value, args: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let [ensure_ascii, indent, separators, sort_keys] =
        bind(&args.into_values(), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.map(|indent| match (indent.as_str(), indent.as_i64()) {
        (Some(text), _) if text.len() <= MAX_INDENT => Ok(text.to_owned()),
        (_, Some(width)) if width <= MAX_INDENT as i64 => Ok(" ".repeat(width.max(0) as usize)),
        _ => Err(invalid(format!("indent must be a string or a number, {MAX_INDENT} wide at most"))),
    });
    let indent = indent.transpose()?;
    let separator = |index, default: &str| match &separators {
        None => Ok(default.to_owned()),
        Some(pair) => pair.get_item_by_index(index).and_then(|item| {
            item.as_str().map(str::to_owned).ok_or_else(|| invalid("separators must be two strings"))
        }),
    };
    let style = Style {
        ensure_ascii: ensure_ascii.is_some_and(|flag| flag.is_true()),
        comma: separator(0, if indent.is_some() { "," } else { ", " })?,
        colon: separator(1, ": ")?,
        indent,
        sort_keys: sort_keys.is_some_and(|flag| flag.is_true()),
    };
    let mut text = Text::new(state);
    style.write(&mut text, value, 0)?;
    Ok(text.out)
}

/// The value that a text spells in JSON, or else the text itself.
pub(crate) fn json_or_text(state: &State, value: Value) -> Result<Value, Error> {
    let Some(text) = value.as_str() else { return Ok(value) };
    pay(state, 2, JsonSize::of_text(text.as_bytes()).parsed())?;
    Ok(serde_json::from_str::<serde_json::Value>(text).map_or(value, |parsed| Serde(parsed).into()))
}

impl Style {
    fn write(&self, text: &mut Text, value: &Value, depth: usize) -> Result<(), Error> {
        text.enter(depth)?;
        let (open, close) = match value.kind() {
            ValueKind::Map => ('{', '}'),
            ValueKind::Seq | ValueKind::Iterable => ('[', ']'),
            _ => {
                match value.as_str() {
                    Some(string) => self.quote(&mut text.out, string),
                    None => text.out.push_str(&scalar(value)?),
                }
                return Ok(());
            }
        };
        let mut items = children(value);
        if self.sort_keys && value.kind() == ValueKind::Map {
            let mut sorted: Vec<_> = items.collect();
            sorted.sort_by(|a, b| a.0.cmp(&b.0));
            items = Box::new(sorted.into_iter());
        }
        text.out.push(open);
        let mut empty = true;
        for (key, item) in items {
            if !std::mem::take(&mut empty) {
                text.out.push_str(&self.comma);
            }
            self.new_line(&mut text.out, depth + 1);
            if let Some(key) = key {
                let key = key.as_str().map_or_else(|| scalar(&key), |key| Ok(key.to_owned()))?;
                self.quote(&mut text.out, &key);
                text.out.push_str(&self.colon);
            }
            self.write(text, &item, depth + 1)?;
        }
        if !empty {
            self.new_line(&mut text.out, depth);
        }
        text.out.push(close);
        Ok(())
    }

    fn new_line(&self, out: &mut String, depth: usize) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }

    fn quote(&self, out: &mut String, string: &str) {
        // serde_json escapes what Python does when it leaves non-ASCII alone.
        let quoted = serde_json::Value::from(string).to_string();
        if !self.ensure_ascii {
            return out.push_str(&quoted);
        }
        for c in quoted.chars() {
            match c {
                ' '..='~' => out.push(c),
                _ => out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}"))),
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match (value.kind(), as_float(value)) {
        (_, Some(number)) => float_repr(number).replace("inf", "Infinity").replace("nan", "NaN"),
        (ValueKind::Number, _) => value.to_string(),
        (ValueKind::Bool, _) => value.is_true().to_string(),
        (ValueKind::None, _) => "null".to_owned(),
        (kind, _) => return Err(invalid(format!("a value of type {kind} cannot be written as JSON"))),
    })
}
