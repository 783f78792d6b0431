//! Grammars, tried on a model that picks among the allowed tokens at random.

use celer_chat::{Prompt, ReplyRules, ToolChoice};
use celer_text_fixtures::families::{FAMILIES, Reply, family, read, tokenizers, tool_request};
use celer_text_fixtures::{assert_fails, metaspace};
use celer_tokenizer::Tokenizer;
use celer_tools::{Format, GrammarMatcher, Grammars};
use serde_json::{Value, json};

/// Wider than the tokenizers, as a model's logits often are.
pub(crate) const WIDTH: usize = 416;
pub(crate) const END: u32 = 2;

fn allowed(matcher: &mut GrammarMatcher) -> Vec<u32> {
    let mask = matcher.mask().unwrap().expect("the grammar should not meet a dead end");
    assert_eq!(mask.len(), WIDTH.div_ceil(32));
    (0..32 * mask.len() as u32).filter(|token| mask[*token as usize / 32] >> (token % 32) & 1 == 1).collect()
}

/// Writes a whole reply, closing the reasoning as soon as that is allowed.
pub(crate) fn babble(grammars: &Grammars, tokenizer: &Tokenizer, mut prompt: Prompt, mut seed: u64) -> Reply {
    let mut matcher = grammars.start(&prompt.grammar.unwrap()).unwrap();
    let closers = ["</think>", "<|end|>", "</arg_value>"].map(|closer| tokenizer.token_id(closer));
    let mut pieces = Vec::new();
    for _ in 0..20_000 {
        let options = allowed(&mut matcher);
        assert!(options.iter().all(|&token| (token as usize) < tokenizer.vocab_size()));
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        let closer = closers.into_iter().flatten().find(|closer| options.contains(closer) && seed >> 61 == 0);
        let token = closer.unwrap_or(options[(seed >> 33) as usize % options.len()]);
        if token == END {
            return read(prompt.parser, pieces);
        }
        matcher.accept(token).unwrap();
        pieces.push(prompt.detokenizer.push(token));
    }
    panic!("the reply does not end: {:?}", pieces[..200].concat());
}

/// Whether the grammar allows exactly this reply.
pub(crate) fn allows(grammars: &Grammars, tokenizer: &Tokenizer, prompt: &Prompt, text: &str) -> bool {
    follows(grammars.start(prompt.grammar.as_ref().unwrap()).unwrap(), &tokenizer.encode(text).unwrap())
        .is_ok()
}

/// Fails with the number of tokens that are allowed, unless that is all of them and the reply can end there.
pub(crate) fn follows(mut matcher: GrammarMatcher, tokens: &[u32]) -> Result<(), usize> {
    // A grammar that has met a token that it does not allow either fails or lets go.
    let start = matcher.clone();
    if tokens.iter().all(|&token| matcher.accept(token).is_ok()) && matcher.mask().unwrap().is_some() {
        return if allowed(&mut matcher).contains(&END) { Ok(()) } else { Err(tokens.len()) };
    }
    let mut matcher = start;
    Err(tokens
        .iter()
        .take_while(|&&token| matcher.accept(token).is_ok() && matches!(matcher.mask(), Ok(Some(_))))
        .count())
}

pub(crate) fn json_format(schema: Value) -> Format {
    Format::Json { schema, strict: true }
}

#[track_caller]
fn assert_valid(call: &str) {
    let Some(arguments) = call.strip_prefix("book ") else { return assert_eq!(call, "book_now {}") };
    let arguments: Value = serde_json::from_str(arguments).unwrap();
    assert!(arguments["day"].as_str().is_some_and(|day| day.chars().count() <= 40), "{call}");
    assert!(arguments["seats"].as_u64().is_some_and(|seats| (1..=9).contains(&seats)), "{call}");
    for (key, value) in arguments.as_object().unwrap() {
        let valid = match key.as_str() {
            "class" => value == "1" || value == "2",
            "return" => value.is_boolean() || value.is_null(),
            "via" => value.as_array().is_some_and(|stops| stops.iter().all(|stop| stop == "Bern")),
            key => key == "day" || key == "seats",
        };
        assert!(valid, "{call}");
    }
}

#[test]
fn forced_calls_are_valid_and_read_back_in_every_dialect() {
    for tokenizer in &tokenizers()[..2] {
        let grammars = Grammars::new(tokenizer, WIDTH, &[END]).unwrap();
        for (seed, (name, _)) in (0..).step_by(10).zip(FAMILIES) {
            let chat = family(name, tokenizer);
            let choices = [
                (ToolChoice::Required, false),
                (ToolChoice::Required, true),
                (ToolChoice::Named("book".into()), false),
            ];
            for (seed, (tool_choice, single_call)) in (seed..).zip(choices) {
                let named = tool_choice != ToolChoice::Required;
                let rules = ReplyRules { tool_choice, single_call, format: None };
                let prompt = chat.prepare(tool_request(single_call && name != "harmony"), &rules).unwrap();
                let reply = babble(&grammars, tokenizer, prompt, seed);
                assert!(reply.content.is_empty() && !reply.calls.is_empty(), "{name}: {reply:?}");
                reply.calls.iter().for_each(|call| assert_valid(call));
                assert!(!named || reply.calls[0].starts_with("book {"), "{name}: {reply:?}");
            }
        }
    }
}

#[test]
fn an_answer_is_json_after_any_reasoning() {
    let schema = json!({"type": "object", "required": ["a", "b"], "additionalProperties": false,
        "properties": {"a": {"type": "boolean"}, "b": {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}}});
    let rules =
        ReplyRules { tool_choice: ToolChoice::None, single_call: false, format: Some(json_format(schema)) };
    for tokenizer in &tokenizers()[..2] {
        let grammars = Grammars::new(tokenizer, WIDTH, &[END]).unwrap();
        for (name, think) in [("hermes", false), ("hermes", true), ("harmony", false)] {
            for seed in 0..3 {
                let prompt = family(name, tokenizer).prepare(tool_request(think), &rules).unwrap();
                let content = babble(&grammars, tokenizer, prompt, seed).content;
                assert_eq!(content, content.trim());
                let answer: Value = serde_json::from_str(&content.replace("false", "true")).expect(&content);
                assert_eq!(answer, json!({"a": true, "b": [1, 1]}));
            }
        }
    }
}

#[test]
fn each_rule_allows_what_it_should() {
    let call = "<tool_call>\n{\"name\": \"book_now\", \"arguments\": {}}\n</tool_call>";
    let thought = format!("<think>a</think>\n\n{call}");
    let prefaced = format!("Ok {call}");
    let two = format!("{call}\n{call}");
    let texts = [
        "Hello",
        r#"{"a":[1]}"#,
        r#"{"a": 1}"#,
        call,
        &thought,
        &prefaced,
        &two,
        &call.replace("book_now", "fly"),
    ];
    let object = Some(json_format(json!({"type": "object"})));
    for tokenizer in &tokenizers() {
        let chat = family("hermes", tokenizer);
        let grammars = Grammars::new(tokenizer, WIDTH, &[END]).unwrap();
        for (tool_choice, single_call, format, expected) in [
            (ToolChoice::Required, false, None, "...yy.y."),
            (ToolChoice::Required, true, None, "...yy..."),
            (ToolChoice::Named("book_now".into()), false, None, "...yy..."),
            (ToolChoice::Named("book".into()), false, None, "........"),
            (ToolChoice::Auto, true, None, "yyyyyy.."),
            (ToolChoice::Auto, false, object.clone(), ".yyyy.y."),
            (ToolChoice::None, false, object.clone(), ".yy....."),
        ] {
            let rules = ReplyRules { tool_choice, single_call, format };
            let prompt = chat.prepare(tool_request(false), &rules).unwrap();
            let answers =
                texts.map(|text| if allows(&grammars, tokenizer, &prompt, text) { 'y' } else { '.' });
            assert_eq!(String::from_iter(answers), expected, "{rules:?}");
        }
        assert!(chat.prepare(tool_request(false), &ReplyRules::default()).unwrap().grammar.is_none());
    }
}

#[test]
fn a_strict_tool_holds_when_the_model_may_also_answer() {
    let tokenizer = &tokenizers()[0];
    let grammars = Grammars::new(tokenizer, WIDTH, &[END]).unwrap();
    for (name, answer, call) in [
        ("hermes", "Hi", "Ok <tool_call>\n{\"name\": \"book_now\", \"arguments\": {}}\n</tool_call>"),
        ("llama3", "Hi {}", r#"{"name": "book_now", "parameters": {}}"#),
        (
            "harmony",
            "<|channel|>final<|message|>Hi",
            "<|channel|>commentary to=functions.book_now <|constrain|>json<|message|>{}",
        ),
    ] {
        let mut request = tool_request(false);
        request.tools.as_mut().unwrap()[1]["strict"] = true.into();
        let prompt = family(name, tokenizer).prepare(request, &ReplyRules::default()).unwrap();
        let texts = [answer, call, &call.replace("{}", r#"{"a":1}"#)];
        assert_eq!(
            texts.map(|text| allows(&grammars, tokenizer, &prompt, text)),
            [true, true, false],
            "{name}"
        );
    }
}

#[test]
fn a_special_token_cannot_hide_in_a_string() {
    let tokenizer = metaspace();
    let grammars = Grammars::new(&tokenizer, WIDTH, &[END, 9999]).unwrap();
    let mut matcher = grammars.start(&grammars.raw(&json_format(json!({"type": "string"})))).unwrap();
    let quote = tokenizer.token_id("<0x22>").unwrap();
    assert_eq!(
        allowed(&mut matcher),
        [tokenizer.token_id("▁").unwrap(), tokenizer.token_id("<0x20>").unwrap(), quote]
    );
    matcher.accept(quote).unwrap();
    assert_eq!(allowed(&mut matcher)[..5], [3, 4, 5, 6, 7]);
    matcher.accept(quote).unwrap();
    assert_eq!(allowed(&mut matcher), [END]);
    assert_fails(matcher.accept(4), "does not allow");
}

#[test]
fn schemas_that_cannot_be_enforced_are_refused() {
    let tokenizer = metaspace();
    assert_fails(Grammars::new(&tokenizer, WIDTH, &[]), "no end token");
    let grammars = Grammars::new(&tokenizer, WIDTH, &[END]).unwrap();
    for (schema, expected) in [
        (json!({"type": "thing"}), "thing"),
        (json!({"$ref": "https://example.com/other.json"}), "other.json"),
        (json!({"type": "string", "pattern": "a("}), "regex"),
        (
            json!({"required": (0..1001).map(|key| key.to_string()).collect::<Vec<_>>()}),
            "too many properties",
        ),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!(false), "cannot be enforced"),
        (json!(7), "cannot be enforced"),
        (json!({"const": "a".repeat(1 << 20)}), "over the limit"),
    ] {
        let error = grammars.start(&grammars.raw(&json_format(schema))).err().map(|error| error.to_string());
        assert!(error.as_ref().is_some_and(|error| error.contains(expected)), "{expected}: {error:?}");
    }
    let link = |index: usize| (index.to_string(), json!({"$ref": format!("#/$defs/{}", index + 1)}));
    let chain = json!({"$ref": "#/$defs/0", "$defs": (0..5000).map(link).collect::<serde_json::Map<_, _>>()});
    assert_fails(grammars.start(&grammars.raw(&json_format(chain))), "cannot be enforced");
    assert_fails(grammars.start(&grammars.raw(&Format::Regex("a(".into()))), "malformed");
    assert_fails(grammars.start(&grammars.raw(&Format::Choice(Vec::new()))), "nothing to choose");
    assert_fails(grammars.start(&grammars.raw(&Format::Grammar("root ::= other".into()))), "rule other");
    let tree = json!({"type": "array", "items": {"$ref": "#"}});
    assert!(grammars.start(&grammars.raw(&json_format(tree))).is_ok());
}

#[test]
fn too_many_fields_are_refused_only_for_a_strict_tool() {
    let tokenizer = &tokenizers()[0];
    let properties: serde_json::Map<_, _> = (0..5000).map(|key| (key.to_string(), json!({}))).collect();
    let parameters = json!({"properties": properties, "$defs": {"long": {"const": "a".repeat(1 << 18)}}});
    let grammars = Grammars::new(tokenizer, WIDTH, &[END]).unwrap();
    let start = |strict: bool| {
        let mut request = tool_request(false);
        request.tools = Some(vec![json!({"name": "f", "strict": strict, "parameters": parameters})]);
        let rules = ReplyRules { tool_choice: ToolChoice::Required, ..ReplyRules::default() };
        grammars.start(&family("qwen-xml", tokenizer).prepare(request, &rules).unwrap().grammar.unwrap())
    };
    assert_fails(start(true), "too many properties");
    assert!(start(false).is_ok());
}
