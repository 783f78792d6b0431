//! What the grammar of a JSON schema admits, and what is left to the check at the end.

use std::sync::LazyLock;

use celer_chat::{ReplyRules, ToolChoice};
use celer_text_fixtures::families::{FAMILIES, family, tokenizers, tool_request};
use celer_tokenizer::Tokenizer;
use celer_tools::{Format, Grammars};
use proptest::prelude::*;
use serde_json::{Value, json};

use crate::grammar::{END, WIDTH, allows, babble, follows, json_format};

static TOKENIZER: LazyLock<Tokenizer> = LazyLock::new(|| tokenizers()[0].clone());
static GRAMMARS: LazyLock<Grammars> = LazyLock::new(|| Grammars::new(&TOKENIZER, WIDTH, &[END]).unwrap());

/// Each text is admitted (`y`), stopped (`.`), or admitted and then found invalid (`!`).
fn verdicts(schema: &Value, texts: &[&str]) -> String {
    let grammar = GRAMMARS.raw(&json_format(schema.clone()));
    let matcher = GRAMMARS.start(&grammar).unwrap_or_else(|error| panic!("{schema}: {error}"));
    let verdict = |text: &&str| match follows(matcher.clone(), &TOKENIZER.encode(text).unwrap()) {
        Ok(()) if grammar.check().answer(text).is_ok() => 'y',
        Ok(()) => '!',
        Err(_) => '.',
    };
    texts.iter().map(verdict).collect()
}

fn text(keyword: &str, value: &str) -> Value {
    json!({"type": "string", keyword: value})
}

/// Schemas as pydantic and zod write them, with texts that fit and texts that don't.
fn everyday() -> Vec<(Value, Vec<&'static str>, &'static str)> {
    let number = json!({"type": "number"});
    let string = json!({"type": "string"});
    let animal = |kind, key: &str| json!({"type": "object", "properties": {"kind": {"const": kind}, key: number}, "required": ["kind", key], "additionalProperties": false});
    let node = json!({"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}, "required": ["next"]});
    vec![
        (
            json!({"type": "object", "propertyNames": text("pattern", "^[a-z]+$"), "additionalProperties": number}),
            vec![r#"{"a": 1, "b": 2}"#, "{}", r#"{"A": 1}"#, r#"{"a": ""}"#],
            "yy..",
        ),
        (
            json!({"type": "object", "additionalProperties": number, "minProperties": 1, "maxProperties": 2}),
            vec![r#"{"a":1}"#, "{}", r#"{"a":1,"b":2,"c":3}"#],
            "y..",
        ),
        (
            json!({"type": "object", "patternProperties": {"^x-": string}, "additionalProperties": false}),
            vec![r#"{"x-a": ""}"#, r#"{"a": ""}"#],
            "y.",
        ),
        (
            json!({"type": "string", "format": "starts_with", "pattern": "^ab.*"}),
            vec![r#""ab \"c\"""#, r#""cab""#],
            "y.",
        ),
        (text("pattern", r"\.rs$|^mod"), vec![r#""a/b.rs""#, r#""model""#, r#""a.rsx""#], "yy."),
        (
            text("pattern", r"^(?!\.)(?!.*\.\.)([a-z.]*)@[a-z]+$"),
            vec![r#""a.b@c""#, r#"".a@c""#, r#""a..b@c""#],
            "y..",
        ),
        (text("pattern", r"^(?=.*[A-Z])(?=.*\d).{3,}$"), vec![r#""a1B""#, r#""abC""#], "y."),
        (text("pattern", r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), vec![r#""-1.5""#, r#""-.""#], "y."),
        (text("pattern", r"^[a-z]+(?<!x)$"), vec![r#""ab""#, r#""ax""#, r#""a1""#], "y!."),
        (text("pattern", r"^(a|b)\1$"), vec![r#""aa""#, r#""ab""#], "y!"),
        (
            text("pattern", r"^$|^(?:[0-9a-zA-Z+/]{4})*(?:(?:[0-9a-zA-Z+/]{2}==)|(?:[0-9a-zA-Z+/]{3}=))?$"),
            vec![r#""""#, r#""a/8=""#, r#""a""#],
            "yy.",
        ),
        (text("pattern", r"^[\w-.[]+\/[^]\Z"), vec![r#""a-.[/b""#, r#""a,/b""#], "y."),
        (
            json!({"type": "object", "propertyNames": {"enum": ["a"]}}),
            vec![r#"{"a": 1}"#, r#"{"b": 1}"#],
            "y.",
        ),
        (
            json!({"type": "object", "properties": {"a": number}}),
            vec![r#"{"a": 1}"#, r#"{"a": 1, "b": 1}"#],
            "y.",
        ),
        (json!({"type": "object", "maxProperties": 1}), vec![r#"{"a":1}"#, r#"{"a":1,"b":2}"#], "y."),
        (text("format", "path"), vec![r#""C:\\a b""#, "7"], "y."),
        (
            text("format", "uuid4"),
            vec![r#""9b1deb4d-3b7d-4bad-9bdd-2b0d7b3dcb6d""#, r#""9b1deb4d-3b7d-1bad-9bdd-2b0d7b3dcb6d""#],
            "y.",
        ),
        (
            text("format", "date-time"),
            vec![r#""2028-02-29T10:00:00.5+01:00""#, r#""2027-02-29T10:00:00Z""#],
            "y.",
        ),
        (text("format", "email"), vec![r#""a.b+c@mail.example""#, r#""a@""#], "y."),
        (
            text("format", "uri"),
            vec![r#""https://u@a.example:80/b%20c?d=e#f""#, r#""mailto:a@b.c""#, r#""a b""#],
            "yy.",
        ),
        (text("format", "duration"), vec![r#""P3DT4H""#, r#""P""#], "y."),
        (text("format", "ipv6"), vec![r#""2001:db8::1""#, r#""1::2::3""#], "y."),
        (
            json!({"type": "string", "minLength": 1, "maxLength": 2}),
            vec![r#""é\ud83d\ude42""#, r#""""#, r#""abc""#],
            "y..",
        ),
        (
            json!({"enum": ["é", "a\"b", 1, null, [true], {"a": 1, "b": 2}]}),
            vec![r#""\u00e9""#, r#""a\"b""#, "[ true ]", r#"{"b": 2, "a": 1}"#, "12"],
            "yyyy.",
        ),
        (
            json!({"type": "array", "items": string, "uniqueItems": true}),
            vec![r#"["a", "b"]"#, r#"["a", "a"]"#],
            "y!",
        ),
        (
            json!({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": true, "minItems": 1}),
            vec![r#"["b", "a"]"#, r#"["a", "a"]"#, "[]"],
            "y..",
        ),
        (
            json!({"type": "array", "prefixItems": [number, string], "minItems": 2, "maxItems": 3}),
            vec![r#"[1, ""]"#, r#"[1, "", {}]"#, "[1]", "[1, 2]"],
            "yy..",
        ),
        (
            json!({"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "items": [number], "additionalItems": false}),
            vec!["[1]", "[]", "[1, 2]"],
            "yy.",
        ),
        (json!({"type": "integer", "multipleOf": 5, "exclusiveMinimum": 0}), vec!["15", "14", "0"], "y.."),
        (
            json!({"type": "number", "minimum": 0, "exclusiveMinimum": true, "maximum": 1, "description": null}),
            vec!["1e-07", "1.0", "0.0", "1.01"],
            "yy..",
        ),
        (
            json!({"oneOf": [animal("cat", "lives"), animal("dog", "tricks")]}),
            vec![r#"{"tricks": 1, "kind": "dog"}"#, r#"{"tricks": 1, "kind": "cat"}"#],
            "y.",
        ),
        (
            json!({"allOf": [{"type": "object", "required": ["a"]}, {"properties": {"a": number}}]}),
            vec![r#"{"a": 1}"#, r#"{"a": ""}"#, "{}"],
            "y..",
        ),
        (
            json!({"$ref": "#/$defs/node", "$defs": {"node": node}}),
            vec![r#"{"next": {"next": null}}"#, r#"{"next": {}}"#],
            "y.",
        ),
        (json!({"type": "string", "not": {"const": "a"}}), vec![r#""b""#, r#""a""#], "y!"),
    ]
}

#[test]
fn everyday_schemas_are_enforced_or_checked() {
    for (schema, texts, expected) in everyday() {
        assert_eq!(verdicts(&schema, &texts), expected, "{schema}");
    }
}

#[test]
fn a_model_that_writes_at_random_keeps_to_them_in_every_dialect() {
    // Those whose every value is short, and enforced in full.
    let ends_soon = |schema: &Value| {
        ![
            "additionalProperties\":{",
            "patternProperties",
            "propertyNames",
            "maxProperties",
            "allOf",
            "prefixItems",
            "path",
            "uri",
            "email",
            "*",
            "+",
            "\\.rs",
        ]
        .iter()
        .any(|word| schema.to_string().contains(word))
    };
    let schemas = everyday().into_iter().filter(|(schema, _, expected)| {
        !expected.contains('!') && ends_soon(schema) && schema.get("$defs").is_none()
    });
    let properties =
        Value::from_iter(schemas.enumerate().map(|(index, (schema, ..))| (format!("p{index}"), schema)));
    let required = Vec::from_iter(properties.as_object().unwrap().keys());
    assert!(required.len() >= 10);
    let mut request = tool_request(false);
    request.tools = Some(vec![
        json!({"name": "f", "strict": true, "parameters": {"properties": properties, "required": required}}),
    ]);
    let rules = ReplyRules { tool_choice: ToolChoice::Named("f".into()), ..ReplyRules::default() };
    // Where a string has no quotes, a choice between "1" and 1 is not the model's to make.
    for (seed, (name, _)) in (0..).zip(FAMILIES).filter(|(_, (name, _))| !name.starts_with("python-")) {
        let prompt = family(name, &TOKENIZER).prepare(request.clone(), &rules).unwrap();
        let schema = json_format(json!({"properties": properties, "required": required}));
        let reply = babble(&GRAMMARS, &TOKENIZER, prompt, seed);
        let arguments =
            reply.calls.first().unwrap_or_else(|| panic!("{name}: {reply:?}")).strip_prefix("f ").unwrap();
        GRAMMARS
            .raw(&schema)
            .check()
            .answer(arguments)
            .unwrap_or_else(|error| panic!("{name}: {error:#} in {arguments}"));
    }
}

#[test]
fn members_come_in_any_order_and_with_any_usual_spacing() {
    let schema = json!({"type": "object", "required": ["a"], "additionalProperties": false,
        "properties": {"a": {"type": "integer"}, "b": {"type": "array"}, "c": {"type": "boolean"}}});
    let nested = json!({"c": true, "b": [[[[[[{"x": [1]}]]]]]], "a": 1});
    let indented = serde_json::to_string_pretty(&nested).unwrap().replace("  ", "    ");
    let spaced = [r#"{"a":1}"#, "{ \"c\" : true ,\r\n\t\"a\":  1 }", &indented];
    assert_eq!(verdicts(&schema, &spaced), "yyy");
    let endless = format!(r#"{{"a":{}1}}"#, " ".repeat(20));
    assert_eq!(
        verdicts(&schema, &[r#"{"a": 1, "a": 1}"#, r#"{"c": true}"#, r#"{"a": 1,}"#, &endless]),
        "...."
    );

    let keys = || (0..70).map(|key| format!("k{key}"));
    let wide = json!({"type": "object", "required": Vec::from_iter(keys()), "additionalProperties": false,
        "properties": Value::from_iter(keys().map(|key| (key, json!({"const": 0}))))});
    let all = |count| Value::from_iter(keys().take(count).map(|key| (key, 0))).to_string();
    assert_eq!(verdicts(&wide, &[&all(70), &all(69)]), "y.");
}

#[test]
fn a_grammar_in_gbnf_may_refer_to_itself() {
    let source = "root ::= item (\",\" ws item)* # A list.\nitem ::= \"(\" root \")\" | word\nword ::= [^,() \\n]+\nws ::= \" \"?";
    let matcher = GRAMMARS.start(&GRAMMARS.raw(&Format::Grammar(source.into()))).unwrap();
    let verdicts = ["a, (é,(b))", "(a", "a b"]
        .map(|text| follows(matcher.clone(), &TOKENIZER.encode(text).unwrap()).is_ok());
    assert_eq!(verdicts, [true, false, false]);
}

#[test]
fn every_number_can_end() {
    let longest = "9".repeat(40);
    let too_long = "9".repeat(41);
    for schema in [
        json!({"type": "integer"}),
        json!({"type": "number"}),
        json!({"type": "integer", "minimum": 7}),
        json!({}),
    ] {
        assert_eq!(verdicts(&schema, &[&longest, &too_long]), "y.");
    }
    for schema in [
        json!({"type": "number"}),
        json!({"type": "number", "maximum": 1}),
        json!({"type": "number", "multipleOf": 0.5}),
    ] {
        assert_eq!(
            verdicts(&schema, &["0.5", &format!("0.5{}", "0".repeat(40)), &format!("0.5e{too_long}")]),
            "y..",
            "{schema}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]
    #[test]
    fn a_range_admits_just_the_numbers_in_it(low in -1200..1200, width in 1..1200, scale in prop::sample::select(vec![1, 10, 1000]), exclusive: bool) {
        let size = |units: i32| f64::from(units) / f64::from(scale);
        let (lower, upper) = if exclusive { ("exclusiveMinimum", "exclusiveMaximum") } else { ("minimum", "maximum") };
        let schema = json!({"type": "number", lower: size(low), upper: size(low + width)});
        let tried = [low - 100, low - 1, low, low + 1, 0, -low, low + width - 1, low + width, low + width + 1, low + width + 100];
        let is_inside = |&units: &i32| if exclusive { low < units && units < low + width } else { (low..=low + width).contains(&units) };
        let texts = tried.map(|units| size(units).to_string());
        let expected: String = tried.iter().map(|units| if is_inside(units) { 'y' } else { '.' }).collect();
        prop_assert_eq!(verdicts(&schema, &texts.each_ref().map(String::as_str)), expected);
    }
}

#[test]
fn no_keyword_in_a_tool_that_is_not_strict_fails_a_request() {
    let odd = [
        text("pattern", "("),
        text("pattern", r"\bword\b"),
        json!({"type": "str"}),
        json!({"$ref": "#/nowhere"}),
        json!({"$ref": "#/properties/a"}),
        json!({"type": "integer", "minimum": 2, "maximum": 1}),
        json!({"type": "number", "multipleOf": 0.12345678}),
        json!({"type": "array", "minItems": "two", "required": true}),
        json!({"enum": []}),
        json!(7),
    ];
    for (name, schema) in
        ["hermes", "qwen-xml"].into_iter().flat_map(|name| odd.iter().map(move |schema| (name, schema)))
    {
        let mut request = tool_request(false);
        request.tools.as_mut().unwrap()[0] =
            json!({"name": "f", "parameters": {"properties": {"a": schema}, "required": ["a"]}});
        let rules = ReplyRules { tool_choice: ToolChoice::Required, ..ReplyRules::default() };
        let prompt = family(name, &TOKENIZER).prepare(request, &rules).unwrap();
        let call = if name == "hermes" {
            r#"{"name": "book_now", "arguments": {}}"#
        } else {
            "<function=book_now></function>"
        };
        assert!(
            allows(&GRAMMARS, &TOKENIZER, &prompt, &format!("<tool_call>{call}</tool_call>")),
            "{name}: {schema}"
        );
    }
}
