//! Reads a request to `/v1/messages`.

use celer::{Conversation, Format, Message, ToolChoice};
use serde_json::{Value, json};

use super::blocks::Blocks;
use super::turns::{self, History};
use crate::api::conversation::Rules;
use crate::api::{content, conversation, sampling};
use crate::ask::Ask;
use crate::error::Result;
use crate::field::Field;
use crate::job::{Input, Job};
use crate::limits;
use crate::respond::Writer;
use crate::service::Service;

/// Claude Code opens its system prompt with such a line. It differs in each request, so no prefix would match.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub(crate) fn messages(ask: &Ask, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let (body, thinking) = (&ask.body, ask.body.get("thinking"));
    let mut job = sampling::job(body, service, Input::Chat(read_conversation(ask)?))?;
    job.options.max_tokens = body.get("max_tokens").required()?;
    job.options.reasoning_budget = thinking.get("budget_tokens").optional()?.or(job.options.reasoning_budget);
    let shows_thinking = thinking.get("display").optional::<&str>()? != Some("omitted");
    let writer = Blocks::new(service, job.options.max_tokens, shows_thinking);
    Ok((job, Box::new(writer)))
}

pub(crate) fn count_tokens(ask: &Ask, service: &Service) -> Result<Value> {
    Ok(json!({"input_tokens": service.prepare_chat(read_conversation(ask)?, &ask.cache_salt()?)?.ids.len()}))
}

fn read_conversation(ask: &Ask) -> Result<Conversation> {
    let body = &ask.body;
    body.get("container").unsupported(&[], "the server runs no tools itself")?;
    body.get("mcp_servers").unsupported(&[json!([])], "the server runs no tools itself")?;
    body.get("compaction").unsupported(&[], "ask the model for a summary")?;
    body.get("thread").unsupported(&[], "send the whole conversation as `messages`")?;
    let system = Some(system_text(&body.get("system"))?).filter(|text| !text.is_empty());
    let tools =
        body.get("tools").at_most(limits::TOOLS)?.map(|tool| turns::tool(&tool)).collect::<Result<_>>()?;
    let mut history =
        History::new(ask, Vec::from_iter(system.map(|text| Message::new("system", text))), tools);
    history.read(&body.get("messages"))?;
    let History { mut messages, tools, .. } = history;
    // A last turn of the model's own is the start of its reply.
    messages.pop_if(|last| *last == Message::new("assistant", ""));
    let continues =
        messages.last().is_some_and(|last| last.role() == "assistant" && !last.0.contains_key("tool_calls"));

    let mut conversation = conversation::new(body, messages, tools, read_rules(body)?)?;
    if continues {
        conversation.suggest("continue_final_message", true);
    }
    let thinking = body.get("thinking");
    let effort = body.get("output_config").get("effort");
    if thinking.is_set() {
        // With `between_tools`, a model thinks no more than with `disabled`.
        let kind = thinking.get("type").one_of(&["enabled", "adaptive", "between_tools", "disabled"])?;
        conversation.suggest("enable_thinking", ["enabled", "adaptive"].contains(&kind));
    }
    if effort.is_set() {
        conversation.suggest_effort(effort.one_of(&conversation::EFFORTS)?);
    }
    Ok(conversation)
}

fn system_text(system: &Field) -> Result<String> {
    let mut texts = match system.value {
        Value::String(text) => vec![text.as_str()],
        _ => system.items()?.map(|block| content::part_text(&block)).collect::<Result<_>>()?,
    };
    for text in texts.iter_mut().filter(|text| text.starts_with(BILLING_HEADER)) {
        *text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
    }
    texts.retain(|text| !text.is_empty());
    Ok(texts.join("\n"))
}

fn read_rules(body: &Field) -> Result<Rules> {
    let mut rules = Rules::default();
    let choice = body.get("tool_choice");
    if choice.is_set() {
        rules.tool_choice = match choice.get("type").one_of(&["auto", "none", "any", "tool"])? {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "any" => ToolChoice::Required,
            _ => ToolChoice::Named(choice.get("name").required::<&str>()?.into()),
        };
        rules.single_call = choice.get("disable_parallel_tool_use").or(false)?;
    }
    let formats = [body.get("output_config").get("format"), body.get("output_format")];
    if let Some(format) = formats.into_iter().find(Field::is_set) {
        format.get("type").one_of(&["json_schema"])?;
        rules.format =
            Some(Format::Json { schema: conversation::schema(&format.get("schema"))?, strict: true });
    }
    Ok(rules)
}
