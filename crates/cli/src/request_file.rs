//! A `--request` file: a conversation, and whatever else a saved API body says about its reply.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use celer::{ChatRequest, ChatTemplate, Image, Message};
use celer_image::part;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::input;

pub(crate) const MAX_BYTES: u64 = 256 << 20;
/// These say how a server should deliver a reply, or to whom, and not what it is.
const DELIVERY_FIELDS: [&str; 8] =
    ["model", "stream", "stream_options", "user", "metadata", "store", "service_tier", "cache_salt"];

pub(crate) struct RequestFile {
    pub(crate) conversation: ChatRequest,
    /// The fields that have not been used yet.
    fields: Map<String, Value>,
    /// Where the paths of its pictures start from.
    folder: PathBuf,
}

impl RequestFile {
    /// Reads a file, or stdin for `-`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = input::read(path, MAX_BYTES)?;
        let example = r#"{"messages": [{"role": "user", "content": "Hello"}]}"#;
        Self::parse(&text, path.parent().unwrap_or(path))
            .with_context(|| format!("{} is not a request like {example}", input::name(path).display()))
    }

    /// A request that has these fields, and no conversation.
    pub(crate) fn of_fields(mut fields: Map<String, Value>) -> Self {
        fields.retain(|name, value| !value.is_null() && !DELIVERY_FIELDS.contains(&name.as_str()));
        Self { conversation: ChatRequest::default(), fields, folder: PathBuf::new() }
    }

    fn parse(text: &str, folder: &Path) -> Result<Self> {
        let mut file = Self { folder: folder.into(), ..Self::of_fields(serde_json::from_str(text)?) };
        file.read_conversation()?;
        Ok(file)
    }

    fn read_conversation(&mut self) -> Result<()> {
        let mut conversation = ChatRequest::new(self.take(&["messages"])?.context("it has no `messages`")?);
        conversation.tools = self.take(&["tools"])?;
        conversation.chat_template_kwargs = self.take(&["chat_template_kwargs"])?.unwrap_or_default();
        if let Some(system) = self.take::<Value>(&["system"])? {
            let turn = Map::from_iter([("role".into(), "system".into()), ("content".into(), system)]);
            conversation.messages.insert(0, Message(turn));
        }
        for name in ["add_generation_prompt", "continue_final_message", "enable_thinking"] {
            if let Some(is_on) = self.take::<bool>(&[name])? {
                conversation.chat_template_kwargs.entry(name).or_insert(is_on.into());
            }
        }
        self.conversation = conversation;
        Ok(())
    }

    /// Uses up a field, which may have several spellings. The first that is there counts.
    pub(crate) fn take<T: DeserializeOwned>(&mut self, names: &[&str]) -> Result<Option<T>> {
        let given = Vec::from_iter(names.iter().filter_map(|name| self.fields.shift_remove_entry(*name)));
        let parse = |(name, value)| {
            serde_json::from_value(value).with_context(|| format!("the request's `{name}` is not valid"))
        };
        given.into_iter().next().map(parse).transpose()
    }

    /// Uses up all the fields that are left.
    pub(crate) fn take_fields(&mut self) -> Map<String, Value> {
        std::mem::take(&mut self.fields)
    }

    pub(crate) fn max_tokens(&mut self) -> Result<Option<usize>> {
        self.take(&["max_completion_tokens", "max_tokens"])
    }

    pub(crate) fn stop(&mut self) -> Result<Vec<String>> {
        let stop: Value = self.take(&["stop", "stop_sequences"])?.unwrap_or(json!([]));
        serde_json::from_value(if stop.is_array() { stop } else { json!([stop]) })
            .context("the request's `stop` is not valid")
    }

    /// Refuses the fields that nothing has used, unless they ask for what happens anyway.
    pub(crate) fn refuse_unused(&self) -> Result<()> {
        let defaults = json!({
            "n": 1,
            "logprobs": false,
            "tool_choice": "auto",
            "parallel_tool_calls": true,
            "response_format": {"type": "text"},
        });
        let unused = self.fields.iter().filter(|&(name, value)| defaults[name] != *value);
        let names = Vec::from_iter(unused.map(|(name, _)| format!("`{name}`")));
        ensure!(
            names.is_empty(),
            "this command can't honour the request's {}; leave that out, or send the request to `celer serve`",
            names.join(", ")
        );
        Ok(())
    }

    /// Refuses the parts of messages that are neither text nor a picture, which a template would drop or turn into a bare
    /// placeholder.
    fn refuse_media(&self) -> Result<()> {
        let is_readable =
            |part: &Value| part["text"].is_string() || part.is_string() || part::is_picture(part);
        for (index, message) in self.conversation.messages.iter().enumerate() {
            if let Some(part) = message.parts().iter().find(|part| !is_readable(part)) {
                bail!("messages[{index}] has a part of type {}, which the model can't read", part["type"]);
            }
            // Ollama's and OpenAI's other places for them.
            let has = |name: &&str| {
                message.0.get(*name).is_some_and(|value| !value.is_null() && *value != json!([]))
            };
            if let Some(name) = ["images", "audio"].into_iter().find(has) {
                bail!(
                    "messages[{index}] has `{name}`, which is not read; give a picture as a part of its `content`"
                );
            }
        }
        Ok(())
    }

    pub(crate) fn has_pictures(&self) -> bool {
        self.conversation.messages.iter().flat_map(Message::parts).any(part::is_picture)
    }

    /// Reads the pictures that are given by path, and refuses other media.
    pub(crate) fn read_media(&mut self) -> Result<()> {
        self.refuse_media()?;
        read_pictures(&mut self.conversation, &self.folder)
    }

    /// The conversation as its template gets it, which is with only a type for each picture.
    fn without_pixels(&self) -> ChatRequest {
        let mut conversation = self.conversation.clone();
        pictures(&mut conversation).for_each(|picture| *picture = json!({"type": "image"}));
        conversation
    }

    /// Refuses tools and lists of parts that the template has no place for, as it gets them exactly as they are given.
    pub(crate) fn refuse_dropped(&self, template: &ChatTemplate) -> Result<()> {
        let prompt = template.render(&self.without_pixels())?;
        let is_shown = |change: &dyn Fn(&mut ChatRequest)| {
            let mut changed = self.without_pixels();
            change(&mut changed);
            !template.render(&changed).is_ok_and(|other| other == prompt)
        };
        let has_tools = self.conversation.tools.as_ref().is_some_and(|tools| !tools.is_empty());
        ensure!(
            !has_tools || is_shown(&|conversation| conversation.tools = None),
            "the model's chat template has no place for the request's `tools`; leave them out, or send the request to \
             `celer serve`, which describes them to the model"
        );
        let has_parts = self.conversation.messages.iter().flat_map(Message::parts).next().is_some();
        let empty_parts = |conversation: &mut ChatRequest| {
            let contents =
                conversation.messages.iter_mut().filter_map(|message| message.0.get_mut("content"));
            contents.filter_map(Value::as_array_mut).for_each(Vec::clear);
        };
        ensure!(
            !has_parts || is_shown(&empty_parts),
            "the model's chat template drops `content` that is a list of parts; give it as a string"
        );
        Ok(())
    }
}

/// Puts the bytes of each picture that is given by its path, which starts from `folder`, in the path's place.
pub(crate) fn read_pictures(conversation: &mut ChatRequest, folder: &Path) -> Result<()> {
    for picture in pictures(conversation) {
        let Ok(source) = part::source(picture) else { continue };
        let path = source.strip_prefix("file://").unwrap_or(&source);
        if !part::is_data_url(path) && !path.contains("://") {
            *picture = part::new(Image::open(folder.join(path))?.to_data_url());
        }
    }
    Ok(())
}

fn pictures(conversation: &mut ChatRequest) -> impl Iterator<Item = &mut Value> {
    conversation.messages.iter_mut().flat_map(Message::parts_mut).filter(|part| part::is_picture(part))
}
