//! Reads a request to `/v1/responses`. Nothing is stored, so each one carries its whole conversation.

use celer::Message;
use serde_json::{Value, json};

use super::items::Items;
use super::rules;
use crate::api::conversation::{self, Assistant};
use crate::api::logprobs::Scores;
use crate::api::sampling;
use crate::error::Result;
use crate::field::Field;
use crate::job::{Conversation, Input, Job};
use crate::respond::Writer;
use crate::service::Service;
use crate::{id, limits};

const STATELESS: &str = "the server stores nothing, so send the whole conversation as `input`";
const LOGPROBS: &str = "message.output_text.logprobs";

pub(crate) fn responses(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let mut job = sampling::job(body, service, Input::Chat(read_conversation(body)?))?;
    job.max_tokens = body.get("max_output_tokens").or(usize::MAX)?;
    // The rest of `include` adds to items that are never made here, or stands in for reasoning in plain text.
    let included = body.get("include").items()?.map(|name| name.required()).collect::<Result<Vec<&str>>>()?;
    let top = body.get("top_logprobs").within(0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    job.logprobs = (top > 0 || included.contains(&LOGPROBS)).then_some(top);
    let writer = Items::new(opening(body, service, &job), Scores::of_text(service));
    Ok((job, Box::new(writer)))
}

pub(crate) fn input_tokens(body: &Field, service: &Service) -> Result<Value> {
    let count = service.prompt(read_conversation(body)?)?.ids.len();
    Ok(json!({"object": "response.input_tokens", "input_tokens": count}))
}

/// The response before it has any output. It repeats the request's settings.
fn opening(body: &Field, service: &Service, job: &Job) -> Value {
    // By way of text, so that 0.7 does not come back as 0.699999988.
    let short = |number: f32| number.to_string().parse::<f64>().ok();
    let mut response = json!({
        "id": id::fresh("resp_"),
        "object": "response",
        "created_at": id::now(),
        "model": service.options.name,
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "usage": null,
        "store": false,
        "truncation": "disabled",
        "temperature": short(job.sampling.temperature),
        "top_p": short(job.sampling.top_p),
    });
    let repeated = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("reasoning", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
    ];
    for (name, default) in repeated {
        response[name] = Some(&body.value[name]).filter(|value| !value.is_null()).cloned().unwrap_or(default);
    }
    response
}

fn refuse_unsupported(body: &Field) -> Result<()> {
    for name in ["previous_response_id", "conversation", "prompt", "store", "background"] {
        body.get(name).unsupported(&[json!(false)], STATELESS)?;
    }
    body.get("truncation").unsupported(&[json!("disabled")], "shorten the input instead")?;
    body.get("context_management").unsupported(&[json!([])], "shorten the input instead")?;
    body.get("moderation").unsupported(&[], "leave it out")?;
    body.get("text").get("verbosity").unsupported(&[json!("medium")], "ask for it in the prompt")
}

fn read_conversation(body: &Field) -> Result<Conversation> {
    refuse_unsupported(body)?;
    let instructions = body.get("instructions").optional::<&str>()?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| Message::new("system", text)));
    let input = body.get("input");
    match input.value {
        Value::String(text) => messages.push(Message::new("user", text)),
        Value::Array(_) => {
            conversation::turns(&input)?.try_for_each(|item| read_item(&item, &mut messages))?
        }
        _ => return Err(input.expected("a string or a list of items")),
    }
    let mut tools = read_tools(&body.get("tools"))?;
    let rules = rules::read(body, &body.get("text").get("format"), &mut tools)?;
    let mut conversation = conversation::new(body, messages, tools, rules)?;
    let effort = body.get("reasoning").get("effort");
    if effort.is_set() {
        conversation.suggest_reasoning(effort.one_of(&conversation::EFFORTS)?);
    }
    Ok(conversation)
}

fn read_item(item: &Field, messages: &mut Vec<Message>) -> Result<()> {
    let kind = item.get("type");
    match kind.or("message")? {
        "message" => {
            let role = item.get("role").one_of(&["system", "developer", "user", "assistant"])?;
            match conversation::text(&item.get("content"))? {
                text if role == "assistant" => Assistant::of(messages).say(&text),
                text => messages.push(Message::new(role, text)),
            }
        }
        "reasoning" => {
            Assistant::of(messages).think(&conversation::optional_text(&item.any(&["content", "summary"]))?)
        }
        "function_call" => {
            let name = qualified(item.get("namespace").optional()?, item.get("name").required()?);
            let arguments = item.get("arguments").required::<&str>()?;
            Assistant::of(messages).call(item.get("call_id").required()?, &name, arguments.into());
        }
        "function_call_output" => {
            let text = conversation::text(&item.get("output"))?;
            messages.push(conversation::tool_result(item.get("call_id").required()?, text));
        }
        "item_reference" => kind.unsupported(&[], STATELESS)?,
        _ => return Err(kind.expected("one of message, reasoning, function_call, function_call_output")),
    }
    Ok(())
}

/// The model sees a namespace's function as `namespace.name`.
fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{namespace}.{name}"))
}

fn read_tools(field: &Field) -> Result<Vec<Value>> {
    let mut tools = Vec::new();
    for entry in field.at_most(limits::TOOLS)? {
        let (namespace, functions) = match entry.get("type").one_of(&["function", "namespace"])? {
            "function" => (None, vec![entry]),
            _ => (Some(entry.get("name").required()?), entry.get("tools").at_most(limits::TOOLS)?.collect()),
        };
        // Each function gets a copy of it.
        if namespace.is_some_and(|name: &str| name.len() > limits::NAMESPACE_BYTES) {
            return Err(
                field.error(format!("has a namespace whose name is over {} bytes", limits::NAMESPACE_BYTES))
            );
        }
        for function in functions {
            function.get("type").one_of(&["function"])?;
            let mut tool = conversation::tool(&function, "parameters")?;
            tool["function"]["name"] = qualified(namespace, function.get("name").required()?).into();
            tools.push(tool);
        }
        if tools.len() > limits::TOOLS {
            return Err(field.error(format!("is over the limit of {} functions", limits::TOOLS)));
        }
    }
    Ok(tools)
}
