//! Reads a request to `/v1/messages`.

use celer::Message;
use celer_chat::{ReplyRules, ToolChoice};
use serde_json::{Map, Value, json};

use super::blocks::Blocks;
use crate::api::conversation::{self, Assistant};
use crate::api::sampling;
use crate::error::Result;
use crate::field::Field;
use crate::job::{Conversation, Input, Job};
use crate::limits;
use crate::respond::Writer;
use crate::service::Service;

/// Claude Code opens its system prompt with such a line. It differs in each request, so no prefix would match.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

pub(crate) fn messages(body: &Field, service: &Service) -> Result<(Job, Box<dyn Writer>)> {
    let mut job = sampling::job(body, service, Input::Chat(read_conversation(body)?))?;
    job.max_tokens = body.get("max_tokens").required()?;
    job.reasoning_budget = body.get("thinking").get("budget_tokens").optional()?;
    let display = body.get("thinking").get("display");
    let shows_thinking = !display.is_set() || display.one_of(&["summarized", "omitted"])? != "omitted";
    let writer = Blocks::new(service, job.max_tokens, shows_thinking);
    Ok((job, Box::new(writer)))
}

pub(crate) fn count_tokens(body: &Field, service: &Service) -> Result<Value> {
    Ok(json!({"input_tokens": service.prompt(read_conversation(body)?)?.ids.len()}))
}

fn read_conversation(body: &Field) -> Result<Conversation> {
    body.get("container").unsupported(&[], "the server runs no tools itself")?;
    body.get("mcp_servers").unsupported(&[json!([])], "the server runs no tools itself")?;
    let system = Some(system_text(&body.get("system"))?).filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(system.map(|text| Message::new("system", text)));
    conversation::turns(&body.get("messages"))?.try_for_each(|turn| read_turn(&turn, &mut messages))?;
    // A last turn of the model's own is the start of its reply.
    messages.pop_if(|last| *last == Message::new("assistant", ""));
    let continues =
        messages.last().is_some_and(|last| last.role() == "assistant" && !last.0.contains_key("tool_calls"));

    let tool = |tool: Field| {
        tool.get("type")
            .unsupported(&[json!("custom")], "give a tool with an `input_schema`, which the client runs")?;
        conversation::tool(&tool, "input_schema")
    };
    let tools = body.get("tools").at_most(limits::TOOLS)?.map(tool).collect::<Result<_>>()?;
    let mut conversation = conversation::new(body, messages, tools, read_rules(body)?)?;
    if continues {
        conversation.suggest("continue_final_message", true);
    }
    let (thinking, effort) = (body.get("thinking"), body.get("output_config").get("effort"));
    if thinking.is_set() {
        conversation.suggest(
            "enable_thinking",
            thinking.get("type").one_of(&["enabled", "adaptive", "disabled"])? != "disabled",
        );
    }
    if effort.is_set() {
        conversation.suggest_effort(effort.one_of(&conversation::EFFORTS)?);
    }
    Ok(conversation)
}

fn system_text(system: &Field) -> Result<String> {
    let mut texts = match system.value {
        Value::String(text) => vec![text.as_str()],
        _ => system.items()?.map(|block| conversation::part_text(&block)).collect::<Result<_>>()?,
    };
    for text in texts.iter_mut().filter(|text| text.starts_with(BILLING_HEADER)) {
        *text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start());
    }
    texts.retain(|text| !text.is_empty());
    Ok(texts.join("\n"))
}

fn read_turn(turn: &Field, messages: &mut Vec<Message>) -> Result<()> {
    let (role, content) = (turn.get("role").one_of(&["user", "assistant", "system"])?, turn.get("content"));
    match (role, content.value) {
        ("assistant", Value::Array(_)) => {
            content.items()?.try_for_each(|block| read_own_block(&block, messages))?
        }
        ("assistant", _) => Assistant::of(messages).say(&conversation::text(&content)?),
        ("user", Value::Array(blocks)) => {
            let mut texts = Vec::new();
            for block in content.at_most(limits::MESSAGES)? {
                match block.get("type").required()? {
                    "tool_result" => messages.push(read_result(&block)?),
                    _ => texts.push(conversation::part_text(&block)?),
                }
            }
            if !texts.is_empty() || blocks.is_empty() {
                messages.push(Message::new(role, texts.join("\n")));
            }
        }
        _ => messages.push(Message::new(role, conversation::text(&content)?)),
    }
    Ok(())
}

fn read_own_block(block: &Field, messages: &mut Vec<Message>) -> Result<()> {
    let assistant = Assistant::of(messages);
    match block.get("type").required()? {
        "thinking" => assistant.think(block.get("thinking").required()?),
        // Only the model that wrote it could read it.
        "redacted_thinking" => {}
        "tool_use" => {
            let input = block.get("input").required::<&Map<_, _>>()?;
            assistant.call(block.get("id").required()?, block.get("name").required()?, input.clone().into());
        }
        _ => assistant.say(conversation::part_text(block)?),
    }
    Ok(())
}

fn read_result(block: &Field) -> Result<Message> {
    // Templates have no place for the flag.
    let label = if block.get("is_error").or(false)? { "Error: " } else { "" };
    let text = label.to_owned() + &conversation::optional_text(&block.get("content"))?;
    Ok(conversation::tool_result(block.get("tool_use_id").required()?, text))
}

fn read_rules(body: &Field) -> Result<ReplyRules> {
    let mut rules = ReplyRules::default();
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
        rules.json_schema = Some(conversation::schema(&format.get("schema"))?);
    }
    Ok(rules)
}
