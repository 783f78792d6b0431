//! One way of writing tool calls, as data. The reply's reader and its grammar both follow it.

use serde_json::{Value, json};

use super::pattern::{Pattern, Piece};
use crate::schema::Types;

/// A series of calls is `open call (separator call)* close`, and a call is `head arguments tail`.
/// White space between any two of those is free.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Syntax {
    /// Any of these. The first is the one that is written.
    pub(crate) opens: Vec<Pattern>,
    pub(crate) head: Pattern,
    pub(crate) arguments: Arguments,
    pub(crate) tail: Pattern,
    /// `None` if a turn has only one call.
    pub(crate) separator: Option<Pattern>,
    pub(crate) close: Pattern,
    pub(crate) notation: Notation,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Arguments {
    /// One object: `{"city": "Paris"}`.
    Object,
    /// An object that names the tool too: `{"name": "weather", "arguments": {…}}`. Its `{` ends the head.
    Envelope(Envelope),
    /// Each in markup of its own: `<parameter=city>Paris</parameter>`.
    Fields(Fields),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Envelope {
    pub(crate) name_key: String,
    pub(crate) arguments_key: String,
    /// Members that mean nothing to a client, such as an id.
    pub(crate) other_keys: Vec<String>,
}

/// The arguments are `field (separator field)*`, and a field is `open`, its key, and its value in a wrapper.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fields {
    pub(crate) open: Pattern,
    pub(crate) separator: Pattern,
    pub(crate) wrappers: Vec<Wrapper>,
}

/// What stands around a field's value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Wrapper {
    /// The values that it is used for.
    pub(crate) types: Types,
    /// All that stands between the key and the value.
    pub(crate) open: Pattern,
    pub(crate) padding: Padding,
    pub(crate) close: Pattern,
    /// A string in it has no quotes or escapes, so only `close` shows its end.
    pub(crate) holds_bare_text: bool,
}

/// The white space inside a wrapper that is no part of the value.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Padding {
    Exactly { before: String, after: String },
    Any,
}

/// How values are spelled, beyond what JSON allows.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Notation {
    /// As Python prints them, with single quotes, `True` and `None`.
    pub(crate) python: bool,
    pub(crate) bare_keys: bool,
    /// What stands before and after a string, in place of quotes and escapes.
    pub(crate) delimiters: Option<(String, String)>,
}

impl Envelope {
    pub(crate) fn new(name_key: &str, arguments_key: &str) -> Self {
        Self { name_key: name_key.into(), arguments_key: arguments_key.into(), other_keys: Vec::new() }
    }
}

impl Wrapper {
    /// From the markup before a value and after it, with any padding.
    pub(crate) fn new(types: Types, open: &str, close: &str) -> Self {
        let solid_open = open.trim_end();
        let solid_close = close.trim_start();
        let before = &open[solid_open.len()..];
        let after = &close[..close.len() - solid_close.len()];
        Self {
            types,
            open: Pattern::new(solid_open),
            padding: Padding::Exactly { before: before.into(), after: after.into() },
            close: Pattern::new(solid_close.trim_end()),
            holds_bare_text: !solid_close.is_empty(),
        }
    }
}

impl Syntax {
    /// Calls with a JSON object of arguments, one after another.
    pub(crate) fn new(head: &str, tail: &str) -> Self {
        Self {
            opens: vec![Pattern::default()],
            head: Pattern::new(head),
            arguments: Arguments::Object,
            tail: Pattern::new(tail),
            separator: Some(Pattern::default()),
            close: Pattern::default(),
            notation: Notation::default(),
        }
    }

    pub(crate) fn enveloped(head: &str, envelope: Envelope, tail: &str) -> Self {
        Self { arguments: Arguments::Envelope(envelope), ..Self::new(&format!("{head}{{"), tail) }
    }

    /// Python's calls with keyword arguments: `weather(city="Paris")`.
    pub(crate) fn pythonic() -> Self {
        let wrapper = Wrapper::new(Types::ALL, "=", "");
        let fields =
            Fields { open: Pattern::default(), separator: Pattern::new(", "), wrappers: vec![wrapper] };
        Self {
            arguments: Arguments::Fields(fields),
            notation: Notation { python: true, ..Notation::default() },
            ..Self::new(&format!("{}(", super::NAME), ")")
        }
    }

    /// Puts markup around the series, and between its calls.
    pub(crate) fn within(self, open: &str, separator: &str, close: &str) -> Self {
        let separator = Some(Pattern::new(separator));
        Self { opens: vec![Pattern::new(open)], separator, close: Pattern::new(close), ..self }
    }

    /// All that stands before the first call's arguments, for each way to open the series.
    pub(crate) fn leads(&self) -> impl Iterator<Item = Pattern> {
        self.opens.iter().map(|open| open.clone() + &Pattern::gap() + &self.head)
    }

    /// All that stands after the last call's arguments.
    pub(crate) fn trail(&self) -> Pattern {
        self.tail.clone() + &Pattern::gap() + &self.close
    }

    /// Every fixed text in it.
    pub(crate) fn texts(&self) -> Vec<&str> {
        let mut patterns = Vec::from_iter(self.opens.iter().chain(&self.separator));
        patterns.extend([&self.head, &self.tail, &self.close]);
        if let Arguments::Fields(fields) = &self.arguments {
            patterns.extend([&fields.open, &fields.separator]);
            patterns.extend(fields.wrappers.iter().flat_map(|wrapper| [&wrapper.open, &wrapper.close]));
        }
        let delimiters = self.notation.delimiters.iter().flat_map(|(open, close)| [open.as_str(), close]);
        patterns.into_iter().flat_map(Pattern::texts).chain(delimiters).collect()
    }

    /// Writes calls, each a name and its arguments, as the model would.
    pub(crate) fn write(&self, calls: &[(&str, &Value)]) -> String {
        let mut text = String::new();
        for (index, &(name, arguments)) in calls.iter().enumerate() {
            let before = match (index, &self.separator) {
                (0, _) => self.opens[0].clone(),
                (_, Some(separator)) => separator.clone(),
                (_, None) => self.close.clone() + &Piece::Gap("\n".into()).into() + &self.opens[0],
            };
            text += &(before + &self.head).write(name, index);
            text += &match &self.arguments {
                Arguments::Object => spaced_json(arguments),
                Arguments::Envelope(Envelope { name_key, arguments_key, .. }) => {
                    spaced_json(&json!({name_key: name, arguments_key: arguments}))[1..].to_owned()
                }
                Arguments::Fields(fields) => fields.write(arguments),
            };
            text += &self.tail.write(name, index);
        }
        text + &self.close.write("", 0)
    }
}

impl Fields {
    fn write(&self, arguments: &Value) -> String {
        let plain = |pattern: &Pattern| pattern.write("", 0);
        let field = |(key, value): (&String, &Value)| {
            let fitting = self.wrappers.iter().find(|wrapper| wrapper.types.has(Types::of(value)));
            let wrapper = fitting.unwrap_or(&self.wrappers[0]);
            let mut text = match value {
                Value::String(text) if wrapper.holds_bare_text => text.clone(),
                _ => spaced_json(value),
            };
            if let Padding::Exactly { before, after } = &wrapper.padding {
                text = format!("{before}{text}{after}");
            }
            [plain(&self.open), key.clone(), plain(&wrapper.open), text, plain(&wrapper.close)].concat()
        };
        arguments
            .as_object()
            .into_iter()
            .flatten()
            .map(field)
            .collect::<Vec<_>>()
            .join(&plain(&self.separator))
    }
}

/// JSON with a space after each comma and colon, as templates write it and so as models expect it.
pub(crate) fn spaced_json(value: &Value) -> String {
    let joined = |parts: Vec<String>| parts.join(", ");
    match value {
        Value::Array(items) => format!("[{}]", joined(items.iter().map(spaced_json).collect())),
        Value::Object(members) => {
            let member = |(key, value): (&String, _)| format!("{}: {}", json!(key), spaced_json(value));
            format!("{{{}}}", joined(members.iter().map(member).collect()))
        }
        scalar => scalar.to_string(),
    }
}
