//! A small template in each tool-call dialect, and ways to drive a `Chat` made from one.

use celer_chat::Chat;
use celer_template::{ChatRequest, ChatTemplate};
use celer_tokenizer::Tokenizer;
use celer_tools::{ReplyEvent, ReplyParser};
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::byte_level;

/// A family's name, with how its template prints the call `f`. A `|||` parts what it prints before the first call,
/// for each call, between two and after the last.
pub const FAMILIES: [(&str, &str); 18] = [
    ("hermes", "<tool_call>\n{{ f | tojson }}\n</tool_call>"),
    (
        "qwen-xml",
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}<parameter={{ k }}>\n\
         {{ v | tojson if v is mapping else v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    ),
    (
        "glm",
        "<tool_call>{{ f.name }}{% for k, v in f.arguments | items %}<arg_key>{{ k }}</arg_key>\
         <arg_value>{{ v if v is string else v | tojson }}</arg_value>{% endfor %}</tool_call>",
    ),
    (
        "llama3",
        "{# <|start_header_id|>ipython #}|||{{ {'name': f.name, 'parameters': f.arguments} | tojson }}|||; |||",
    ),
    ("mistral-list", "[TOOL_CALLS][|||{{ (f | tojson)[:-1] }}, \"id\": \"{{ c.id }}\"}|||, |||]"),
    ("mistral", "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
    (
        "deepseek-v3",
        "<｜tool▁calls▁begin｜>|||<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name + '\n```json\n' + f.arguments }}\
         \n```<｜tool▁call▁end｜>|||{{ '\n' }}|||<｜tool▁calls▁end｜>",
    ),
    (
        "deepseek-v3.1",
        "<｜tool▁calls▁begin｜>|||<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ f.arguments | tojson }}\
         <｜tool▁call▁end｜>||||||<｜tool▁calls▁end｜>",
    ),
    ("granite", "{# <|start_of_role|> #}"),
    (
        "harmony",
        "||| to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}\
         |||<|end|><|start|>assistant|||",
    ),
    (
        "typed-tags",
        "<calls>|||<invoke name=\"{{ f.name }}\" index=\"{{ loop.index }}\">{% for k, v in f.arguments | items %}\
         <arg name=\"{{ k }}\" string=\"{{ (v is string) | tojson }}\">{{ v if v is string else v | tojson }}</arg>\
         {% endfor %}</invoke>||||||</calls>",
    ),
    (
        "cdata",
        "<function name=\"{{ f.name }}\">{% for k, v in f.arguments | items %}<param name=\"{{ k }}\">\
         {{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v }}</param>{% endfor %}</function>",
    ),
    (
        "delimited",
        "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}\
         {% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}}\
         {% elif v is sequence and v is not none %}[{% for x in v %}{{ show(x) }}{{ ',' if not loop.last }}{% endfor %}]\
         {% else %}{{ v | tojson }}{% endif %}{% endmacro %}<tool_call>call:{{ f.name }}{{ show(f.arguments) }}</tool_call>",
    ),
    (
        "python",
        "<tool_call>[|||{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={{ v | tojson if v is string else v }}\
         {{ ', ' if not loop.last }}{% endfor %})|||, |||]</tool_call>",
    ),
    (
        "python-unescaped",
        "<tool_call>[|||{{ f.name }}({% for k, v in f.arguments | items %}{{ k }}={{ \"'\" ~ v ~ \"'\" if v is string else v }}\
         {{ ', ' if not loop.last }}{% endfor %})|||, |||]</tool_call>",
    ),
    ("name-as-key", "<calls>[|||{{ {f.name: f.arguments} | tojson }}|||, |||]</calls>"),
    (
        "name-in-id",
        "<calls>|||<call>{{ c.id }}<args>{{ f.arguments | tojson(ensure_ascii=true) }}</call>||||||</calls>",
    ),
    (
        "indented",
        "Action:\n```json\n[|||{{ {'id': c.id, 'tool': f.name, 'input': f.arguments} | tojson(indent=4) }}|||,|||]```",
    ),
];

pub const MARKUP: &str = "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> \
    </arg_value> <|python_tag|> [TOOL_CALLS] [ARGS] [CALL_ID] <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> \
    <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> <|tool_call|> <|start|> <|channel|> <|message|> <|end|> \
    <|constrain|> <|call|> <|return|> <|q|> <calls> </calls> <call> </call> <args>";

/// Families differ in whether their markup is special tokens, other added tokens or plain text.
pub fn tokenizers() -> [Tokenizer; 3] {
    let markup: Vec<_> = MARKUP.split(' ').collect();
    [byte_level(&markup, &[]), byte_level(&[], &markup), byte_level(&[], &[])]
}

/// The template opens the reasoning itself if the request sets `think`.
pub fn template(name: &str) -> ChatTemplate {
    let (_, markup) = FAMILIES.iter().find(|(family, _)| *family == name).unwrap();
    let [open, call, separator, close] =
        Vec::from_iter(markup.split("|||")).try_into().unwrap_or(["", markup, "", ""]);
    let calls = [
        "{% for c in m.tool_calls %}{% set f = c.function %}{% if loop.first %}",
        open,
        "{% else %}",
        separator,
        "{% endif %}",
        call,
        "{% if loop.last %}",
        close,
        "{% endif %}{% endfor %}",
    ];
    let source = "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}{{ m.content }}\
        CALLS<|im_end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{{ '<think>\n' if think }}{% endif %}";
    ChatTemplate::new(source.replace("CALLS", &calls.concat()))
}

pub fn family(name: &str, tokenizer: &Tokenizer) -> Chat {
    let chat = Chat::new(tokenizer.clone(), template(name)).unwrap();
    let is_hand_written = ["llama3", "mistral", "deepseek-v3", "granite", "harmony"].contains(&name);
    assert_eq!(chat.dialect(), if is_hand_written { name } else { "template" }, "{name}");
    chat
}

pub fn request(value: Value) -> ChatRequest {
    serde_json::from_value(value).unwrap()
}

/// A question, with a tool of many kinds of parameter and a tool of none.
pub fn tool_request(think: bool) -> ChatRequest {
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
pub struct Reply {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<String>,
}

pub fn read(mut parser: ReplyParser, pieces: impl IntoIterator<Item = impl AsRef<str>>) -> Reply {
    let mut events: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece.as_ref())).collect();
    events.extend(parser.finish());
    collect(events)
}

/// Adds the events up, and checks that each call streams as what it turns out to be.
pub fn collect(events: Vec<ReplyEvent>) -> Reply {
    let mut reply = Reply::default();
    let mut streamed = None;
    for event in events {
        match (event, &mut streamed) {
            (ReplyEvent::Reasoning(text), None) => reply.reasoning += &text,
            (ReplyEvent::Content(text), None) => reply.content += &text,
            (ReplyEvent::CallStarted { name }, None) => streamed = Some(name + " "),
            (ReplyEvent::CallArguments(more), Some(call)) => *call += &more,
            (ReplyEvent::ToolCall(call), Some(_)) => {
                serde_json::from_str::<IgnoredAny>(&call.arguments).unwrap();
                reply.calls.push(format!("{} {}", call.name, call.arguments));
                assert_eq!(streamed.take().as_ref(), reply.calls.last());
            }
            (ReplyEvent::BrokenCall(text), Some(_)) => {
                (reply.content, streamed) = (reply.content + &text, None)
            }
            (event, _) => panic!("{event:?} is out of order"),
        }
    }
    assert_eq!(streamed, None);
    reply
}
