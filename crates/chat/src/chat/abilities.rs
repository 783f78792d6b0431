//! Finds out what a template can show, by rendering small conversations and looking for their words.

use std::sync::Arc;

use serde_json::{Value, json};

use super::repair::text_to_parts;
use crate::dialect::{Dialect, FALLBACK};
use crate::reply::{ReplyParser, ThinkTags};
use crate::tool::Tool;
use crate::{ChatRequest, ChatTemplate, Message, ReplyEvent};

const TOOL: &str = "probe_tool";
const QUESTION: &str = "probe_question";
/// Each conversation is tried with these words, and counts as shown only if they all come out.
const FIRST: &str = "probe_first";
const SECOND: &str = "probe_second";

pub(super) struct Abilities {
    pub(super) dialect: &'static Dialect,
    /// It shows content only as a list of parts, as some multimodal templates do.
    pub(super) needs_parts: bool,
    pub(super) system: bool,
    pub(super) later_system: bool,
    /// A role may speak twice in a row.
    pub(super) repeats: bool,
    pub(super) tools: bool,
    /// How earlier calls are given to it, if it shows them.
    pub(super) calls: Option<CallForm>,
    pub(super) several_calls: bool,
    pub(super) results: bool,
}

#[derive(Clone, Copy)]
pub(super) struct CallForm {
    pub(super) string_arguments: bool,
    /// Mistral's templates refuse any id but nine letters and digits.
    pub(super) short_ids: bool,
}

impl CallForm {
    /// An assistant's turn that calls the tool with each word, and the tool's answer.
    fn turns(self, words: &[&str]) -> [Message; 2] {
        let id = if self.short_ids { "call00001" } else { "call_1" };
        let call = |word| {
            let arguments = json!({"value": word});
            let arguments = if self.string_arguments { arguments.to_string().into() } else { arguments };
            json!({"id": id, "type": "function", "function": {"name": TOOL, "arguments": arguments}})
        };
        let (mut caller, mut result) = (Message::new("assistant", ""), Message::new("tool", SECOND));
        caller.0.insert("tool_calls".into(), words.iter().map(call).collect());
        result.0.extend([("tool_call_id".into(), id.into()), ("name".into(), TOOL.into())]);
        [caller, result]
    }
}

struct Probe<'a> {
    template: &'a ChatTemplate,
    tools: Option<Vec<Value>>,
    parts: bool,
}

impl Probe<'_> {
    /// The prompt, which is empty if the template refuses.
    fn render(&self, messages: &[Message]) -> String {
        let mut request = ChatRequest { tools: self.tools.clone(), ..ChatRequest::new(messages.to_vec()) };
        if self.parts {
            request.messages.iter_mut().for_each(text_to_parts);
        }
        self.template.render(&request).unwrap_or_default()
    }

    fn shows(&self, messages: &[Message], words: &[&str]) -> bool {
        let prompt = self.render(messages);
        words.iter().all(|word| prompt.contains(word))
    }
}

impl Abilities {
    pub(super) fn of(template: &ChatTemplate, tags: &'static ThinkTags) -> Self {
        let value = json!({"type": "string", "description": "A word."});
        let parameters = json!({"type": "object", "properties": {"value": value}, "required": ["value"]});
        let function = json!({"name": TOOL, "description": "A tool.", "parameters": parameters});
        let (user, turn) = (Message::new("user", QUESTION), Message::new);
        let asks =
            |parts| Probe { template, tools: None, parts }.shows(std::slice::from_ref(&user), &[QUESTION]);
        let parts = !asks(false) && asks(true);
        let plain = Probe { template, tools: None, parts };
        let probe = Probe { tools: Some(vec![json!({"type": "function", "function": function})]), ..plain };

        let opening = probe.render(std::slice::from_ref(&user));
        let replay = |form: CallForm| {
            let [caller, result] = form.turns(&[FIRST]);
            let prompt = probe.render(&[user.clone(), caller, result]);
            prompt.contains(FIRST).then_some((form, prompt))
        };
        let forms = [(false, false), (false, true), (true, false), (true, true)];
        let replayed = forms
            .into_iter()
            .find_map(|(string_arguments, short_ids)| replay(CallForm { string_arguments, short_ids }));
        let (calls, history) = replayed.map_or((None, String::new()), |(form, prompt)| (Some(form), prompt));

        // A dialect fits if it reads the template's own call back, and can stand in where the template cannot.
        let tools = opening.contains(TOOL);
        let tool = Tool { name: TOOL.into(), parameters, strict: false };
        let evidence = [template.source(true).unwrap_or_default(), &opening, &history].concat();
        let own = Dialect::candidates(&evidence).find(|&dialect| {
            (calls.is_none() || reads_back(dialect, tags, &tool, &opening, &history))
                && (dialect.write.is_some() || (tools && calls.is_some()))
        });
        let calls = calls.filter(|_| own.is_some());

        let form = calls.unwrap_or(CallForm { string_arguments: false, short_ids: true });
        let [mut caller, result] = form.turns(&[FIRST]);
        if calls.is_none() {
            caller = turn("assistant", FIRST);
        }
        let [both, _] = form.turns(&[FIRST, SECOND]);
        Self {
            dialect: own.unwrap_or(FALLBACK),
            needs_parts: parts,
            system: plain.shows(&[turn("system", FIRST), user.clone()], &[FIRST, QUESTION]),
            later_system: plain.shows(
                &[
                    turn("system", FIRST),
                    user.clone(),
                    turn("assistant", "Yes."),
                    turn("system", SECOND),
                    user.clone(),
                ],
                &[FIRST, SECOND],
            ),
            repeats: plain.shows(&[turn("user", FIRST), turn("user", SECOND)], &[FIRST, SECOND]),
            tools: tools && own.is_some(),
            calls,
            several_calls: probe.shows(&[user.clone(), both], &[FIRST, SECOND]),
            results: own.is_some() && probe.shows(&[user, caller, result], &[SECOND]),
        }
    }
}

/// Whether the dialect finds the probe's call in what the template printed after the question.
fn reads_back(
    dialect: &'static Dialect,
    tags: &'static ThinkTags,
    tool: &Tool,
    opening: &str,
    history: &str,
) -> bool {
    let after_question = |prompt| str::rsplit_once(prompt, QUESTION).map_or("", |(_, rest)| rest);
    let (invitation, turn) = (after_question(opening), after_question(history));
    let turn = turn.strip_prefix(invitation).unwrap_or(turn);
    let mut parser = ReplyParser::new(dialect, tags, "<|start|>assistant", Arc::new([tool.clone()]), 1);
    let mut events = parser.push(turn);
    events.extend(parser.finish());
    let expected = json!({"value": FIRST}).to_string();
    events.iter().any(|event| matches!(event, ReplyEvent::ToolCall(call) if call.name == TOOL && call.arguments == expected))
}
