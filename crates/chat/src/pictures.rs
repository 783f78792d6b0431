//! Gets each picture's tokens into the prompt, at the place where its part stood.
//!
//! While a conversation is repaired, a picture is a short tag in its message's text. In a user's turn it then becomes a
//! part again, so that the template prints its own marker, as the model was trained. Anywhere else, and for a template
//! that knows no such parts, the tag goes through the template as text.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use celer_template::Message;
use celer_tools::probe::{Probe, QUESTION};
use serde_json::{Value, json};

/// The tokens with which a model's prompts show pictures, as they are spelt.
#[derive(Clone, Debug)]
pub struct PictureTokens {
    /// The token that holds the place of each row of a picture's features.
    pub placeholder: String,
    /// What a template prints for a part of type `image`, and what that picture's text replaces.
    pub marker: String,
    /// What it prints before that marker, and after it.
    pub around_marker: [String; 2],
}

impl PictureTokens {
    /// Whether the template prints the marker for a picture in a user's turn, and the text beside it too.
    pub(crate) fn are_printed_by(&self, probe: &Probe) -> bool {
        let mut question = Message::new("user", "");
        question.set("content", json!([picture_part(), text_part(QUESTION)]));
        let prompt = probe.render(&[question]);
        prompt.matches(&self.marker).count() == 1 && prompt.contains(QUESTION)
    }

    /// Replaces each marker in a prompt with the next picture's text, as transformers' processors do.
    pub fn expand(&self, prompt: &str, texts: &[&str]) -> Result<String> {
        let markers = prompt.matches(&self.marker).count();
        ensure!(
            markers == texts.len(),
            "the prompt must have one `{}` for each of its {} pictures, but has {markers}",
            self.marker,
            texts.len()
        );
        let texts = texts.iter().copied().chain([""]);
        Ok(prompt.split(&self.marker).zip(texts).flat_map(<[_; 2]>::from).collect())
    }
}

/// What a part that is a picture looks like to a template, and to [`Chat`](crate::Chat).
pub fn picture_part() -> Value {
    json!({"type": "image"})
}

fn text_part(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

/// The pictures of one request.
#[derive(Clone)]
pub(crate) struct Pictures<'a> {
    tokens: &'a PictureTokens,
    /// What stands for each of them in the prompt.
    texts: &'a [&'a str],
    /// It opens and closes each tag, and the request does not hold it. A tag with no number parts two texts.
    delimiter: String,
    tagged: usize,
    /// Those that have become parts again, in order.
    as_parts: VecDeque<usize>,
}

impl<'a> Pictures<'a> {
    pub(crate) fn new(tokens: &'a PictureTokens, texts: &'a [&'a str], delimiter: String) -> Self {
        Self { tokens, texts, delimiter, tagged: 0, as_parts: VecDeque::new() }
    }

    /// The tokens that nothing but a picture may bring into the prompt.
    pub(crate) fn reserved_spellings(&self) -> [&'a str; 2] {
        [&self.tokens.marker, &self.tokens.placeholder]
    }

    /// One text for a message's parts, each of which is a text or else the next picture.
    pub(crate) fn join(&mut self, parts: &[Option<&str>]) -> Result<String> {
        let mut joined = String::new();
        for (index, part) in parts.iter().enumerate() {
            match part {
                Some(text) if index > 0 && parts[index - 1].is_some() => {
                    joined.extend([&self.tag(""), *text])
                }
                Some(text) => joined += text,
                None => {
                    ensure!(
                        self.tagged < self.texts.len(),
                        "it has a part of type \"image\" with no picture"
                    );
                    joined += &self.tag(&self.tagged.to_string());
                    self.tagged += 1;
                }
            }
        }
        Ok(joined)
    }

    fn tag(&self, number: &str) -> String {
        format!("{0}{number}{0}", self.delimiter)
    }

    /// Turns a user's message that has pictures into a list of parts.
    pub(crate) fn split_into_parts(&mut self, message: &mut Message) {
        if message.role() != "user" || !message.text().contains(&self.delimiter) {
            return;
        }
        let mut parts = Vec::new();
        for (text, picture) in pieces(message.text(), &self.delimiter) {
            parts.extend((!text.is_empty()).then(|| text_part(text)));
            parts.extend(picture.map(|_| picture_part()));
            self.as_parts.extend(picture);
        }
        message.set("content", parts);
    }

    /// Puts each picture's text in place of its marker or its tag. It gives the pictures in the order of the prompt
    /// too, since a template may reorder the results of tools.
    pub(crate) fn resolve(mut self, prompt: &str) -> Result<(String, Vec<usize>)> {
        const MISPLACED: &str = "the chat template does not print one marker for each picture";
        let PictureTokens { marker, around_marker: [before, after], .. } = self.tokens;
        let (mut resolved, mut order) = (String::new(), Vec::new());
        let mut pieces = pieces(prompt, &self.delimiter).peekable();
        while let Some((text, tagged)) = pieces.next() {
            let mut between_markers = text.split(marker);
            resolved += between_markers.next().unwrap_or_default();
            for text in between_markers {
                let picture = self.as_parts.pop_front().context(MISPLACED)?;
                resolved.extend([self.texts[picture], text]);
                order.push(picture);
            }
            match tagged {
                Some(picture) => {
                    resolved.extend([before, *self.texts.get(picture).context(MISPLACED)?, after])
                }
                None if pieces.peek().is_some() => resolved.push('\n'),
                None => {}
            }
            order.extend(tagged);
        }
        ensure!(self.as_parts.is_empty(), MISPLACED);
        Ok((resolved, order))
    }
}

/// Each stretch between tags, with the number of the picture that follows it, if one does.
fn pieces<'t>(text: &'t str, delimiter: &'t str) -> impl Iterator<Item = (&'t str, Option<usize>)> {
    let mut pieces = text.split(delimiter);
    std::iter::from_fn(move || Some((pieces.next()?, pieces.next().and_then(|number| number.parse().ok()))))
}
