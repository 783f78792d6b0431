//! `Model::chat`, on a model with random weights. Whatever structure its replies have comes from the constraints.

use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use celer::serde_json::{self, Value, json};
use celer::{
    ChatEvent, ChatReply, ChatTemplate, Conversation, Finish, Format, Loader, Model, PreparedChat,
    ReplyOptions, ToolChoice,
};

use crate::{options, tiny};

/// It reasons if asked to. It has no place for tools, so celer describes them and expects calls in Hermes's syntax.
const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n\
    <think>{% if not enable_thinking %}</think>{% endif %}{% endif %}";

fn model_with(template: Option<&str>) -> Model {
    let mut options = options();
    options.context = Some(2048);
    let loader = Loader::open(tiny("llama"), options).unwrap();
    let mut prompter = loader.prompter().unwrap();
    prompter.template = template.map(ChatTemplate::new);
    Model::start(prompter, loader.engine().unwrap()).unwrap()
}

fn model() -> Model {
    model_with(Some(TEMPLATE))
}

fn limited(model: &Model, max_tokens: usize) -> ReplyOptions {
    let mut options = model.reply_options();
    options.max_tokens = max_tokens;
    options
}

/// Options that make the model repeat a text of one token, wherever that is allowed.
fn repeating(model: &Model, text: &str, max_tokens: usize) -> ReplyOptions {
    let [token] = model.prompter().tokenizer.encode(text).unwrap()[..] else {
        panic!("{text} is not one token")
    };
    let mut options = limited(model, max_tokens);
    options.sampling.logit_bias.push((token, 100.0));
    options
}

fn events(reply: ChatReply) -> Vec<ChatEvent> {
    reply.map(Result::unwrap).collect()
}

fn in_format(format: Format) -> Conversation {
    let mut conversation = Conversation::user("Hi");
    conversation.format = Some(format);
    conversation
}

fn forced_call(parameters: Value) -> Conversation {
    let mut conversation = Conversation::user("Weather?");
    conversation.add_tool("weather", "Looks it up.", parameters);
    conversation.tool_choice = ToolChoice::Named("weather".into());
    conversation
}

fn object_of(name: &str, schema: Value) -> Value {
    json!({"type": "object", "properties": {name: schema}, "required": [name]})
}

#[test]
fn a_forced_call_streams_and_the_conversation_goes_on_from_its_result() {
    let model = model();
    let mut conversation = forced_call(object_of("city", json!({"const": "Oslo"})));
    let streamed = events(model.chat(&conversation).unwrap());
    let [ChatEvent::CallStarted { name }, pieces @ .., ChatEvent::ToolCall(call), ChatEvent::Finished(end)] =
        &streamed[..]
    else {
        panic!("{streamed:?}")
    };
    assert_eq!((name.as_str(), call.arguments.as_str()), ("weather", r#"{"city":"Oslo"}"#));
    let mut arguments = String::new();
    for piece in pieces {
        let ChatEvent::CallArguments(more) = piece else { panic!("{piece:?}") };
        arguments += more;
    }
    assert_eq!(arguments, call.arguments);
    assert!(end.called_tools && end.finish == Finish::EndToken);

    let turn = model.chat(&conversation).unwrap().into_turn().unwrap();
    assert_eq!(turn.tool_calls, std::slice::from_ref(call));
    conversation.push_turn(&turn);
    conversation.push("tool", "Sleet.");
    let prompt = model.prepare_chat(conversation).unwrap().text;
    let (_, after_call) = prompt.split_once(r#"{"city": "Oslo"}"#).expect(&prompt);
    assert!(after_call.contains("Sleet."), "{prompt}");
}

#[test]
fn an_answer_has_the_format_that_is_asked_for() {
    let model = model();
    let answer = |format| model.chat(&in_format(format)).unwrap().into_turn().unwrap().text;
    assert!(["yes", "no"].contains(&answer(Format::Choice(vec!["yes".into(), "no".into()])).as_str()));
    assert!(
        answer(Format::Regex("[1-9][0-9]{2}".into())).parse::<u32>().is_ok_and(|n| (100..1000).contains(&n))
    );
    let json = answer(Format::Json { schema: object_of("ok", json!({"type": "boolean"})), strict: true });
    assert!(serde_json::from_str::<Value>(&json).unwrap()["ok"].is_boolean(), "{json}");
}

#[test]
fn what_breaks_a_strict_schema_is_an_error_that_ends_the_reply() {
    let model = model();
    // The grammar allows only 1. It can't enforce `not`, which is left to the check at the end.
    let schema = object_of("n", json!({"const": 1, "not": {"type": "integer"}}));
    let formatted = |strict| in_format(Format::Json { schema: schema.clone(), strict });
    for conversation in [formatted(true), forced_call(schema.clone())] {
        let mut results = Vec::from_iter(model.chat(&conversation).unwrap());
        let error = results.pop().unwrap().unwrap_err();
        assert!(error.to_string().contains("does not fit"), "{error:#}");
        let is_partial = |event| !matches!(event, ChatEvent::ToolCall(_) | ChatEvent::Finished(_));
        assert!(results.into_iter().map(Result::unwrap).all(is_partial));
    }
    assert!(model.chat(&formatted(false)).unwrap().into_turn().is_ok());
}

#[test]
fn a_budget_closes_the_reasoning_and_the_answer_follows() {
    let model = model();
    let mut conversation = Conversation::user("Hi");
    conversation.suggest_reasoning("high");
    let mut options = repeating(&model, "#", 30);
    let unbounded = model.chat_with(&conversation, &options).unwrap().into_turn().unwrap();
    assert_eq!((unbounded.reasoning, unbounded.text), ("#".repeat(30), String::new()));

    options.reasoning_budget = Some(4);
    let turn = model.chat_with(&conversation, &options).unwrap().into_turn().unwrap();
    assert!(turn.reasoning == "####" && turn.text.starts_with("##"), "{turn:?}");
    assert_eq!(turn.end.unwrap().reasoning_tokens, 4);
}

#[test]
fn a_stop_string_is_kept_only_on_request() {
    let model = model();
    let mut options = repeating(&model, "#", 30);
    options.stop.push("###".into());
    for (keeps_stop, text) in [(false, ""), (true, "###")] {
        options.keeps_stop = keeps_stop;
        let turn = model.chat_with(&Conversation::user("Hi"), &options).unwrap().into_turn().unwrap();
        assert_eq!((turn.text.as_str(), turn.end.unwrap().finish), (text, Finish::StopString("###".into())));
    }
}

#[test]
fn events_can_be_awaited() {
    let model = model();
    let mut reply = model.chat_with(&Conversation::user("Hi"), &repeating(&model, "#", 5)).unwrap();
    let mut awaited = Vec::new();
    loop {
        // Each future is dropped after one poll, as a `select!` would drop it.
        match pin!(reply.next_async()).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(event)) => awaited.push(event.unwrap()),
            Poll::Ready(None) => break,
            Poll::Pending => std::thread::yield_now(),
        }
    }
    assert!(matches!(awaited.pop(), Some(ChatEvent::Finished(end)) if end.finish == Finish::Length));
    assert_eq!(awaited, vec![ChatEvent::Text("#".into()); 5]);
}

#[test]
fn a_cancelled_reply_ends_without_finishing() {
    let model = model();
    let mut reply = model.chat_with(&Conversation::user("Hi"), &repeating(&model, "#", 1000)).unwrap();
    while !reply.wait(Duration::from_millis(1)) {}
    reply.cancel();
    assert_eq!(reply.next().unwrap().unwrap(), ChatEvent::Text("#".into()));
    assert!(reply.wait(Duration::ZERO) && reply.next().is_none());
}

#[test]
fn one_compiled_setup_starts_several_replies_that_give_their_tokens() {
    let model = model();
    let conversation = in_format(Format::Choice(vec!["yes".into()]));
    let PreparedChat { ids, setup, .. } = model.prepare_chat(conversation).unwrap();
    let mut options = model.reply_options();
    options.logprobs = Some(2);
    let too_early = model.start_reply(ids.clone(), &setup, &options).err().unwrap();
    assert!(too_early.to_string().contains("compile_grammar"));

    let setup = model.compile_grammar(setup).unwrap();
    for _ in 0..2 {
        let mut reply = model.start_reply(ids.clone(), &setup, &options).unwrap();
        let mut tokens = Vec::new();
        while let Some(delta) = reply.next_delta() {
            let delta = delta.unwrap().check().unwrap();
            assert_eq!(delta.logprobs.map(|logprobs| logprobs.top.len()), delta.token.map(|_| 2));
            tokens.extend(delta.token);
        }
        assert_eq!(model.prompter().tokenizer.decode(&tokens).trim(), "yes");
        assert!(reply.grammar_bytes() > 0);
    }
}

#[test]
fn a_model_with_no_template_refuses_chat_but_completes_in_a_format() {
    let model = model_with(None);
    assert!(model.chat(&Conversation::user("Hi")).err().unwrap().to_string().contains("no chat template"));
    let setup = model.prepare_completion(Some(&Format::Choice(vec!["maybe".into()]))).unwrap();
    let reply = model.start_reply(vec![5], &model.compile_grammar(setup).unwrap(), &model.reply_options());
    assert_eq!(reply.unwrap().into_turn().unwrap().text, "maybe");
}

#[test]
fn an_impossible_request_is_refused_before_it_starts() {
    let model = model();
    let refusal = |conversation: &Conversation, options: &ReplyOptions| {
        format!("{:#}", model.chat_with(conversation, options).err().unwrap())
    };
    let mut options = model.reply_options();
    let mut without_tools = Conversation::user("Hi");
    without_tools.tool_choice = ToolChoice::Required;
    assert!(refusal(&without_tools, &options).contains("no tools"));
    assert!(refusal(&in_format(Format::Regex("(".into())), &options).contains("malformed"));
    assert!(refusal(&Conversation::user("#".repeat(3000)), &options).contains("context"));
    options.ignore_eos = true;
    assert!(refusal(&in_format(Format::Choice(vec!["a".into()])), &options).contains("ignore_eos"));
}

#[test]
fn the_manual_shows_the_examples_as_they_are() {
    let manual = include_str!("../../../../docs/library.md");
    for example in [include_str!("../../examples/generate.rs"), include_str!("../../examples/tools.rs")] {
        let (_header, code) = example.split_once("\n\n").unwrap();
        assert!(manual.contains(code), "{code}");
    }
}
