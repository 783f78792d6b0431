//! The content of a user's turn or of a tool's result, which may have pictures among its texts.

use celer::Message;
use serde_json::{Value, json};

use crate::error::Result;
use crate::field::Field;

#[derive(Default)]
pub(super) struct Content(Vec<Part>);

enum Part {
    Text(String),
    /// As the library takes it, named after its place in the request.
    Picture(Value),
}

impl Content {
    /// A user's turn: a string, or a list of texts and pictures.
    pub(super) fn of_user(content: &Field) -> Result<Self> {
        Self::read(content, Self::add_user_part)
    }

    /// A tool's result. The client can't take that back, so what the model can't read is named in its place.
    pub(super) fn of_result(content: &Field) -> Result<Self> {
        if content.is_set() { Self::read(content, Self::add_result_part) } else { Ok(Self::default()) }
    }

    fn read(content: &Field, add_part: fn(&mut Self, &Field) -> Result<()>) -> Result<Self> {
        let mut all = Self::default();
        match content.value {
            Value::String(text) => all.add_text(text),
            Value::Array(_) => content.items()?.try_for_each(|part| add_part(&mut all, &part))?,
            _ => return Err(content.expected("a string or a list of parts")),
        }
        Ok(all)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn add_text(&mut self, text: impl Into<String>) {
        self.0.push(Part::Text(text.into()));
    }

    pub(super) fn add_picture(&mut self, mut part: Value, place: &Field) {
        part["name"] = place.path().into();
        self.0.push(Part::Picture(part));
    }

    pub(super) fn add_note(&mut self, note: Option<String>) {
        self.0.extend(note.map(Part::Text));
    }

    /// Puts `label` before all of it, on the same line.
    pub(super) fn label(&mut self, label: &str) {
        match self.0.first_mut() {
            Some(Part::Text(text)) => text.insert_str(0, label),
            _ => self.0.insert(0, Part::Text(label.into())),
        }
    }

    pub(super) fn add_user_part(&mut self, part: &Field) -> Result<()> {
        if celer_image::part::is_picture(part.value) {
            self.add_picture(part.value.clone(), part);
        } else {
            self.add_text(part_text(part)?);
        }
        Ok(())
    }

    pub(super) fn add_result_part(&mut self, part: &Field) -> Result<()> {
        /// A type is the client's text, and the placeholder is ours.
        const MAX_TYPE_CHARS: usize = 40;
        match (part.get("type").required()?, self.add_user_part(part)) {
            ("text" | "input_text" | "output_text", added) | (_, added @ Ok(())) => added?,
            ("tool_reference", _) => {
                self.add_text(format!(
                    "[The tool {} is available.]",
                    part.get("tool_name").required::<&str>()?
                ));
            }
            ("search_result", _) => {
                let (title, source): (&str, &str) = (part.get("title").or("")?, part.get("source").or("")?);
                self.add_text(format!("{title} ({source})"));
                self.0.extend(Self::of_result(&part.get("content"))?.0);
            }
            ("document", _) if part.value["source"]["type"] == "content" => {
                self.0.extend(Self::of_result(&part.get("source").get("content"))?.0);
            }
            (kind, _) => {
                let kind =
                    kind.trim_start_matches("input_").trim_end_matches("_url").chars().take(MAX_TYPE_CHARS);
                self.add_text(format!("[{} left out: this model can't read it.]", String::from_iter(kind)));
            }
        }
        Ok(())
    }

    /// A message whose content is one string, unless it has a picture.
    pub(super) fn into_message(self, role: &str) -> Message {
        let texts =
            self.0.iter().map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None });
        if let Some(texts) = texts.collect::<Option<Vec<_>>>() {
            return Message::new(role, texts.join("\n"));
        }
        let parts = self.0.into_iter().map(|part| match part {
            Part::Text(text) => json!({"type": "text", "text": text}),
            Part::Picture(picture) => picture,
        });
        let mut message = Message::new(role, "");
        message.set("content", Value::from_iter(parts));
        message
    }
}

/// A string, or a list of parts that all hold text.
pub(super) fn text(content: &Field) -> Result<String> {
    match content.value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) => {
            Ok(content.items()?.map(|part| part_text(&part)).collect::<Result<Vec<_>>>()?.join("\n"))
        }
        _ => Err(content.expected("a string or a list of parts")),
    }
}

pub(super) fn optional_text(content: &Field) -> Result<String> {
    if content.is_set() { text(content) } else { Ok(String::new()) }
}

pub(super) fn part_text<'a>(part: &Field<'a>) -> Result<&'a str> {
    let kind = part.get("type");
    match kind.required()? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            part.get("text").required()
        }
        "refusal" => part.get("refusal").required(),
        "document" if part.value["source"]["type"] == "text" => part.get("source").get("data").required(),
        _ => Err(kind.expected("text, or in a user's turn a picture")),
    }
}
