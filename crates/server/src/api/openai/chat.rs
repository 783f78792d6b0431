//! `/v1/chat/completions`.

use std::collections::BTreeMap;

use celer::{ChatEvent, Conversation, Message};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::choices::{Choices, Form};
use super::rules;
use crate::api::content::{self, Content};
use crate::api::logprobs::Scores;
use crate::api::{conversation, sampling};
use crate::ask::Ask;
use crate::delta::Delta;
use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job};
use crate::respond::Writer;
use crate::service::Service;
use crate::{id, limits};

pub(crate) fn chat(Ask { body, .. }: &Ask, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    refuse_unsupported(body)?;
    let mut job = sampling::job(body, service, Input::Chat(read_conversation(body)?))?;
    job.replies = sampling::replies(&body.get("n"))?;
    let limit = body.any(&["max_tokens", "n_predict"]);
    job.options.max_tokens =
        body.get("max_completion_tokens").or(sampling::token_limit(&limit, usize::MAX)?)?;
    let top = body.get("top_logprobs");
    job.options.logprobs =
        match (body.get("logprobs").or(false)?, top.within(0..=limits::TOP_LOGPROBS)?.unwrap_or(0)) {
            (true, count) => Some(count),
            (false, 0) => None,
            (false, _) => return Err(top.error("needs `logprobs` to be true")),
        };
    let form =
        Chat { scores: job.options.logprobs.map(|_| Scores::of_text(service)), calls: vec![0; job.replies] };
    let writer = Choices::writer(form, body, service, job.replies)?;
    Ok((job, writer))
}

fn refuse_unsupported(body: &Field) -> Result<()> {
    body.get("functions").unsupported(&[json!([])], "use `tools`")?;
    body.get("function_call").unsupported(&[json!("none")], "use `tool_choice`")?;
    body.get("modalities").unsupported(&[json!(["text"])], "the model writes only text")?;
    body.get("store").unsupported(&[json!(false)], "only /v1/responses stores its replies")?;
    body.get("best_of")
        .unsupported(&[json!(1), body.value["n"].clone()], "ask for `n` replies and choose one")?;
    body.get("echo").unsupported(&[json!(false)], "only /v1/completions repeats its prompt")?;
    ["audio", "web_search_options", "moderation"]
        .iter()
        .try_for_each(|name| body.get(name).unsupported(&[], "leave it out"))
}

pub(crate) fn read_conversation(body: &Field) -> Result<Conversation> {
    let mut messages = Vec::new();
    for turn in conversation::turns(&body.get("messages"))? {
        messages.push(message(&turn, &messages)?);
    }
    let tool = |tool: Field| {
        tool.get("type").unsupported(&[json!("function")], "only function tools are")?;
        conversation::tool(&tool.get("function"), "parameters")
    };
    let mut tools = body.get("tools").at_most(limits::TOOLS)?.map(tool).collect::<Result<_>>()?;
    let rules = rules::read(body, &body.get("response_format"), &mut tools)?;
    let mut conversation = conversation::new(body, messages, tools, rules)?;
    // The second is OpenRouter's spelling.
    let efforts = [body.get("reasoning_effort"), body.get("reasoning").get("effort")];
    if let Some(effort) = efforts.iter().find(|effort| effort.is_set()) {
        conversation.suggest_reasoning(effort.one_of(&conversation::EFFORTS)?);
    }
    if let Some(is_on) = body.get("reasoning").get("enabled").optional::<bool>()? {
        conversation.suggest("enable_thinking", is_on);
    }
    Ok(conversation)
}

/// Its other fields go to the template as they are.
fn message(turn: &Field, earlier: &[Message]) -> Result<Message> {
    let role = turn.get("role").one_of(&["system", "developer", "user", "assistant", "tool", "function"])?;
    turn.get("function_call").unsupported(&[], "use `tool_calls`")?;
    turn.get("audio").unsupported(&[], "the model can't hear")?;
    for name in ["name", "tool_call_id", "reasoning_content"] {
        turn.get(name).optional::<&str>()?;
    }
    let mut message = match role {
        "assistant" => Message::new(role, content::optional_text(&turn.any(&["content", "refusal"]))?),
        "tool" | "function" => Content::of_result(&turn.get("content"))?.into_message(role),
        "user" => conversation::user_turn(&turn.get("content"), earlier)?,
        _ => Message::new(role, content::text(&turn.get("content"))?),
    };
    let others = turn.required::<&Map<_, _>>()?.iter().filter(|(name, _)| *name != "content");
    message.0.extend(others.map(|(name, value)| (name.clone(), value.clone())));
    Ok(message)
}

struct Chat {
    scores: Option<Scores>,
    /// Calls so far in each reply.
    calls: Vec<usize>,
}

impl Chat {
    /// The fields of a message for which the delta has something.
    fn fields(&mut self, delta: &Delta, is_chunk: bool) -> Map<String, Value> {
        let mut fields = Map::new();
        for (name, text) in [("reasoning_content", delta.reasoning()), ("content", delta.content())] {
            if !text.is_empty() {
                fields.insert(name.into(), text.into());
            }
        }
        let calls = self.tool_calls(delta, is_chunk);
        if !calls.is_empty() {
            fields.insert("tool_calls".into(), calls.into());
        }
        fields
    }

    /// A whole message has whole calls, and a chunk has their starts and the pieces of their arguments.
    fn tool_calls(&mut self, delta: &Delta, is_chunk: bool) -> Vec<Value> {
        let started = &mut self.calls[delta.index];
        let mut calls = Vec::new();
        for event in &delta.events {
            match event {
                ChatEvent::ToolCall(whole) if !is_chunk => {
                    calls.push(new_call(&whole.name, &whole.arguments))
                }
                ChatEvent::CallStarted { name } => {
                    let mut call = new_call(name, "");
                    call["index"] = (*started).into();
                    calls.push(call);
                    *started += 1;
                }
                // A chunk has one entry for a call, since some clients read no second.
                ChatEvent::CallArguments(more) => {
                    match calls.last_mut().map(|call| &mut call["function"]["arguments"]) {
                        Some(Value::String(arguments)) => arguments.push_str(more),
                        _ => calls.push(json!({"index": *started - 1, "function": {"arguments": more}})),
                    }
                }
                _ => {}
            }
        }
        calls
    }
}

fn new_call(name: &str, arguments: &str) -> Value {
    json!({"id": id::fresh("call_"), "type": "function", "function": {"name": name, "arguments": arguments}})
}

impl Form for Chat {
    const ID_PREFIX: &'static str = "chatcmpl-";
    const WHOLE_OBJECT: &'static str = "chat.completion";
    const CHUNK_OBJECT: &'static str = "chat.completion.chunk";

    fn whole(&mut self, reply: &Delta) -> Value {
        let mut message = Map::from_iter([("role".into(), "assistant".into())]);
        message.extend(self.fields(reply, false));
        let no_content = if message.contains_key("tool_calls") { Value::Null } else { "".into() };
        message.entry("content").or_insert(no_content);
        json!({"message": message})
    }

    fn logprobs(&mut self, delta: &Delta, is_chunk: bool) -> Option<Box<RawValue>> {
        let scores = self.scores.as_ref().filter(|scores| !is_chunk || scores.has_any(delta))?;
        to_raw_value(&BTreeMap::from([("content", scores.list(delta))])).ok()
    }

    fn opening(&mut self) -> Vec<Value> {
        vec![json!({"delta": {"role": "assistant", "content": ""}}); self.calls.len()]
    }

    fn heartbeat(&self) -> Option<Value> {
        Some(json!({"delta": {}}))
    }

    fn chunk(&mut self, delta: &Delta) -> Option<Value> {
        let fields = self.fields(delta, true);
        let is_scored = self.scores.as_ref().is_some_and(|scores| scores.has_any(delta));
        if fields.is_empty() && !is_scored && delta.end.is_none() {
            return None;
        }
        Some(json!({"delta": fields}))
    }
}
