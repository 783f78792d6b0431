//! Reading reasoning and tool calls from a streamed reply.

use std::sync::LazyLock;

use celer_chat::{Chat, ReplyRules};
use celer_template::{ChatRequest, ChatTemplate, Message};
use celer_text_fixtures::families::{
    FAMILIES, MARKUP, Reply, collect, family, read, template, tokenizers, tool_request,
};
use celer_tokenizer::Tokenizer;
use celer_tools::ReplyEvent;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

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
fn prose_that_mentions_a_call_stays_text() {
    let json = r#"<tool_call>{"name": "book_now", "arguments": {}}</tool_call>"#;
    let xml = "<tool_call><function=book_now></function></tool_call>";
    for (name, call) in [("hermes", json), ("qwen-xml", xml)] {
        let undeclared = call.replace("book_now", "example");
        for text in [
            format!("Write `{call}`"),
            format!("Write {call} to book, and wait."),
            format!("It looks like this: {undeclared}"),
            format!("For example:\n```xml\n{call}\n```"),
            format!("```\n{call}\n```\nThat is how."),
            "Write `<function=book>` and then the rest, or <function=book> and <tool_call> tags.".into(),
            "<function=example></function>".into(),
            "```json\n{\"name\": \"book\", \"pages\": 3}\n```".into(),
        ] {
            check_calls(name, &text, &text, &[]);
        }
        check_calls(name, &format!("I will run `ls`{call}"), "I will run `ls`", &[NOW]);
        check_calls(name, &format!("```sh\nls\n```\nNow: {call}"), "```sh\nls\n```\nNow:", &[NOW]);
    }
}

#[test]
fn a_slip_gives_the_call_that_was_meant() {
    let object = r#"{"name": "book", "arguments": ARGUMENTS}"#;
    let fields = "<parameter=day>\n2026-01-15\n</parameter>\n<parameter=seats>\n2\n</parameter>\n";
    let xml = format!("<tool_call>\n<function=book>\n{fields}</function>\n</tool_call>");
    for (name, text) in [
        ("hermes", format!("```json\n{object}\n```\n")),
        ("hermes", format!("```\n<tool_call>{object}</tool_call>\n```")),
        ("hermes", format!("<tool_call>\n```json\n{object}\n```\n</tool_call>")),
        ("hermes", format!("<tool_call>[{object}]</tool_call>")),
        ("hermes", format!("<tool_call>{object}}}</tool_call>")),
        ("hermes", format!(r#"<tool_call>{{"type": "function", "function": {object}}}"#)),
        ("hermes", r#"<tool_call>{"arguments": ARGUMENTS, "name": "book"</tool_call>"#.into()),
        ("hermes", r#"<tool_call>{"name": "book", "arguments": {"day": "2026-01-15", "seats": 2"#.into()),
        ("qwen-xml", format!("<tool_call>{object}</tool_call>")),
        ("qwen-xml", format!("```xml\n{xml}\n```")),
        ("qwen-xml", xml.replace("</function>", "")),
        ("qwen-xml", xml.replace("</parameter>\n", "")),
        ("qwen-xml", xml.replacen("</parameter>\n", "", 1)),
        ("qwen-xml", xml.replace("</function>\n</tool_call>", "")),
    ] {
        check_calls(name, &text, "", &[BOOK]);
    }

    let chat = family("qwen-xml", &TOKENIZER);
    check(&chat, tool_request(true), &format!("I will.\n\n{xml}\n"), "I will.", "", &[BOOK]);
    let drafted = format!("Like {xml}, or <function=book>\n<parameter=day>\nsome day.");
    check(&chat, tool_request(true), &format!("{drafted}</think>{xml}"), &drafted, "", &[BOOK]);
}

#[test]
fn a_limit_leaves_no_call_without_its_end() {
    let parser =
        family("qwen-xml", &TOKENIZER).prepare(tool_request(false), &ReplyRules::default()).unwrap().parser;
    let text = "<tool_call>\n<function=book>\n<parameter=day>\nMon\n</parameter>\n";
    let mut cut = parser.clone();
    let mut ended = parser;
    assert_eq!(
        collect([cut.push(text), cut.cut()].concat()),
        Reply { content: text.into(), ..Reply::default() }
    );
    assert_eq!(collect([ended.push(text), ended.finish()].concat()).calls, [r#"book {"day":"Mon"}"#]);
}

#[test]
fn a_reply_goes_on_from_wherever_its_prefill_leaves_off() {
    // One template opens the reasoning in every turn of the model's, and the other in none.
    let turns = "{# </think> <think> #}{% for m in messages %}[{{ m.role }}]OPEN{{ m.content }}{% endfor %}";
    let chat = |open| Chat::new(TOKENIZER.clone(), ChatTemplate::new(turns.replace("OPEN", open))).unwrap();
    let opening = chat("{{ '<think>' if m.role == 'assistant' }}");
    let plain = chat("");
    let call = r#"<tool_call>{"name": "book_now"}</tool_call>"#;
    for (chat, prefill, text, reasoning, content, calls) in [
        (&plain, "<think>Let me", " see.</think>4", " see.", "4", &[][..]),
        (&plain, "<think>a</think>It is", " <think>4", "", " <think>4", &[]),
        (&plain, "<think>a</think>", "\n\n4", "", "4", &[]),
        (&plain, "<think>a</thi", "nk>4", "", "4", &[]),
        (&plain, "The tag is", " <think>", "", " <think>", &[]),
        (&plain, "1 <", " 2", "", " 2", &[]),
        (&opening, "Let me", " see.</think>4", " see.", "4", &[]),
        (&opening, "a</think>It is", " 4", "", " 4", &[]),
        (&plain, &call[..20], &call[20..], "", "", &[NOW]),
        (&plain, call, "\nDone.", "", "Done.", &[]),
    ] {
        let mut request = tool_request(false);
        request.messages.push(Message::new("assistant", prefill));
        request.chat_template_kwargs.insert("continue_final_message".into(), true.into());
        check(chat, request, text, reasoning, content, calls);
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
    check_calls("mistral", "[TOOL_CALLS]book[ARGS]{day: 1}", "", &[r#"book {"day":1}"#]);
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
    assert_eq!(parser.push("think>{\"x\"\n<tool"), [ReplyEvent::Content("{\"x\"".into())]);
    let started =
        [ReplyEvent::CallStarted { name: "book".into() }, ReplyEvent::CallArguments("{\"day\":\"Mo".into())];
    assert_eq!(parser.push("_call>{\"name\": \"book\", \"arguments\": {\"day\": \"Mo"), started);
    assert!(matches!(
        parser.push("n\"}}</tool_call>")[..],
        [ReplyEvent::CallArguments(_), ReplyEvent::ToolCall(_)]
    ));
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
        "`",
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
        // Stretches of a real call take them deeper still.
        let sample = crate::round_trip::sample(&template(name)).unwrap_or_default();
        let sample = sample.replace("save", "book").replace("text", "day").replace("path", "seats");
        let stretches = sample.split_inclusive(['>', '\n', ',', '(']).chain(sample.split_inclusive("VALUE"));
        let likely: Vec<_> = MARKUP.split(' ').filter(own).chain(others).chain(stretches).collect();
        let pieces: Vec<_> =
            likely.repeat(4).into_iter().chain(MARKUP.split(' ')).map(str::to_owned).collect();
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
