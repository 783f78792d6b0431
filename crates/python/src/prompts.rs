//! Makes the library's prompts from Python's, and from the options that all the prompts of a call share.

use std::fmt::Display;
use std::path::PathBuf;

use celer::{Conversation, Format, Image, Message, Prompt, ToolChoice};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde_json::Value;

use crate::arguments::{Keywords, extract, invalid, parse};
use crate::errors::bad_input;

/// One prompt, as the caller gave it.
#[derive(Clone)]
pub(crate) enum Given {
    Text(String),
    Messages(Vec<Message>),
}

/// What surrounds each prompt of a call.
pub(crate) struct Frame {
    /// The system message, the tools, the format and the template's variables.
    start: Conversation,
    /// These go with the last message.
    images: Vec<Image>,
    is_raw: bool,
}

impl Frame {
    pub(crate) fn read(given: &mut Keywords) -> PyResult<Self> {
        let mut start = Conversation::default();
        if let Some(system) = given.take::<String>("system")? {
            start.push("system", system);
        }
        start.request.tools = given.json("tools")?;
        start.tool_choice = given.take("tool_choice")?.map(tool_choice).unwrap_or_default();
        start.request.chat_template_kwargs = given.json("chat_template_kwargs")?.unwrap_or_default();
        if let Some(thinks) = given.take::<bool>("think")? {
            start.suggest("enable_thinking", thinks);
        }
        let images = given.take::<Vec<Bound<PyAny>>>("images")?.unwrap_or_default();
        let images = images.iter().enumerate().map(image).collect::<PyResult<Vec<_>>>()?;

        let is_raw = given.take("raw")?.unwrap_or(false);
        if is_raw && (start != Conversation::default() || !images.is_empty()) {
            let reason =
                "it leaves out the chat template, which a system prompt, tools, thinking and images need";
            return Err(invalid("raw", reason));
        }
        let schema = given.json("json_schema")?.map(Value::Object);
        start.format = schema.map(|schema| Format::Json { schema, strict: true });
        Ok(Self { start, images, is_raw })
    }

    /// Reads a prompt that the Python half has written as JSON.
    pub(crate) fn parse(&self, name: impl Display, json: &str) -> PyResult<Given> {
        let values = match parse(&name, json)? {
            Value::String(text) => return Ok(Given::Text(text)),
            Value::Array(_) if self.is_raw => return Err(invalid(name, "with raw=True it must be a str")),
            Value::Array(values) => values,
            _ => return Err(PyTypeError::new_err(format!("{name} must be a str or a list of messages"))),
        };
        let mut messages = Vec::new();
        for (index, value) in values.into_iter().enumerate() {
            let Value::Object(fields) = value else {
                return Err(PyTypeError::new_err(format!(
                    "{name}[{index}] must be a message, such as {{\"role\": \"user\", \"content\": \"Hi\"}}"
                )));
            };
            if fields.get("images").is_some_and(|images| images.get(0).is_some()) {
                let reason = "its `images` would not be read; pass images=, or put them among the parts of its content";
                return Err(invalid(format_args!("{name}[{index}]"), reason));
            }
            messages.push(Message(fields));
        }
        let Some(last) = messages.last() else { return Err(invalid(name, "it has no messages")) };
        if !self.images.is_empty() && (last.role() != "user" || !last.parts().is_empty()) {
            return Err(invalid(
                name,
                "with images=, its last message must be a user's, with a str as its content",
            ));
        }
        Ok(Given::Messages(messages))
    }

    pub(crate) fn around(&self, given: &Given) -> Prompt {
        let mut conversation = self.start.clone();
        match given.clone() {
            Given::Text(text) if self.is_raw => return Prompt::Text { text, format: conversation.format },
            Given::Text(text) => conversation.push("user", text),
            Given::Messages(messages) => conversation.request.messages.extend(messages),
        }
        if let Some(last) = conversation.request.messages.pop_if(|_| !self.images.is_empty()) {
            conversation.push_with_images(last.role(), last.text(), &self.images);
        }
        Prompt::Chat(conversation)
    }
}

fn tool_choice(word: String) -> ToolChoice {
    match word.as_str() {
        "auto" => ToolChoice::Auto,
        "none" => ToolChoice::None,
        "required" => ToolChoice::Required,
        _ => ToolChoice::Named(word),
    }
}

fn image((index, given): (usize, &Bound<PyAny>)) -> PyResult<Image> {
    let name = format!("images[{index}]");
    let image = match given.cast::<PyBytes>() {
        Ok(bytes) => Image::from_bytes(bytes.as_bytes()),
        Err(_) => {
            let path: PathBuf = extract(&name, given)?;
            given.py().detach(|| Image::open(path))
        }
    };
    image.map_err(|error| bad_input(error.context(format!("{name} is not valid"))))
}
