//! Reads the `response_template` of a tokenizer's config as a dialect.
//!
//! transformers runs its regular expressions over the reply. Here they are turned into the same data as any other
//! dialect's, so that calls stream, can be enforced, and may hold their own tags.

mod markup;

use anyhow::{Context, Result, bail, ensure};
use celer_template::REASONING_FIELDS;
use serde_json::Value;

use self::markup::{Markup, delimiter};
use super::{Arguments, Envelope, Fields, Frame, Notation, Padding, Pattern, Piece, Syntax, Wrapper};
use crate::schema::Types;

pub(super) struct Declared {
    /// One for each way to open a call.
    pub(super) syntaxes: Vec<Syntax>,
    reasoning_marks: Option<(String, String)>,
    answer_opens: Vec<Pattern>,
    breaks: Vec<String>,
}

impl Declared {
    pub(super) fn read(template: &Value) -> Result<Self> {
        ensure!(template.get("version").is_none_or(|version| version == 1), "its version is not 1");
        let fields = template["fields"].as_object().context("it has no fields")?;
        let spellings = |field: &Value, side| -> Result<Vec<String>> {
            let written =
                delimiter(field, side, "")?.into_iter().map(|pattern| pattern.write("", 0).trim().to_owned());
            Ok(written.filter(|text| !text.is_empty()).collect())
        };
        let reasoning = REASONING_FIELDS.iter().find_map(|name| fields.get(*name)).unwrap_or(&Value::Null);
        let opens = spellings(reasoning, "open")?;
        let closes = spellings(reasoning, "close")?;
        let content = fields.get("content").unwrap_or(&Value::Null);
        Ok(Self {
            syntaxes: fields
                .get("tool_calls")
                .map_or(Ok(Vec::new()), syntaxes)
                .context("its tool_calls can't be followed")?,
            reasoning_marks: opens.into_iter().zip(closes).next(),
            answer_opens: delimiter(content, "open", "")?
                .into_iter()
                .filter(|open| open.first_text().is_some())
                .collect(),
            breaks: spellings(content, "close")?,
        })
    }

    /// The template's frame, with what is declared put in.
    pub(super) fn frame(&self, mut frame: Frame) -> Frame {
        if let Some((open, close)) = self.reasoning_marks.clone() {
            frame = Frame { reasoning_open: open, reasoning_close: close, reasons: true, ..frame };
        }
        frame.answer_opens.extend(self.answer_opens.iter().cloned());
        frame.breaks.extend(self.breaks.iter().cloned());
        frame
    }
}

/// The path in a placeholder such as `{content.name}`.
fn placeholder(value: &Value) -> Option<&str> {
    value.as_str()?.strip_prefix('{')?.strip_suffix('}')
}

fn syntaxes(field: &Value) -> Result<Vec<Syntax>> {
    // The transform says where a call's name and arguments come from.
    let function = field["transform"].get("function").unwrap_or(&field["transform"]);
    let name = placeholder(&function["name"]);
    let arguments = placeholder(&function["arguments"]);
    let key = |path: Option<&str>, usual: &str| {
        path.map_or(usual, |path| path.trim_start_matches("content.")).to_owned()
    };
    let envelope = Envelope::new(&key(name, "name"), &key(arguments, "arguments"));
    let opens = delimiter(field, "open", name.unwrap_or_default())?;
    ensure!(!opens.is_empty(), "nothing opens them");
    let close = delimiter(field, "close", "")?.into_iter().next().unwrap_or_default();
    opens.into_iter().map(|open| syntax(field, open, close.clone(), &envelope)).collect()
}

fn syntax(field: &Value, open: Pattern, close: Pattern, envelope: &Envelope) -> Result<Syntax> {
    let settings = &field["content_args"];
    let has_name = open.0.contains(&Piece::Name);
    let named = |arguments, notation| Syntax {
        head: open.clone(),
        arguments,
        tail: close.clone(),
        notation,
        ..Syntax::new("", "")
    };
    let python = Notation { python: true, ..Notation::default() };
    Ok(match field["content"].as_str().unwrap_or("text") {
        "python-call-list" => list(Syntax::pythonic(), open, &close),
        "json" if has_name => named(Arguments::Object, notation(settings)),
        "json" => {
            let call = Syntax { notation: notation(settings), ..Syntax::enveloped("", envelope.clone(), "") };
            if field["transform_each"] == true || (field["repeats"] != true && field["transform"].is_null()) {
                list(call, open, &close)
            } else {
                Syntax { head: open + &Pattern::gap() + &call.head, tail: close, ..call }
            }
        }
        "xml-inline" if has_name => named(Arguments::Fields(tagged_fields(settings)?), python),
        "kv-lines" if has_name => named(Arguments::Fields(line_fields(settings)), python),
        other => bail!("content of type {other:?} does not give a name and arguments"),
    })
}

/// All the calls stand in one list, between the field's delimiters.
fn list(call: Syntax, open: Pattern, close: &Pattern) -> Syntax {
    let opens = vec![open + &Pattern::gap() + &Pattern::new("[")];
    Syntax { opens, close: Pattern::new("]") + &Pattern::gap() + close, ..call.within("", ", ", "") }
}

fn notation(settings: &Value) -> Notation {
    let text = |side: usize| {
        Some(settings["string_delims"][0][side].as_str().filter(|text| !text.is_empty())?.to_owned())
    };
    Notation { python: false, bare_keys: settings["unquoted_keys"] == true, delimiters: text(0).zip(text(1)) }
}

fn tagged_fields(settings: &Value) -> Result<Fields> {
    let source = settings["tag_pattern"].as_str().context("it has no tag_pattern")?;
    let Ok([open, middle, close]) = <[Pattern; 3]>::try_from(Markup::split(source, &["key", "value"])?)
    else {
        bail!("its tag_pattern must have a key and then a value");
    };
    let parser = &settings["value_parser"];
    let is_spaced = matches!((middle.0.last(), close.0.first()), (Some(Piece::Gap(_)), Some(Piece::Gap(_))));
    let strips = is_spaced || (!parser.is_null() && parser["args"]["strip"] != false);
    ensure!(close.first_text().is_some(), "its tag_pattern must close a value with fixed text");
    let mut wrapper = Wrapper { open: middle, close, ..Wrapper::new(Types::ALL, "", "") };
    wrapper.holds_bare_text = parser["name"] != "json" || parser["args"]["allow_non_json"] == true;
    if strips {
        wrapper.padding = Padding::Any;
    }
    Ok(Fields { open, separator: Pattern::default(), wrappers: vec![wrapper] })
}

fn line_fields(settings: &Value) -> Fields {
    let text = |key, usual| {
        Pattern::from(Piece::Text(
            settings[key].as_str().filter(|text| !text.is_empty()).unwrap_or(usual).into(),
        ))
    };
    let open = text("kv_sep", ":");
    let close = text("line_sep", "\n");
    let wrapper = Wrapper { types: Types::ALL, open, padding: Padding::Any, close, holds_bare_text: true };
    Fields { open: Pattern::default(), separator: Pattern::default(), wrappers: vec![wrapper] }
}
