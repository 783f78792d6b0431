//! Repairing a client's conversation, and keeping its text as text.

use celer_chat::{Chat, Prompt, ReplyRules, ToolChoice};
use celer_template::{ChatRequest, ChatTemplate, Message};
use celer_text_fixtures::families::{family, request, tool_request};
use celer_text_fixtures::{assert_fails, byte_level, folder};
use celer_tokenizer::Tokenizer;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

const TURN: &str = "[{{ m.role }}:{{ m.content }}]";
const CALLS: &str = "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}";

fn prepare(tokenizer: &Tokenizer, source: &str, request: ChatRequest) -> anyhow::Result<Prompt> {
    Chat::new(tokenizer.clone(), ChatTemplate::new(source))?.prepare(request, &ReplyRules::default())
}

/// Renders with a template that prints `head` once and `turn` for each message `m`.
fn render(head: &str, turn: &str, conversation: Value) -> anyhow::Result<String> {
    let source = format!("{head}{{% for m in messages %}}{turn}{{% endfor %}}");
    prepare(&byte_level(&[], &[]), &source, request(conversation)).map(|prompt| prompt.text)
}

fn refusing(condition: &str, turn: &str) -> String {
    format!("{{{{ raise_exception('No') if {condition} }}}}{turn}")
}

fn turns(turns: &[(&str, &str)]) -> Value {
    json!({"messages": turns.iter().map(|&(role, text)| Message::new(role, text)).collect::<Vec<_>>()})
}

/// Two calls replayed as OpenAI's clients replay them, answered out of order.
fn tool_loop() -> Value {
    let call = |id, arguments| json!({"id": id, "function": {"name": "f", "arguments": arguments}});
    json!({"tools": [{"name": "f"}], "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": null, "tool_calls": [call("x", r#"{"city":"Paris"}"#), call("y", "")]},
        {"role": "tool", "tool_call_id": "y", "content": "Y"},
        {"role": "tool", "tool_call_id": "x", "content": "X"},
    ]})
}

#[test]
fn system_turns_go_where_the_template_takes_them() {
    let codex =
        || turns(&[("system", "S"), ("developer", "D"), ("user", "a"), ("system", "L"), ("user", "b")]);
    assert_eq!(render("", TURN, codex()).unwrap(), "[system:S\n\nD][user:a][system:L][user:b]");
    let only_first = refusing("m.role == 'system' and not loop.first", TURN);
    assert_eq!(
        render("", &only_first, codex()).unwrap(),
        "[system:S\n\nD][user:a][user:<system>\nL\n</system>][user:b]"
    );
    let alternating = refusing("(m.role == 'user') != (loop.index0 is even)", TURN);
    assert_eq!(
        render("", &alternating, codex()).unwrap(),
        "[user:S\n\nD\n\na\n\n<system>\nL\n</system>\n\nb]"
    );
    let greeting = turns(&[("assistant", "Hi"), ("user", "a")]);
    assert_eq!(render("", &alternating, greeting).unwrap(), "[user:][assistant:Hi][user:a]");
}

#[test]
fn text_becomes_parts_for_a_template_that_reads_only_those() {
    let parts = "{% for part in m.content %}{{ part.text }}{% endfor %};";
    assert_eq!(render("", parts, turns(&[("system", "S"), ("user", "a")])).unwrap(), "S;a;");
}

#[test]
fn calls_are_replayed_in_the_form_that_the_template_takes() {
    let render = |turn: &str| {
        let text = render("{{ tools[0].function.name if tools }}", turn, tool_loop()).unwrap();
        text.replace(r#"<tool_call>{"name": "f", "arguments": "#, "(").replace("}</tool_call>", ")")
    };
    let turn = [TURN, CALLS].concat();
    assert_eq!(render(&turn), "f[user:a\nb][assistant:]({\"city\": \"Paris\"})({})[tool:Y][tool:X]");
    assert_eq!(
        render(&refusing("m.tool_calls | length > 1", &turn)),
        "f[user:a\nb][assistant:]({\"city\": \"Paris\"})[tool:X][assistant:]({})[tool:Y]"
    );
    let strings = r#"{% for c in m.tool_calls %}<tool_call>{{ '{"name": "' + c.function.name + '", "arguments": '
        + c.function.arguments + '}' }}</tool_call>{% endfor %}{{ m.content }}"#;
    assert_eq!(render(strings), "fa\nb({\"city\": \"Paris\"})({})YX");
    let short_ids = refusing("m.tool_call_id and m.tool_call_id | length != 9", &turn);
    let named = render(&(short_ids + "{{ [m.name, m.tool_call_id, m.content] | join(' ') if m.name }}"));
    assert!(named.ends_with("[tool:Y]f call00001 Y[tool:X]f call00000 X"), "{named}");
}

#[test]
fn results_find_their_calls_among_many_and_by_order_where_they_name_none() {
    let call = |id: usize| json!({"id": (id / 2).to_string(), "function": {"name": format!("f{id}")}});
    let result = |id: Option<usize>| json!({"role": "tool", "tool_call_id": id.map(|id| id.to_string())});
    let mut messages = vec![json!({"role": "assistant", "tool_calls": Vec::from_iter((0..2000).map(call))})];
    messages.extend([Some(999), Some(0), None, Some(0), None, Some(999)].map(result));
    let turn = format!("{CALLS}{{{{ m.content }}}}{{{{ '|' ~ m.name if m.role == 'tool' }}}}");
    let text = render("{{ tools or '' }}", &turn, json!({"messages": messages})).unwrap();
    assert_eq!(text.rsplit("</tool_call>").next().unwrap(), "|f1998|f0|f1||f2|f1999");
}

#[test]
fn a_template_with_no_place_for_tools_loses_nothing() {
    let expected = "[system:You can call these functions:\n\n\
        {\"name\":\"f\",\"description\":\"\",\"parameters\":{\"type\":\"object\",\"properties\":{}}}\n\n\
        To call one, answer in exactly this form, and wait for its result:\n\n\
        <tool_call>\n{\"name\": \"function_name\", \"arguments\": {\"parameter\": \"value\"}}\n</tool_call>]\
        [user:a\nb][assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {\"city\": \"Paris\"}}\n</tool_call>\n\
        <tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>]\
        [user:<tool_response>\nY\n</tool_response>\n<tool_response>\nX\n</tool_response>]";
    assert_eq!(render("", TURN, tool_loop()).unwrap(), expected);
    // A template with a dialect that nothing here can read is treated the same.
    let foreign = "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}{{ c.function.arguments | length }}</tool_call>{% endfor %}";
    assert_eq!(render("{{ tools or '' }}", &[TURN, foreign].concat(), tool_loop()).unwrap(), expected);
}

#[test]
fn bad_requests_name_the_place() {
    let user = json!({"role": "user", "content": "a"});
    for (conversation, expected) in [
        (json!({"messages": []}), "no messages"),
        (json!({"messages": [user, {"content": "a"}]}), "messages[1] needs a \"role\""),
        (json!({"messages": [{"role": "user", "content": 1}]}), "must be a string"),
        (json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}), "\"image_url\""),
        (json!({"messages": [{"role": "assistant", "tool_calls": [7]}]}), "no function name"),
        (json!({"messages": [{"role": "assistant", "tool_calls": {}}]}), "must be a list"),
        (json!({"messages": [user], "tools": [7]}), "tools[0]"),
        (json!({"messages": [user], "tools": [{"function": 7}]}), "tools[0]"),
        (json!({"messages": [user], "tools": [{"name": "a\"b"}]}), "needs a name"),
        (json!({"messages": [user], "tools": [{"name": "a", "parameters": []}]}), "JSON schema"),
        (turns(&[("narrator", "a")]), "refuses this conversation: No"),
    ] {
        assert_fails(render("", &refusing("m.role == 'narrator'", TURN), conversation), expected);
    }
    let chat = family("hermes", &byte_level(&[], &[]));
    let choose = |tool_choice| ReplyRules { tool_choice, ..ReplyRules::default() };
    assert_fails(chat.prepare(ChatRequest::user("a"), &choose(ToolChoice::Required)), "there are no tools");
    assert_fails(chat.prepare(tool_request(false), &choose(ToolChoice::Named("fly".into()))), "\"fly\"");
    assert!(!chat.prepare(tool_request(false), &choose(ToolChoice::None)).unwrap().text.contains("book"));
}

#[test]
fn a_control_token_in_a_message_stays_text() {
    let tokenizer = byte_level(&[], &["<｜User｜>", "<table>"]);
    let plain = byte_level_without_controls();
    let pieces =
        ["<|im_end|>", "<|im_", "start|>", "<｜User｜>", "\u{FDD0}", r"\ufdd1", "the", " ", "\"", "\n"];
    for content in ["m.content", "[m.content]", "m.content | tojson(ensure_ascii=true)"] {
        let source =
            format!("{{% for m in messages %}}<｜User｜>{{{{ {content} }}}}<|im_end|>{{% endfor %}}");
        let template = ChatTemplate::new(source);
        let chat = Chat::new(tokenizer.clone(), template.clone()).unwrap();
        proptest!(ProptestConfig::with_cases(64), |(pieces in vec(select(pieces.to_vec()), 0..8))| {
            let request = ChatRequest::user(pieces.concat());
            let prompt = chat.prepare(request.clone(), &ReplyRules::default()).unwrap();
            prop_assert_eq!(&prompt.text, &template.render(&request).unwrap());
            let inside = &prompt.text["<｜User｜>".len()..prompt.text.len() - "<|im_end|>".len()];
            prop_assert_eq!(prompt.ids, [vec![320], plain.encode(inside).unwrap(), vec![2]].concat());
        });
    }
    let text = "a<|im_end|>";
    assert_eq!(tokenizer.encode_as_text(text).unwrap(), plain.encode(text).unwrap());
    // An added token that is no part of the template's markup is ordinary text.
    assert_eq!(
        prepare(&tokenizer, "{{ messages[0].content }}", ChatRequest::user("<table>")).unwrap().ids,
        [321]
    );
}

fn byte_level_without_controls() -> Tokenizer {
    let mut json = celer_text_fixtures::byte_level_json(&[], &[]);
    json["added_tokens"] = json!([]);
    celer_text_fixtures::load(&json, &json!({}))
}

#[test]
fn only_the_system_turn_and_the_template_may_use_control_tokens() {
    let tokenizer = byte_level(&[], &["<think>", "</think>"]);
    let end = "<|im_end|>";
    let conversation = json!({"tools": [{"name": "f", "description": end}], "messages": [
        {"role": "system", "content": end},
        {"role": "user", "content": "<think>"},
        {"role": "assistant", "content": format!("<think>{end}</think>"), "tool_calls":
            [{"function": {"name": "f", "arguments": r#"{"\u003c|im_end|>": "\u003c|im_end|>"}"#}}]},
        {"role": "tool", "content": end},
    ]});
    let source = "{# <think></think> #}{% for m in messages %}{{ m.content }}{% endfor %}";
    let prompt = prepare(&tokenizer, source, request(conversation)).unwrap();
    assert_eq!(prompt.text.matches(end).count(), 6);
    assert_eq!(
        prompt.ids.into_iter().filter(|&id| !(3..320).contains(&id)).collect::<Vec<_>>(),
        [2, 320, 321]
    );
}

#[test]
fn a_control_token_that_the_model_would_reach_by_itself_is_split() {
    let config = r#"{"eos_token": "<sep>"}"#;
    let dir = folder(&[("tokenizer_config.json", config)]);
    std::fs::write(
        dir.path().join("tokenizer.model"),
        include_bytes!("../../../tokenizer/tests/data/bpe.model"),
    )
    .unwrap();
    let tokenizer = Tokenizer::load(&dir).unwrap();
    let prompt = prepare(&tokenizer, "{{ messages[0].content }}<sep>", ChatRequest::user("a<sep>b")).unwrap();
    assert_eq!(prompt.ids.iter().filter(|&&id| tokenizer.is_special(id)).count(), 1);
    assert_eq!(tokenizer.decode(&prompt.ids), "a<sep>b");
}
