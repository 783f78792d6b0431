//! A small template in each tool-call dialect, and ways to drive a `Chat` made from one.

use celer_chat::{Chat, ChatRequest, ChatTemplate, ReplyEvent, ReplyParser, Tokenizer};
use serde_json::{Value, json};

use crate::fixtures::byte_level;

/// Each dialect's name, with how its template prints the call `f`.
pub(crate) const FAMILIES: [(&str, &str); 10] = [
    ("hermes", "<tool_call>{{ f | tojson }}</tool_call>"),
    (
        "qwen-xml",
        "<tool_call><function={{ f.name }}>{% for k, v in f.arguments | items %}<parameter={{ k }}>{{ v }}\
         </parameter>{% endfor %}</function></tool_call>",
    ),
    (
        "glm",
        "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<arg_key>{{ k }}</arg_key>\
         <arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>",
    ),
    ("llama3", "{# <|start_header_id|>ipython #}{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
    ("mistral-list", "[TOOL_CALLS]{{ [f] | tojson }}"),
    ("mistral", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    (
        "deepseek-v3",
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name + '\n```json\n' + f.arguments }}```",
    ),
    ("deepseek-v3.1", "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}"),
    ("granite", "{# <|start_of_role|> #}"),
    (
        "harmony",
        " to=functions.{{ f.name }}<|channel|>commentary<|message|>{{ f.arguments | tojson }}<|call|>",
    ),
];

pub(crate) const MARKUP: &str = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> \
    </arg_value> <|python_tag|> [TOOL_CALLS] [ARGS] [CALL_ID] <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> \
    <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> <|tool_call|> <|start|> <|channel|> <|message|> <|end|> \
    <|constrain|> <|call|> <|return|>";

/// Families differ in whether their markup is special tokens, other added tokens or plain text.
pub(crate) fn tokenizers() -> [Tokenizer; 3] {
    let markup: Vec<_> = MARKUP.split(' ').collect();
    [byte_level(&markup, &[]), byte_level(&[], &markup), byte_level(&[], &[])]
}

/// The template opens the reasoning itself if the request sets `think`.
pub(crate) fn family(name: &str, tokenizer: &Tokenizer) -> Chat {
    let (_, call) = FAMILIES.iter().find(|(family, _)| *family == name).unwrap();
    let source = "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}{{ m.content }}\
        {% for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}<|im_end|>{% endfor %}\
        <|start|>assistant{{ '<think>\n' if think }}";
    let chat = Chat::new(tokenizer.clone(), ChatTemplate::new(source.replace("CALL", call))).unwrap();
    assert_eq!(chat.dialect(), name);
    chat
}

pub(crate) fn request(value: Value) -> ChatRequest {
    serde_json::from_value(value).unwrap()
}

/// A question, with a tool of many kinds of parameter and a tool of none.
pub(crate) fn tool_request(think: bool) -> ChatRequest {
    let parameters = json!({"type": "object", "required": ["day", "seats"], "properties": {
        "day": {"type": "string", "maxLength": 40},
        "seats": {"type": "integer", "minimum": 1, "maximum": 9},
        "class": {"enum": ["1", "2"]},
        "return": {"type": ["boolean", "null"]},
        "via": {"$ref": "#/$defs/stops"},
    }, "$defs": {"stops": {"type": "array", "items": {"const": "Bern"}, "maxItems": 2}}});
    request(json!({
        "messages": [{"role": "user", "content": "Hi"}],
        "tools": [{"type": "function", "function": {"name": "book", "parameters": parameters}}, {"name": "book_now"}],
        "chat_template_kwargs": {"think": think},
    }))
}

/// A whole reply. Each call is written as `name arguments`.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Reply {
    pub(crate) reasoning: String,
    pub(crate) content: String,
    pub(crate) calls: Vec<String>,
}

pub(crate) fn read(mut parser: ReplyParser, pieces: impl IntoIterator<Item = impl AsRef<str>>) -> Reply {
    let mut events: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece.as_ref())).collect();
    events.extend(parser.finish());
    let mut reply = Reply::default();
    for event in events {
        match event {
            ReplyEvent::Reasoning(text) => reply.reasoning += &text,
            ReplyEvent::Content(text) => reply.content += &text,
            ReplyEvent::ToolCall(call) => reply.calls.push(format!("{} {}", call.name, call.arguments)),
        }
    }
    reply
}
