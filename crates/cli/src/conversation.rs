//! The flags that `run`, `generate` and `chat` all take, and the conversation that they start.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use celer::{Conversation, Format, Image, Prompter};
use serde_json::Value;

use crate::args::{DraftArgs, LoadArgs, VisionArgs};
use crate::reply::ReplyArgs;
use crate::{files, input};

#[derive(clap::Args)]
pub(crate) struct ConversationArgs {
    /// A text file to put before the message. May be repeated
    #[arg(short, long, value_name = "FILE")]
    pub(crate) file: Vec<PathBuf>,
    /// The system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Answer in JSON that fits the schema in this file. The schema itself will do too
    #[arg(long, value_name = "FILE")]
    json_schema: Option<PathBuf>,
    /// A picture to show before the message: PNG, JPEG, WebP or GIF. May be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    #[command(flatten)]
    pub(crate) reply: ReplyArgs,
    #[command(flatten)]
    pub(crate) vision: VisionArgs,
    #[command(flatten)]
    pub(crate) draft: DraftArgs,
    #[command(flatten)]
    pub(crate) load: LoadArgs,
}

impl ConversationArgs {
    /// A conversation with the system message and the format, and no turn yet.
    pub(crate) fn opening(&self) -> Result<Conversation> {
        let mut conversation = Conversation::default();
        if let Some(text) = &self.system {
            conversation.push("system", text);
        }
        conversation.format = self.json_schema.as_deref().map(read_schema).transpose()?;
        Ok(conversation)
    }

    pub(crate) fn texts(&self) -> Result<Vec<String>> {
        input::prompt_files(&self.file)
    }

    pub(crate) fn images(&self) -> Result<Vec<Image>> {
        self.image.iter().map(Image::open).collect()
    }

    pub(crate) fn reads_stdin(&self) -> bool {
        self.file.iter().any(|file| file == input::DASH)
    }
}

/// One message of several texts, with a blank line between each two.
pub(crate) fn join(texts: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(texts.into_iter().filter(|text| !text.is_empty())).join("\n\n")
}

/// Refuses megabytes of text without the time and the memory that encoding all of it would take.
pub(crate) fn refuse_far_too_long(text: &str, prompter: &Prompter, context: usize) -> Result<()> {
    match prompter.tokens_if_far_past(&[text], context)? {
        Some(tokens) => {
            bail!("the prompt has about {tokens} tokens, which is past the context of {context}; shorten it")
        }
        None => Ok(()),
    }
}

/// llama.cpp's flag of this name takes the schema itself.
fn read_schema(given: &Path) -> Result<Format> {
    let inline = given.to_str().filter(|text| text.trim_start().starts_with('{') && !given.exists());
    let (text, name) = match inline {
        Some(text) => (text.to_owned(), "--json-schema".into()),
        None => (files::read_text(given)?, given.display().to_string()),
    };
    let schema: Value = serde_json::from_str(&text).with_context(|| format!("{name} is not valid JSON"))?;
    ensure!(
        schema.is_object(),
        r#"{name} is not a JSON Schema, which is an object like {{"type": "object"}}"#
    );
    Ok(Format::Json { schema, strict: true })
}
