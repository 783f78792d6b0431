//! Renders small conversations, to find out what a template shows and how it writes it.

use celer_template::{ChatRequest, ChatTemplate, Message};
use serde_json::{Value, json};

use crate::dialect::spaced_json;

/// Words that no template holds, to look for in what it renders.
pub const TOOLS: [&str; 2] = ["probe_tool_a", "probe_tool_b"];
pub const KEYS: [&str; 2] = ["probe_key_a", "probe_key_b"];
pub const VALUES: [&str; 2] = ["probe_value_a", "probe_value_b"];
pub const QUESTION: &str = "probe_question";
pub const ANSWER: &str = "probe_answer";
pub const REASONING: &str = "probe_reasoning";
pub const RESULT: &str = "probe_result";

/// The form in which a template takes a message. The default is transformers' usual one.
#[derive(Clone, Copy, Default)]
pub struct Form {
    /// It shows content only as a list of parts, as some multimodal templates do.
    pub needs_parts: bool,
    /// It fails with no list of tools, so it gets an empty one.
    pub needs_tools: bool,
    /// It fails on a turn of the model's that has no reasoning, so that gets an empty one.
    pub needs_reasoning: bool,
    /// Beside calls, it writes empty content out as a message of its own.
    pub omits_empty_content: bool,
    pub reasoning: ReasoningForm,
    pub string_arguments: bool,
    pub ids: IdForm,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ReasoningForm {
    /// `reasoning_content` or `thinking`, which every template is given.
    #[default]
    Usual,
    Field(&'static str),
    /// A `thinking` part of the content.
    Part,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum IdForm {
    #[default]
    Any,
    /// Mistral's templates refuse any id but nine letters and digits.
    Short,
    /// Kimi's print the id in place of the name, and expect `functions.name:number`.
    Named,
}

impl IdForm {
    /// Whether a client's id can stay as it is.
    pub fn takes(self, id: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Short => id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()),
            Self::Named => false,
        }
    }

    /// The id of a conversation's call with this number, unless any will do.
    pub fn id(self, name: &str, number: usize) -> Option<String> {
        match self {
            Self::Any => None,
            Self::Short => Some(format!("call{number:05}")),
            Self::Named => Some(format!("functions.{name}:{number}")),
        }
    }
}

impl Form {
    /// Rewrites a normalized message. Its ids are left, since they depend on the other messages.
    pub fn apply(&self, message: &mut Message) {
        let text = message.text().to_owned();
        let reasoning = message.reasoning().map(str::to_owned);
        let mut parts = vec![json!({"type": "text", "text": text})];
        match (self.reasoning, reasoning) {
            (ReasoningForm::Field(name), Some(reasoning)) => message.set(name, reasoning),
            (ReasoningForm::Part, Some(reasoning)) => {
                parts.insert(0, json!({"type": "thinking", "thinking": reasoning}));
            }
            (_, None) if self.needs_reasoning && message.role() == "assistant" => {
                message.set("reasoning_content", "")
            }
            _ => {}
        }
        if self.omits_empty_content && text.is_empty() && parts.len() == 1 && !message.calls().is_empty() {
            message.0.shift_remove("content");
        } else if self.needs_parts || parts.len() > 1 {
            message.set("content", parts);
        }
        if self.string_arguments {
            for call in message.calls_mut() {
                call["function"]["arguments"] = spaced_json(&call["function"]["arguments"]).into();
            }
        }
    }
}

#[derive(Clone, Copy)]
pub struct Probe<'a> {
    pub template: &'a ChatTemplate,
    pub form: Form,
    has_tools: bool,
}

impl<'a> Probe<'a> {
    /// Finds the form that the template takes. Its conversations have tools if it can render those.
    pub fn new(template: &'a ChatTemplate) -> Self {
        let mut probe = Self { template, form: Form::default(), has_tools: false };
        probe.find_plain_form();
        probe.find_call_form();
        probe.find_reasoning_form();
        probe
    }

    /// Finds what a question and an answer need to be shown at all.
    fn find_plain_form(&mut self) {
        let asks = |probe: &Self| probe.render(&[question()]).contains(QUESTION);
        let usual = self.form;
        self.choose([usual, Form { needs_parts: true, ..usual }, Form { needs_tools: true, ..usual }], asks);
        self.has_tools = asks(&Self { has_tools: true, ..*self });
        self.choose([self.form, Form { needs_reasoning: true, ..self.form }], |probe| {
            probe.turn(answer()).is_some()
        });
    }

    /// Finds how calls and their results must be given.
    fn find_call_form(&mut self) {
        let mut forms = Vec::new();
        for string_arguments in [false, true] {
            for ids in [IdForm::Any, IdForm::Short, IdForm::Named] {
                forms.push(Form { string_arguments, ids, ..self.form });
            }
        }
        // A template that prints the arguments as they come wants JSON, and would show an object as Python does.
        let shows_json = |probe: &Self| probe.called().is_some_and(|turn| !turn.contains("{'"));
        let takes_result = |probe: &Self| {
            probe.after_question(&[probe.caller(&[json!({})]), probe.result(0, RESULT)], true).is_some()
        };
        if !self.choose(forms.clone(), |probe| shows_json(probe) && takes_result(probe)) {
            self.choose(forms, |probe| probe.called().is_some());
        }
        let tags = |probe: &Self| probe.called().map(|turn| turn.matches('<').count());
        let usual_tags = tags(self);
        self.choose([Form { omits_empty_content: true, ..self.form }], |probe| {
            tags(probe).is_some_and(|tags| Some(tags) < usual_tags)
        });
    }

    /// Finds where the template looks for a turn's reasoning.
    fn find_reasoning_form(&mut self) {
        let places = [
            ReasoningForm::Usual,
            ReasoningForm::Field("reasoning"),
            ReasoningForm::Field("tool_plan"),
            ReasoningForm::Part,
        ];
        let form = self.form;
        self.choose(places.into_iter().map(|reasoning| Form { reasoning, ..form }), Self::shows_reasoning);
    }

    /// Takes the first form that passes the test, and says whether there is one.
    fn choose(&mut self, forms: impl IntoIterator<Item = Form>, test: impl Fn(&Self) -> bool) -> bool {
        let found = forms.into_iter().find(|&form| test(&Self { form, ..*self }));
        self.form = found.unwrap_or(self.form);
        found.is_some()
    }

    pub fn without_tools(self) -> Self {
        Self { has_tools: false, ..self }
    }

    /// A turn with one call, if the template shows its name and its arguments.
    fn called(&self) -> Option<String> {
        self.turn(self.caller(&[json!({KEYS[0]: VALUES[0]})]))
            .filter(|turn| turn.contains(TOOLS[0]) && turn.contains(VALUES[0]))
    }

    pub fn shows_reasoning(&self) -> bool {
        // A template that takes no parts prints the list of them as it is.
        let is_shown = |turn: String| {
            turn.contains(REASONING) && !turn.contains("'type'") && !turn.contains(r#""type": "thinking""#)
        };
        let shows = |message| self.turn(with_reasoning(message)).is_some_and(is_shown);
        shows(answer()) || shows(self.caller(&[json!({})]))
    }

    pub fn id(&self, number: usize) -> String {
        self.form.ids.id(TOOLS[number % TOOLS.len()], number).unwrap_or_else(|| format!("probe_id_{number}"))
    }

    /// The model's turn with a call for each set of arguments.
    pub fn caller(&self, arguments: &[Value]) -> Message {
        let call = |(number, arguments)| {
            let function = json!({"name": TOOLS[number], "arguments": arguments});
            json!({"id": self.id(number), "type": "function", "function": function})
        };
        let mut message = Message::new("assistant", "");
        message.set("tool_calls", Value::from_iter(arguments.iter().enumerate().map(call)));
        message
    }

    /// The result of the call with this number.
    pub fn result(&self, number: usize, text: &str) -> Message {
        let mut message = Message::new("tool", text);
        message.set("tool_call_id", self.id(number));
        message.set("name", TOOLS[number]);
        message
    }

    /// The prompt, which is empty if the template refuses.
    pub fn render(&self, messages: &[Message]) -> String {
        self.try_render(messages, true).unwrap_or_default()
    }

    /// What follows the question when this is the conversation's last turn.
    pub fn turn(&self, message: Message) -> Option<String> {
        self.after_question(&[message], false)
    }

    pub fn after_question(&self, messages: &[Message], invites_reply: bool) -> Option<String> {
        let prompt = self.try_render(&[&[question()], messages].concat(), invites_reply)?;
        Some(prompt.rsplit_once(QUESTION)?.1.to_owned())
    }

    fn try_render(&self, messages: &[Message], invites_reply: bool) -> Option<String> {
        let mut request = ChatRequest::new(messages.to_vec());
        request.messages.iter_mut().for_each(|message| self.form.apply(message));
        if self.has_tools {
            request.tools = Some(TOOLS.map(definition).into());
        } else if self.form.needs_tools {
            request.tools = Some(Vec::new());
        }
        request.chat_template_kwargs.insert("add_generation_prompt".into(), invites_reply.into());
        self.template.render(&request).ok()
    }
}

pub(crate) fn definition(name: &str) -> Value {
    let text = json!({"type": "string", "description": "A word."});
    let parameters = json!({"type": "object", "properties": {KEYS[0]: text, KEYS[1]: text}, "required": []});
    json!({"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}})
}

pub fn question() -> Message {
    Message::new("user", QUESTION)
}

pub fn answer() -> Message {
    Message::new("assistant", ANSWER)
}

pub fn with_reasoning(mut message: Message) -> Message {
    message.set("reasoning_content", REASONING);
    message
}

pub fn with_answer(mut message: Message) -> Message {
    message.set("content", ANSWER);
    message
}

/// Whether the text holds all of the words, one after another.
pub fn in_order(text: &str, words: &[&str]) -> bool {
    words.iter().try_fold(text, |rest, word| Some(rest.split_once(word)?.1)).is_some()
}
