//! A tokenizer's `response_template`.

use celer_chat::{Chat, ReplyRules, ToolChoice};
use celer_template::ChatTemplate;
use celer_text_fixtures::families::{Reply, read, template, tool_request};
use celer_text_fixtures::{byte_level, folder};
use celer_tools::Grammars;
use serde_json::{Value, json};

use crate::grammar::{END, WIDTH, allows};

/// It shows tools, but no call.
const PLAIN_TEMPLATE: &str =
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]";

fn chat(source: &str, fields: Value) -> Chat {
    let config = json!({"chat_template": source, "response_template": {"start_anchor": "[assistant]", "fields": fields}});
    let template =
        ChatTemplate::load(folder(&[("tokenizer_config.json", &config.to_string())])).unwrap().unwrap();
    Chat::new(byte_level(&[], &[]), template).unwrap()
}

fn function(name: &str, arguments: &str) -> Value {
    json!({"type": "function", "function": {"name": name, "arguments": arguments}})
}

fn xml_calls() -> Value {
    json!({
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<tool>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "repeats": true,
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"},
        "transform": function("{tool}", "{content}"),
    })
}

#[test]
fn each_kind_of_content_is_read_and_enforced() {
    let named = |more: Value| {
        let mut field = json!({"open_pattern": r"<\|do\|>(?:call:)?(?P<name>\w+)(?=\W)", "close": "<|done|>", "repeats": true, "transform": function("{name}", "{content}")});
        field.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        field
    };
    let delimited = json!({"unquoted_keys": true, "string_delims": [["«", "»"]]});
    for (calls, text) in [
        (
            json!({"open": ["<do>", "<act>"], "close": "</do>", "repeats": true, "content": "json", "transform": {"type": "function", "function": "{content}"}}),
            r#"<act>{"name": "book", "arguments": {"day": "Mon", "seats": 2}}</do>"#,
        ),
        (
            json!({"open": "<do>", "close": "</do>", "content": "json", "transform_each": true, "transform": function("{tool}", "{input}")}),
            r#"<do>[{"tool": "book", "input": {"day": "Mon", "seats": 2}}]</do>"#,
        ),
        (
            json!({"open": "<do>", "close": "</do>", "content": "python-call-list", "transform_each": true, "transform": function("{name}", "{arguments}")}),
            "<do>[book(day='Mon', seats=2)]</do>",
        ),
        (
            named(json!({"content": "json", "content_args": delimited})),
            "<|do|>call:book{day:«Mon»,seats:2}<|done|>",
        ),
        (named(json!({"content": "kv-lines"})), "<|do|>book\nday: Mon\nseats: 2\n<|done|>"),
        (
            xml_calls(),
            "<tool_call>\n<function=book><parameter=day>  Mon\n</parameter><parameter=seats>2</parameter></function></tool_call>",
        ),
    ] {
        let thinking = json!({"open": "<plan>\n", "close": "</plan>"});
        let chat = chat(
            PLAIN_TEMPLATE,
            json!({"thinking": thinking, "tool_calls": calls, "content": {"close": "<over>"}}),
        );
        assert_eq!((chat.dialect(), chat.notes()), ("response_template", &[][..]));
        let prompt = chat.prepare(tool_request(false), &ReplyRules::default()).unwrap();
        let expected = Reply {
            reasoning: "Hmm.".into(),
            content: "Wait.".into(),
            calls: vec![r#"book {"day":"Mon","seats":2}"#.into()],
        };
        assert_eq!(
            read(prompt.parser, format!("<plan>\nHmm.</plan>Wait.\n{text}<over>").chars().map(String::from)),
            expected
        );

        let tokenizer = byte_level(&[], &[]);
        let rules = ReplyRules { tool_choice: ToolChoice::Required, ..ReplyRules::default() };
        let grammars = Grammars::new(&tokenizer, WIDTH, &[END]).unwrap();
        let forced = chat.prepare(tool_request(false), &rules).unwrap();
        let texts = [text, &text.replace('2', "22")];
        assert_eq!(texts.map(|text| allows(&grammars, &tokenizer, &forced, text)), [true, false], "{text}");
    }
}

#[test]
fn a_template_that_agrees_with_it_keeps_a_values_white_space() {
    let chat = chat(template("qwen-xml").source(true).unwrap(), json!({"tool_calls": xml_calls()}));
    let parser = chat.prepare(tool_request(false), &ReplyRules::default()).unwrap().parser;
    let call =
        "<tool_call>\n<function=book>\n<parameter=day>\n  Mon\n\n</parameter>\n</function>\n</tool_call>";
    assert_eq!(read(parser, [call]).calls, [r#"book {"day":"  Mon\n"}"#]);
}

#[test]
fn what_is_not_found_or_cannot_be_followed_is_noted() {
    let unreadable =
        chat(template("hermes").source(true).unwrap(), json!({"tool_calls": {"open_pattern": "("}}));
    assert!(matches!(unreadable.notes(), [note] if note.contains("response_template is not used")));
    assert_eq!(unreadable.dialect(), "template");
    let plain = Chat::new(byte_level(&[], &[]), ChatTemplate::new(PLAIN_TEMPLATE)).unwrap();
    assert!(matches!(plain.notes(), [note] if note.contains("no syntax for tool calls")));
}
