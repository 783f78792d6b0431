//! Reads the turns of a request to `/v1/messages`.

use std::cell::OnceCell;

use celer::Message;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::api::content::{self, Content};
use crate::api::conversation::{self, Assistant};
use crate::api::sealed;
use crate::ask::Ask;
use crate::error::Result;
use crate::field::Field;
use crate::{body, limits};

pub(super) struct History<'a> {
    pub(super) messages: Vec<Message>,
    /// Turns may add to them.
    pub(super) tools: Vec<Value>,
    bytes: &'a [u8],
    /// For each block of each turn, its `input` as the client wrote it.
    written_inputs: OnceCell<Vec<Vec<Option<&'a RawValue>>>>,
}

pub(super) fn tool(definition: &Field) -> Result<Value> {
    let advice = "give a tool with an `input_schema`, which the client runs";
    definition.get("type").unsupported(&[json!("custom")], advice)?;
    conversation::tool(definition, "input_schema")
}

impl<'a> History<'a> {
    pub(super) fn new(ask: &Ask<'a>, messages: Vec<Message>, tools: Vec<Value>) -> Self {
        Self { messages, tools, bytes: ask.bytes, written_inputs: OnceCell::new() }
    }

    pub(super) fn read(&mut self, field: &Field) -> Result<()> {
        let turns: Vec<_> = conversation::turns(field)?.collect();
        let last_user = turns.iter().rposition(|turn| turn.value["role"] == "user");
        for (index, turn) in turns.iter().enumerate() {
            let role = turn.get("role").one_of(&["user", "assistant", "system"])?;
            let content = turn.get("content");
            match (role, content.value) {
                ("assistant", Value::Array(_)) => {
                    content
                        .items()?
                        .enumerate()
                        .try_for_each(|(place, block)| self.read_own_block(&block, index, place))?;
                }
                ("assistant", _) => Assistant::of(&mut self.messages).say(&content::text(&content)?),
                ("system", _) => {
                    let message = self.read_blocks(&content)?.into_message(role);
                    let is_cleared = turn.value["clear_at"] == "next_user_message" && last_user > Some(index);
                    if !is_cleared && message != Message::new(role, "") {
                        self.messages.push(message);
                    }
                }
                (_, Value::Array(blocks)) if !blocks.is_empty() => {
                    let rest = self.read_blocks(&content)?;
                    self.messages.extend((!rest.is_empty()).then(|| rest.into_message(role)));
                }
                _ => self.messages.push(Message::new(role, content::text(&content)?)),
            }
        }
        Ok(())
    }

    /// Takes in the results and the changes to the tools, and gives what else the turn has.
    fn read_blocks(&mut self, content: &Field) -> Result<Content> {
        if !content.value.is_array() {
            return Content::of_result(content);
        }
        let mut rest = Content::default();
        for block in content.at_most(limits::MESSAGES)? {
            match block.get("type").required()? {
                "tool_result" => self.messages.push(read_result(&block)?),
                "tool_addition" => rest.add_note(self.add_tool(&block.get("tool"))?),
                "tool_removal" => rest.add_note(Self::removal_note(&block.get("tool"))?),
                _ if conversation::follows_result(&self.messages) => rest.add_result_part(&block)?,
                _ => rest.add_user_part(&block)?,
            }
        }
        Ok(rest)
    }

    /// Gives what to tell the model. It is shown every declared tool from the start, so a reference adds none.
    fn add_tool(&mut self, change: &Field) -> Result<Option<String>> {
        let definition = change.get("definition");
        // A tool that a server would run is not there to be called, and so not worth a word.
        if definition.is_set() && definition.get("type").or("custom")? != "custom" {
            return Ok(None);
        }
        if definition.is_set() {
            conversation::add_tool(&mut self.tools, tool(&definition)?);
        }
        let name = if definition.is_set() { definition.get("name") } else { change.get("name") };
        Ok(name.optional::<&str>()?.map(|name| format!("The tool {name} is now available.")))
    }

    /// The definition stays in the prompt, as its start would change otherwise.
    fn removal_note(change: &Field) -> Result<Option<String>> {
        Ok(change
            .get("name")
            .optional::<&str>()?
            .map(|name| format!("The tool {name} is no longer available; do not call it.")))
    }

    fn read_own_block(&mut self, block: &Field, turn: usize, place: usize) -> Result<()> {
        match block.get("type").required()? {
            "thinking" => {
                let sealed = block.get("signature").optional()?.and_then(sealed::open);
                Assistant::of(&mut self.messages)
                    .think(sealed.as_deref().unwrap_or(block.get("thinking").required()?));
            }
            // Only the model that wrote it could read it.
            "redacted_thinking" => {}
            "tool_use" => {
                let parsed = block.get("input").required::<&Map<_, _>>()?;
                let input =
                    self.written_input(turn, place).map_or_else(|| parsed.clone().into(), Value::from);
                Assistant::of(&mut self.messages).call(
                    block.get("id").required()?,
                    block.get("name").required()?,
                    input,
                );
            }
            _ => Assistant::of(&mut self.messages).say(content::part_text(block)?),
        }
        Ok(())
    }

    /// A call's input as text, in which a long number still has all of its digits.
    fn written_input(&self, turn: usize, place: usize) -> Option<&'a str> {
        #[derive(Deserialize)]
        struct Body<'a> {
            #[serde(borrow)]
            messages: Vec<Part<'a>>,
        }
        /// A turn or a block.
        #[derive(Deserialize)]
        struct Part<'a> {
            #[serde(borrow)]
            content: Option<&'a RawValue>,
            #[serde(borrow)]
            input: Option<&'a RawValue>,
        }
        let inputs = self.written_inputs.get_or_init(|| {
            let blocks = |turn: Part<'a>| serde_json::from_str::<Vec<Part>>(turn.content?.get()).ok();
            let turns =
                serde_json::from_slice::<Body>(body::without_mark(self.bytes)).map(|body| body.messages);
            let inputs = |turn| blocks(turn).into_iter().flatten().map(|block| block.input).collect();
            turns.into_iter().flatten().map(inputs).collect()
        });
        inputs.get(turn)?.get(place)?.map(RawValue::get)
    }
}

fn read_result(block: &Field) -> Result<Message> {
    let mut content = Content::of_result(&block.get("content"))?;
    // Templates have no place for the flag.
    if block.get("is_error").or(false)? {
        content.label("Error: ");
    }
    Ok(conversation::tool_result(block.get("tool_use_id").required()?, content))
}
