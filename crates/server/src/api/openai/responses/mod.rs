//! `/v1/responses`.

mod call;
mod input;
mod items;
mod stored;
mod tools;

use celer::{Conversation, Message};
use serde_json::{Value, json};

use self::input::History;
use self::items::Items;
use self::stored::Keeper;
pub(crate) use self::stored::{delete, retrieve};
use super::rules;
use crate::api::logprobs::Scores;
use crate::api::{conversation, sampling};
use crate::ask::Ask;
use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job};
use crate::respond::Writer;
use crate::service::Service;
use crate::{id, limits};

pub(crate) fn responses(ask: &Ask, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let body = &ask.body;
    let history = read_history(ask, service)?;
    let stores = body.get("store").or(true)?;
    let keeper = stores.then(|| Keeper::new(service.shared.store.clone(), ask.client, &history));
    let declared = history.declared_tools(body);
    let mut job = sampling::job(body, service, Input::Chat(conversation(body, history)?))?;
    job.options.max_tokens = body.get("max_output_tokens").or(usize::MAX)?;
    // The rest of `include` adds to items that are never made here.
    let included = body.get("include").items()?.map(|name| name.required()).collect::<Result<Vec<&str>>>()?;
    let top = body.get("top_logprobs").within(0..=limits::TOP_LOGPROBS)?.unwrap_or(0);
    job.options.logprobs = (top > 0 || included.contains(&"message.output_text.logprobs")).then_some(top);
    let seals_reasoning = included.contains(&"reasoning.encrypted_content");
    let writer =
        Items::new(opening(body, service, &job), Scores::of_text(service), declared, seals_reasoning, keeper);
    Ok((job, Box::new(writer)))
}

pub(crate) fn input_tokens(ask: &Ask, service: &Service) -> Result<Value> {
    let count = service
        .prepare_chat(conversation(&ask.body, read_history(ask, service)?)?, &ask.cache_salt()?)?
        .ids
        .len();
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
        "model": service.name(),
        "status": "in_progress",
        "error": null,
        "incomplete_details": null,
        "output": [],
        "usage": null,
        "truncation": "disabled",
        "temperature": short(job.options.sampling.temperature),
        "top_p": short(job.options.sampling.top_p),
    });
    let repeated = [
        ("instructions", Value::Null),
        ("max_output_tokens", Value::Null),
        ("previous_response_id", Value::Null),
        ("store", json!(true)),
        ("reasoning", Value::Null),
        ("metadata", json!({})),
        ("parallel_tool_calls", json!(true)),
        ("text", json!({"format": {"type": "text"}})),
        ("tool_choice", json!("auto")),
        ("tools", json!([])),
    ];
    for (name, default) in repeated {
        let given = &body.value[name];
        response[name] = if given.is_null() { default } else { given.clone() };
    }
    response
}

fn refuse_unsupported(body: &Field) -> Result<()> {
    for name in ["conversation", "prompt", "background"] {
        body.get(name).unsupported(&[json!(false)], "use `input` and `previous_response_id`")?;
    }
    body.get("truncation").unsupported(&[json!("disabled")], "shorten the input instead")?;
    body.get("context_management").unsupported(&[json!([])], "shorten the input instead")?;
    body.get("moderation").unsupported(&[], "leave it out")
}

fn read_history(ask: &Ask, service: &Service) -> Result<History> {
    refuse_unsupported(&ask.body)?;
    History::read(&ask.body, &stored::Lookup::new(service, ask.client))
}

/// The instructions and the settings are this request's own. They are not inherited from an earlier response.
fn conversation(body: &Field, history: History) -> Result<Conversation> {
    let instructions = body.get("instructions").optional::<&str>()?.filter(|text| !text.is_empty());
    let messages =
        instructions.map(|text| Message::new("system", text)).into_iter().chain(history.messages).collect();
    let mut tools = tools::read(&body.get("tools"))?;
    for added in tools::read(&Field::root(&history.added_tools.into()))? {
        conversation::add_tool(&mut tools, added);
    }
    let rules = rules::read(body, &body.get("text").get("format"), &mut tools)?;
    let mut conversation = conversation::new(body, messages, tools, rules)?;
    let effort = body.get("reasoning").get("effort");
    if effort.is_set() {
        conversation.suggest_reasoning(effort.one_of(&conversation::EFFORTS)?);
    }
    Ok(conversation)
}
