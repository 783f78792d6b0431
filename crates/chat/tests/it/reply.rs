//! Reading reasoning and tool calls from a streamed reply.

use std::sync::LazyLock;

use celer_chat::{Chat, ChatRequest, ChatTemplate, ReplyEvent, ReplyRules, Tokenizer};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::families::{FAMILIES, MARKUP, Reply, family, read, tokenizers, tool_request};

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| tokenizers()[0].clone());
const BOOK: &str = r#"book {"day":"2026-01-15","seats":2}"#;
const NOW: &str = "book_now {}";

/// Reads the text whole, a character at a time, and from its tokens.
#[track_caller]
fn check(chat: &Chat, request: ChatRequest, text: &str, reasoning: &str, content: &str, calls: &[&str]) {
    let text = text.replace("ARGUMENTS", r#"{"day": "2026-01-15", "seats": 2}"#);
    let calls = calls.iter().map(|call| call.to_string()).collect();
    let expected = Reply { reasoning: reasoning.into(), content: content.into(), calls };
    let mut prompt = chat.prepare(request, &ReplyRules::default()).unwrap();
    assert_eq!(read(prompt.parser.clone(), [&text]), expected);
    assert_eq!(read(prompt.parser.clone(), text.chars().map(String::from)), expected);
    let pieces = TOKENIZER.encode(&text).unwrap().into_iter().map(|id| prompt.detokenizer.push(id));
    assert_eq!(read(prompt.parser, pieces), expected);
}

#[track_caller]
fn check_calls(name: &str, text: &str, content: &str, calls: &[&str]) {
    check(&family(name, &TOKENIZER), tool_request(false), text, "", content, calls);
}

#[test]
fn reasoning_opens_in_the_prompt_or_at_the_start() {
    let chat = family("hermes", &TOKENIZER);
    for (think, text, reasoning, content) in [
        (true, "hmm</think>4", "hmm", "4"),
        (true, "<think>\nhmm\n</think>\n\n4\n", "hmm", "4\n"),
        (true, "cut </thi", "cut </thi", ""),
        (false, "\n<think>a\n\nb</think>\n\n4", "a\n\nb", "4"),
        (false, "<think>\n\n</think>\n\n4", "", "4"),
        (false, " Write <think> here ", "", " Write <think> here "),
        (false, "<thi", "", "<thi"),
    ] {
        check(&chat, tool_request(think), text, reasoning, content, &[]);
    }
    for (source, text) in [
        ("[THINK][/THINK]", "[THINK]hmm[/THINK]4"),
        ("<think></think><response></response>", "<think>hmm</think><response>4</response>"),
    ] {
        let chat = Chat::new(TOKENIZER.clone(), ChatTemplate::new(source)).unwrap();
        check(&chat, ChatRequest::user("Hi"), text, "hmm", "4", &[]);
    }
}

#[test]
fn hermes() {
    let call = r#"<tool_call>{"name": "book", "arguments": ARGUMENTS}</tool_call>"#;
    let two = format!("Sure.\n\n{call}\n<tool_call>\n{{\"name\": \"book_now\"}}\n</tool_call>\nDone.");
    check_calls("hermes", &two, "Sure.\n\nDone.", &[BOOK, NOW]);
    check_calls("hermes", &format!("Use <tool_call> so: {call}\n"), "Use <tool_call> so:", &[BOOK]);
    check_calls("hermes", &call.replace("</tool_call>", "").repeat(2), "", &[BOOK, BOOK]);
    check_calls("hermes", r#" {"name": "book", "arguments": ARGUMENTS}</tool_call>"#, "", &[BOOK]);
    let loose = "<tool_call>{'name': 'f', 'arguments': {'a': '\"</tool_call>\n\\d', 'b': [True, None,],}}";
    check_calls("hermes", loose, "", &[r#"f {"a":"\"</tool_call>\n\\d","b":[true,null]}"#]);
    let quoted = r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>"#;
    check_calls("hermes", quoted, "", &[r#"f {"a":1}"#]);
}

#[test]
fn what_is_not_a_call_stays_content() {
    for text in [
        "<tool_call>no idea</tool_call> ",
        r#"<tool_call>{"name": "book", "arguments": {"day": "Mon"#,
        r#"{"name": "Alice", "arguments": 3}"#,
        "[a link](b) <tool_ca",
    ] {
        check_calls("hermes", text, text, &[]);
    }
}

#[test]
fn qwen_xml_converts_by_the_schema() {
    let function = "<function=book>\n<parameter=day>\n2026-01-15\n</parameter>\n\
                    <parameter=seats>\n2\n</parameter>\n</function>";
    check_calls(
        "qwen-xml",
        &format!("Ok\n<tool_call>\n{function}\n</tool_call>\n").repeat(2),
        "Ok\nOk",
        &[BOOK; 2],
    );
    check_calls("qwen-xml", &format!("{function}\n</tool_call>"), "", &[BOOK]);
    let odd = "<function=book><parameter=day>\n 7\n</function>\n</parameter><parameter=seats>two</parameter>\
               <parameter=class>1</parameter><parameter=return>True</parameter><parameter=via>['Bern']</parameter>\
               <parameter=extra>\n{'a': 1}\n</function>";
    let converted =
        r#"{"day":" 7\n</function>","seats":"two","class":"1","return":true,"via":["Bern"],"extra":{"a":1}}"#;
    check_calls("qwen-xml", odd, "", &[&format!("book {converted}")]);
    let cut = "<tool_call><function=book><parameter=day>20";
    check_calls("qwen-xml", cut, cut, &[]);
}

#[test]
fn the_other_tagged_dialects() {
    let list = r#"[{"name": "book", "arguments": ARGUMENTS, "id": "abcdefghi"}, {"name": "book_now"}]"#;
    let deepseek = |calls: [&str; 2]| {
        let calls = calls.map(|call| format!("<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>")).join("\n");
        format!("<｜tool▁calls▁begin｜>{calls}<｜tool▁calls▁end｜>").replace('|', "<｜tool▁sep｜>")
    };
    let glm = "<tool_call>book\n<arg_key>day</arg_key>\n<arg_value>2026-01-15</arg_value>\
               <arg_key>seats</arg_key><arg_value>2</arg_value>\n</tool_call><tool_call>book_now</tool_call>";
    let llama = r#"{"name": "book", "parameters": ARGUMENTS}; {"type": "function", "name": "book_now"}"#;
    for (name, text) in [
        ("glm", glm),
        ("llama3", llama),
        ("llama3", &format!("<|python_tag|>{llama}")),
        ("mistral-list", &format!("[TOOL_CALLS] {list}")),
        ("mistral", "[TOOL_CALLS]book[CALL_ID]abcdefghi[ARGS]ARGUMENTS[TOOL_CALLS]book_now[ARGS]{}"),
        ("granite", &format!("<|tool_call|>{list}")),
        ("granite", &format!("<tool_call>{list}")),
        (
            "deepseek-v3",
            &deepseek(["function|book\n```json\nARGUMENTS\n```", "function|book_now\n```json\n```"]),
        ),
        ("deepseek-v3.1", &deepseek(["book|ARGUMENTS", "book_now|{}"])),
    ] {
        check_calls(name, text, "", &[BOOK, NOW]);
    }
    check_calls("mistral", "[TOOL_CALLS]book[ARGS]{day: 1}", "", &["book {day: 1}"]);
}

#[test]
fn harmony_channels() {
    let chat = family("harmony", &TOKENIZER);
    let analysis = "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant";
    let answer = format!("{analysis}<|channel|>final<|message|>4<|return|>");
    check(&chat, ChatRequest::user("Hi"), &answer, "hmm", "4", &[]);
    check(&chat, ChatRequest::user("Hi"), "4", "", "4", &[]);
    for header in [
        "<|channel|>commentary to=functions.book <|constrain|>json",
        " to=functions.book<|channel|>commentary json",
    ] {
        let text =
            format!("{analysis}<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant{header}");
        check(&chat, tool_request(false), &(text + "<|message|>ARGUMENTS"), "hmm", "Wait.", &[BOOK]);
    }
}

#[test]
fn text_and_calls_come_as_soon_as_they_are_certain() {
    let rules = ReplyRules { single_call: true, ..ReplyRules::default() };
    let mut parser = family("hermes", &TOKENIZER).prepare(tool_request(true), &rules).unwrap().parser;
    assert_eq!(parser.push("hmm </"), [ReplyEvent::Reasoning("hmm".into())]);
    assert_eq!(parser.push("think>{\"x\" <tool"), [ReplyEvent::Content("{\"x\"".into())]);
    assert!(matches!(parser.push("_call>{\"name\": \"a\"}</tool_call>")[..], [ReplyEvent::ToolCall(_)]));
    assert_eq!(parser.push("<tool_call>{\"name\": \"second\"}</tool_call>"), []);
}

#[test]
fn any_split_gives_the_same_reply() {
    let others = [
        " ",
        "\n",
        "é",
        "<",
        "[",
        "]",
        "{",
        "}",
        "\"",
        "'",
        "\\",
        ">",
        ";",
        "book",
        "function",
        "```json",
        "analysis",
        " to=functions.book",
        "<function=book>",
        "</function>",
        "<parameter=day>",
        "</parameter>",
        r#"{"name": "book""#,
        r#"{"name": "book", "arguments": {"a": 1}}"#,
    ];
    for (name, call) in FAMILIES {
        // Mostly the dialect's own markup, so that the texts reach deep into its reader.
        let own = |piece: &&str| piece.contains("think") || call.contains(piece);
        let likely: Vec<_> = MARKUP.split(' ').filter(own).chain(others).collect();
        let pieces: Vec<_> = likely.repeat(4).into_iter().chain(MARKUP.split(' ')).collect();
        let chat = family(name, &TOKENIZER);
        let parsers = [false, true]
            .map(|think| chat.prepare(tool_request(think), &ReplyRules::default()).unwrap().parser);
        proptest!(|(pieces in vec(select(pieces), 0..30), cuts in vec(any::<Index>(), 0..12))| {
            let text = pieces.concat();
            let cuts = cuts.iter().map(|cut| text.floor_char_boundary(cut.index(text.len() + 1)));
            let mut cuts: Vec<_> = cuts.chain([0, text.len()]).collect();
            cuts.sort_unstable();
            for parser in &parsers {
                let whole = read(parser.clone(), [&text]);
                prop_assert_eq!(&read(parser.clone(), cuts.windows(2).map(|cut| &text[cut[0]..cut[1]])), &whole);
                prop_assert_eq!(&read(parser.clone(), text.chars().map(String::from)), &whole);
            }
        });
    }
}

#[test]
fn a_reply_without_markup_is_unchanged() {
    let parser =
        family("hermes", &TOKENIZER).prepare(tool_request(false), &ReplyRules::default()).unwrap().parser;
    proptest!(|(pieces in vec(r#"[ \n<>/{}\["'té]{0,4}"#, 0..10))| {
        prop_assert_eq!(read(parser.clone(), &pieces), Reply { content: pieces.concat(), ..Reply::default() });
    });
}

/// Each of these would take minutes if the reader went back over what it holds.
#[test]
fn a_model_that_repeats_itself_costs_no_more_than_its_text() {
    for (name, start, piece, count) in [
        ("hermes", "", "        ", 100_000),
        ("hermes", "{", "        ", 100_000),
        ("hermes", "<tool_call>{\"", "</tool_call>", 20_000),
        ("qwen-xml", "", "<tool_call><parameter=", 500),
        ("harmony", "", "no header ", 100_000),
    ] {
        let parser =
            family(name, &TOKENIZER).prepare(tool_request(false), &ReplyRules::default()).unwrap().parser;
        let reply = read(parser, [start].into_iter().chain(std::iter::repeat_n(piece, count)));
        assert!(
            reply == Reply { content: start.to_owned() + &piece.repeat(count), ..Reply::default() },
            "{piece}"
        );
    }
}
