//! A `--request` file: a conversation, and whatever else a saved API body says about its reply.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use celer::{ChatRequest, ChatTemplate, Message};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::input;

const MAX_BYTES: u64 = 256 << 20;
/// These say how a server should deliver a reply, or to whom, and not what it is.
const DELIVERY_FIELDS: [&str; 8] =
    ["model", "stream", "stream_options", "user", "metadata", "store", "service_tier", "cache_salt"];

pub(crate) struct RequestFile {
    pub(crate) conversation: ChatRequest,
    /// The fields that have not been used yet.
    fields: Map<String, Value>,
}

impl RequestFile {
    /// Reads a file, or stdin for `-`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = input::read(path, MAX_BYTES)?;
        let example = r#"{"messages": [{"role": "user", "content": "Hello"}]}"#;
        Self::parse(&text)
            .with_context(|| format!("{} is not a request like {example}", input::name(path).display()))
    }

    fn parse(text: &str) -> Result<Self> {
        let mut file = Self { conversation: ChatRequest::default(), fields: serde_json::from_str(text)? };
        file.fields.retain(|name, value| !value.is_null() && !DELIVERY_FIELDS.contains(&name.as_str()));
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
            "`generate` can't honour the request's {}; leave that out, or send the request to `celer serve`",
            names.join(", ")
        );
        Ok(())
    }

    /// Refuses the parts of messages that are not text, which a template would drop or turn into a bare placeholder.
    pub(crate) fn refuse_media(&self) -> Result<()> {
        for (index, message) in self.conversation.messages.iter().enumerate() {
            if let Some(part) = parts(message).find(|part| !part["text"].is_string() && !part.is_string()) {
                bail!("messages[{index}] has a part of type {}, and the model reads only text", part["type"]);
            }
            // Ollama's and OpenAI's other places for them.
            let has = |name: &&str| {
                message.0.get(*name).is_some_and(|value| !value.is_null() && *value != json!([]))
            };
            if let Some(name) = ["images", "audio"].into_iter().find(has) {
                bail!("messages[{index}] has `{name}`, and the model reads only text");
            }
        }
        Ok(())
    }

    /// Refuses tools and lists of parts that the template has no place for, as it gets them exactly as they are given.
    pub(crate) fn refuse_dropped(&self, template: &ChatTemplate) -> Result<()> {
        let prompt = template.render(&self.conversation)?;
        let is_shown = |change: &dyn Fn(&mut ChatRequest)| {
            let mut changed = self.conversation.clone();
            change(&mut changed);
            !template.render(&changed).is_ok_and(|other| other == prompt)
        };
        let has_tools = self.conversation.tools.as_ref().is_some_and(|tools| !tools.is_empty());
        ensure!(
            !has_tools || is_shown(&|conversation| conversation.tools = None),
            "the model's chat template has no place for the request's `tools`; leave them out, or send the request to \
             `celer serve`, which describes them to the model"
        );
        let has_parts = self.conversation.messages.iter().flat_map(parts).next().is_some();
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

fn parts(message: &Message) -> impl Iterator<Item = &Value> {
    message.0.get("content").and_then(Value::as_array).into_iter().flatten()
}
