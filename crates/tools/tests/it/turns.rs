//! A whole turn as each family writes it: reasoning, some text and two calls. It passes the grammar, is read whole
//! and in pieces, and comes back in the next prompt as it was written.

use celer_chat::{Chat, ReplyRules, ToolChoice};
use celer_template::{ChatRequest, ChatTemplate};
use celer_text_fixtures::families::{Reply, family, read, request, tool_request};
use celer_text_fixtures::published::llama_cpp_templates;
use celer_text_fixtures::{byte_level, tekken};
use celer_tokenizer::Tokenizer;
use celer_tools::Grammars;
use serde_json::json;

use crate::grammar::{END, WIDTH, allows};

const REASONING: &str = "Hmm.";
const TEXT: &str = "Wait.";
const ARGUMENTS: &str = r#"{"day":"Monday","seats":2}"#;

struct Turn {
    /// The family's added tokens that the turn needs, with spaces between them.
    tokens: &'static str,
    /// From where the prompt ends, and without the token that ends it.
    text: &'static str,
}

const GEMMA: Turn = Turn {
    tokens: "<|channel> <channel|> <|tool_call> <tool_call|> <|\"|> <|tool_response> <turn|>",
    text: "<|channel>thought\nHmm.\n<channel|>Wait.<|tool_call>call:book{day:<|\"|>Monday<|\"|>,seats:2}<tool_call|>\
           <|tool_call>call:book_now{}<tool_call|>",
};
const MUSE: Turn = Turn {
    tokens: "<|start|> <|message|> <|eom|> <|eot|>",
    text: " to=self<|message|>Hmm.<|eom|><|start|>assistant to=user<|message|>Wait.<|eom|>\
           <|start|>assistant to=book<|message|><atem:function_calls>\n<atem:invoke name=\"book\">\n\
           <atem:parameter name=\"day\">Monday</atem:parameter>\n<atem:parameter name=\"seats\">2</atem:parameter>\n\
           </atem:invoke>\n</atem:function_calls><|eom|><|start|>assistant to=book_now<|message|>\
           <atem:function_calls>\n<atem:invoke name=\"book_now\">\n</atem:invoke>\n</atem:function_calls>",
};
const MISTRAL: Turn = Turn {
    tokens: "[THINK] [/THINK] [TOOL_CALLS] [ARGS]",
    text: r#"[THINK]Hmm.[/THINK]Wait.[TOOL_CALLS]book[ARGS]{"day": "Monday", "seats": 2}[TOOL_CALLS]book_now[ARGS]{}"#,
};
const GLM: Turn = Turn {
    tokens: "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
    text: "Hmm.</think>Wait.<tool_call>book<arg_key>day</arg_key><arg_value>Monday</arg_value>\
           <arg_key>seats</arg_key><arg_value>2</arg_value></tool_call><tool_call>book_now</tool_call>",
};
const QWEN_XML: Turn = Turn {
    tokens: "<think> </think> <tool_call> </tool_call>",
    text: "Hmm.\n</think>\nWait.\n<tool_call>\n<function=book>\n<parameter=day>\nMonday\n</parameter>\n\
           <parameter=seats>\n2\n</parameter>\n</function>\n</tool_call>\n\
           <tool_call>\n<function=book_now>\n</function>\n</tool_call>",
};
const HERMES: Turn = Turn {
    tokens: "<think> </think> <tool_call> </tool_call>",
    text: "<think>\nHmm.\n</think>\nWait.\n<tool_call>\n{\"name\": \"book\", \"arguments\": {\"day\": \"Monday\", \
           \"seats\": 2}}\n</tool_call>\n<tool_call>\n{\"name\": \"book_now\", \"arguments\": {}}\n</tool_call>",
};
const LFM: Turn = Turn {
    tokens: "<think> </think> <|tool_call_start|> <|tool_call_end|>",
    text: "<think>Hmm.</think>Wait.<|tool_call_start|>[book(day=\"Monday\", seats=2), book_now()]<|tool_call_end|>",
};
const MINIMAX: Turn = Turn {
    tokens: "<think> </think> <minimax:tool_call> </minimax:tool_call>",
    text: "Hmm.\n</think>\n\nWait.\n<minimax:tool_call>\n<invoke name=\"book\">\n\
           <parameter name=\"day\">Monday</parameter>\n<parameter name=\"seats\">2</parameter>\n</invoke>\n\
           <invoke name=\"book_now\">\n</invoke>\n</minimax:tool_call>",
};
const DEEPSEEK_V3_2: Turn = Turn {
    tokens: "<think> </think> ｜DSML｜",
    text: "Hmm.</think>Wait.\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"book\">\n\
           <｜DSML｜parameter name=\"day\" string=\"true\">Monday</｜DSML｜parameter>\n\
           <｜DSML｜parameter name=\"seats\" string=\"false\">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n\
           <｜DSML｜invoke name=\"book_now\">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
};

impl Turn {
    /// For a model of the same syntax that does not reason.
    fn after_reasoning(&self) -> &'static str {
        &self.text[self.text.find(TEXT).unwrap()..]
    }

    /// Families differ in whether their markup is flagged as special, so this tries both.
    fn check(&self, template: &ChatTemplate, text: &str) -> Result<(), String> {
        let tokens = Vec::from_iter(self.tokens.split(' '));
        [byte_level(&tokens, &[]), byte_level(&[], &tokens)]
            .iter()
            .try_for_each(|tokenizer| check(template, tokenizer, text))
    }
}

/// Its tools are strict, so that the reply has a grammar although it may have text.
fn question() -> ChatRequest {
    let mut question = tool_request(false);
    question.tools.as_mut().unwrap()[0]["function"]["strict"] = true.into();
    question.chat_template_kwargs.insert("enable_thinking".into(), true.into());
    question
}

fn check(template: &ChatTemplate, tokenizer: &Tokenizer, text: &str) -> Result<(), String> {
    let chat = Chat::new(tokenizer.clone(), template.clone()).unwrap();
    let mut prompt = chat.prepare(question(), &ReplyRules::default()).unwrap();
    if !allows(&Grammars::new(tokenizer, WIDTH, &[END]).unwrap(), tokenizer, &prompt, text) {
        return Err("the grammar refuses it".into());
    }

    let reasoning = if text.contains(REASONING) { REASONING } else { "" };
    let calls = vec![format!("book {ARGUMENTS}"), "book_now {}".into()];
    let expected = Reply { reasoning: reasoning.into(), content: TEXT.into(), calls };
    let tokens = tokenizer.encode(text).unwrap();
    let pieces = Vec::from_iter(tokens.into_iter().map(|token| prompt.detokenizer.push(token)));
    for reply in [read(prompt.parser.clone(), [pieces.concat()]), read(prompt.parser, pieces)] {
        if reply != expected {
            return Err(format!("it is read as {reply:?}"));
        }
    }

    let next = chat.prepare(answered(reasoning), &ReplyRules::default()).unwrap().text;
    // A template need not space or quote a call as the model does.
    let solid = |text: &str| text.replace([' ', '\n', '"', '\''], "");
    if solid(&next).contains(&solid(text)) { Ok(()) } else { Err(format!("the next prompt is {next:?}")) }
}

/// The conversation as a client sends it back, with the calls' results.
fn answered(reasoning: &str) -> ChatRequest {
    let calls = json!([
        {"id": "call00000", "function": {"name": "book", "arguments": ARGUMENTS}},
        {"id": "call00001", "function": {"name": "book_now", "arguments": "{}"}},
    ]);
    let round = request(json!({"messages": [
        {"role": "assistant", "reasoning_content": reasoning, "content": TEXT, "tool_calls": calls},
        {"role": "tool", "content": "Booked."},
        {"role": "tool", "content": "Booked."},
    ]}));
    let mut conversation = question();
    conversation.messages.extend(round.messages);
    conversation
}

fn read_answer(template: &str, text: &str) -> Reply {
    let chat = Chat::new(byte_level(&[], &[]), ChatTemplate::new(template)).unwrap();
    let parser = chat.prepare(question(), &ReplyRules::default()).unwrap().parser;
    read(parser, text.chars().map(String::from))
}

#[test]
#[ignore = "needs llama.cpp's templates"]
fn llama_cpp_templates_carry_their_familys_turns() {
    let deepseek_v4 = DEEPSEEK_V3_2.text.replace("function_calls", "tool_calls");
    let families = [
        ("google-gemma-4", GEMMA, GEMMA.text),
        ("muse-glimmer", MUSE, MUSE.text),
        ("mistralai-Ministral-3", MISTRAL, MISTRAL.text),
        ("unsloth-mistral-Devstral", MISTRAL, MISTRAL.after_reasoning()),
        ("GLM-4.7", GLM, GLM.text),
        ("NVIDIA-Nemotron-3", QWEN_XML, QWEN_XML.text),
        ("Qwen3-Coder", QWEN_XML, QWEN_XML.after_reasoning()),
        ("HuggingFaceTB-SmolLM3", HERMES, HERMES.text),
        ("ibm-granite-granite-4", HERMES, HERMES.after_reasoning()),
        ("LFM2.5-8B", LFM, LFM.text),
        ("LFM2.5-Instruct", LFM, LFM.after_reasoning()),
        ("LFM2-", LFM, LFM.after_reasoning()),
        ("MiniMax-M2", MINIMAX, MINIMAX.text),
        ("deepseek-ai-DeepSeek-V3.2", DEEPSEEK_V3_2, DEEPSEEK_V3_2.text),
        ("deepseek-ai-DeepSeek-V4", DEEPSEEK_V3_2, &deepseek_v4),
    ];
    let templates = llama_cpp_templates();
    let mut faults = Vec::new();
    for (family, turn, text) in families {
        let members = Vec::from_iter(templates.iter().filter(|(name, _)| name.starts_with(family)));
        assert!(!members.is_empty(), "there is no template for {family}");
        for (name, template) in members {
            faults.extend(turn.check(template, text).err().map(|fault| format!("{name}: {fault}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn every_tekken_version_carries_its_turns() {
    let list = r#"Wait.[TOOL_CALLS][{"name": "book", "arguments": {"day": "Monday", "seats": 2}, "id": "call00000"},
        {"name": "book_now", "arguments": {}, "id": "call00001"}]"#;
    let with_ids = r#"Wait.[TOOL_CALLS]book[CALL_ID]call00000[ARGS]{"day": "Monday", "seats": 2}
        [TOOL_CALLS]book_now[CALL_ID]call00001[ARGS]{}"#;
    for (version, text) in [(3, list), (7, list), (11, with_ids), (13, MISTRAL.text), (15, MISTRAL.text)] {
        let dir = tekken::folder(&tekken::file(version));
        let template = ChatTemplate::load(&dir).unwrap().unwrap();
        assert_eq!(check(&template, &Tokenizer::load(&dir).unwrap(), text), Ok(()), "v{version}");
    }
}

/// Each message of a reply names its recipient. The text before a call is dropped.
const ADDRESSED: &str = "{{ tools | tojson }}{% for m in messages %}\
    {% if m.thinking %}<|start|>assistant to=self<|message|>{{ m.thinking }}<|eom|>{% endif %}\
    {% for f in m.tool_calls | map(attribute='function') %}<|start|>assistant to={{ f.name }}<|message|>\
    <call>{{ f.arguments | tojson }}</call>{{ '<|eom|>' if not loop.last }}{% else %}\
    <|start|>{{ m.role }}{{ ' to=user' if m.role == 'assistant' }}<|message|>{{ m.content }}{% endfor %}<|eot|>\
    {% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}";

#[test]
fn a_message_to_the_user_may_come_before_those_to_tools() {
    let text = " to=self<|message|>Hmm.<|eom|><|start|>assistant to=user<|message|>Wait.<|eom|>\
        <|start|>assistant to=book<|message|><call>{\"day\": \"Monday\", \"seats\": 2}</call><|eom|>\
        <|start|>assistant to=book_now<|message|><call>{}</call>";
    assert_eq!(MUSE.check(&ChatTemplate::new(ADDRESSED), text), Ok(()));

    let chat = Chat::new(byte_level(&[], &[]), ChatTemplate::new(ADDRESSED)).unwrap();
    let next = chat.prepare(answered(REASONING), &ReplyRules::default()).unwrap().text;
    assert!(next.contains(text), "{next}");
}

#[test]
fn a_message_with_no_recipient_is_the_answer() {
    assert_eq!(read_answer(ADDRESSED, "<|message|>Wait.").content, TEXT);
}

/// The results stand inside the model's turn, and its text comes after them.
const TEXT_AFTER_RESULTS: &str = "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}<|turn>{{ m.role }}\n\
    {% if m.thinking %}<|channel>thought\n{{ m.thinking }}<channel|>{% endif %}\
    {% for c in m.tool_calls %}<|tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}<tool_call|>\
    {% endfor %}{% for c in m.tool_calls %}{% for result in messages if result.tool_call_id == c.id %}\
    <|tool_response>{{ result.content }}<tool_response|>{% endfor %}{% endfor %}\
    {{ m.content ~ '<turn|>' if m.content }}{% endfor %}\
    {{ '<|turn>assistant\n' if add_generation_prompt and messages[-1].role != 'tool' }}";

#[test]
fn text_before_a_call_does_not_end_the_turn_after_its_result() {
    let text = "<|channel>thought\nHmm.<channel|>Wait.<|tool_call>book{\"day\": \"Monday\", \"seats\": 2}<tool_call|>\
        <|tool_call>book_now{}<tool_call|>";
    assert_eq!(GEMMA.check(&ChatTemplate::new(TEXT_AFTER_RESULTS), text), Ok(()));
}

#[test]
fn a_stray_thought_channel_is_no_part_of_the_answer() {
    for text in ["Wait.<channel|>", "Wait.<|channel>thought\n<channel|>", "<channel|>Wait."] {
        assert_eq!(read_answer(TEXT_AFTER_RESULTS, text), Reply { content: TEXT.into(), ..Reply::default() });
    }
}

#[test]
fn the_tags_around_a_result_stay_in_an_answer() {
    let template = "{# <think></think> #}{% for m in messages %}\
        {{ '<response>' ~ m.content ~ '</response>' if m.role == 'tool' else m.content }}{% endfor %}";
    let xml = "<response>ok</response>";
    assert_eq!(read_answer(template, xml).content, xml);
}

#[test]
fn a_token_that_is_only_part_of_a_tag_stays_text_in_a_users_turn() {
    let tokenizer = byte_level(&[], &["｜DSML｜"]);
    let template = ChatTemplate::new("{# <｜DSML｜invoke> #}{{ messages[0].content }}");
    let chat = Chat::new(tokenizer.clone(), template).unwrap();
    let ids = chat.prepare(ChatRequest::user("<｜DSML｜invoke>"), &ReplyRules::default()).unwrap().ids;
    assert_eq!(tokenizer.decode(&ids), "<｜DSML｜invoke>");
    assert!(!ids.contains(&tokenizer.token_id("｜DSML｜").unwrap()));
}

#[test]
fn a_python_string_may_hold_a_tab_but_no_line_break() {
    let tokenizer = byte_level(&[], &[]);
    let grammars = Grammars::new(&tokenizer, WIDTH, &[END]).unwrap();
    let rules = ReplyRules { tool_choice: ToolChoice::Required, ..ReplyRules::default() };
    let prompt = family("python", &tokenizer).prepare(question(), &rules).unwrap();
    let call = "<tool_call>[book(day='a\tb', seats=2)]</tool_call>";
    assert!(allows(&grammars, &tokenizer, &prompt, call));
    assert!(!allows(&grammars, &tokenizer, &prompt, &call.replace('\t', "\n")));
    assert_eq!(read(prompt.parser, [call]).calls, [r#"book {"day":"a\tb","seats":2}"#]);
}
