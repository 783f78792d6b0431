//! The parts of a message that are pictures, in the spellings of OpenAI, Anthropic and transformers.

use std::borrow::Cow;

use anyhow::{Context, Result};
use serde_json::{Value, json};

/// Whether a part of a message's content is a picture.
pub fn is_picture(part: &Value) -> bool {
    matches!(part["type"].as_str(), Some("image" | "image_url" | "input_image"))
}

/// Where a picture is: a data URL, another URL or a path.
pub fn source(part: &Value) -> Result<Cow<'_, str>> {
    let named = ["/image_url/url", "/image_url", "/source/url", "/url", "/path", "/image"];
    let first_of = |places: &[&str]| places.iter().find_map(|place| part.pointer(place)?.as_str());
    let from_base64 = || {
        let data = first_of(&["/source/data", "/base64"])?;
        Some(if is_data_url(data) { data.into() } else { format!("data:;base64,{data}").into() })
    };
    first_of(&named).map(Cow::from).or_else(from_base64).context("it has neither a URL nor data")
}

pub fn is_data_url(source: &str) -> bool {
    source.get(.."data:".len()).is_some_and(|scheme| scheme.eq_ignore_ascii_case("data:"))
}

/// A picture in OpenAI's spelling.
pub fn new(url: String) -> Value {
    let mut part = json!({"type": "image_url", "image_url": {}});
    part["image_url"]["url"] = url.into();
    part
}
