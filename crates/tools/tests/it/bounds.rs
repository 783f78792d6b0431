//! That hostile schemas and grammars cost only what they are allowed to.

use celer_text_fixtures::{assert_fails, byte_level};
use celer_tools::{Format, Grammars};
use serde_json::{Map, Value, json};

use crate::grammar::{END, WIDTH, json_format};

fn grammars() -> Grammars {
    Grammars::new(&byte_level(&[], &[]), WIDTH, &[END]).unwrap()
}

/// Definitions that each use the next, down to the `last`.
fn chain(length: usize, link: impl Fn(Value) -> Value, last: Value) -> Value {
    let links = (0..length).map(|at| (at.to_string(), link(json!({"$ref": format!("#/$defs/{}", at + 1)}))));
    Value::Object(links.chain([(length.to_string(), last)]).collect::<Map<_, _>>())
}

#[test]
fn the_check_of_a_schema_that_doubles_its_work_ends() {
    let doubling =
        chain(60, |next| json!({"anyOf": [next, {"allOf": [next]}]}), json!({"not": {"const": 1}}));
    let format = json_format(json!({"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": doubling}));
    let grammar = grammars().raw(&format);
    grammar.check().answer(r#"{"a": 2}"#).unwrap();
    assert_fails(grammar.check().answer(r#"{"a": 1}"#), "none of the alternatives");
}

#[test]
fn expressions_that_would_take_minutes_or_gigabytes_are_refused() {
    let grammars = grammars();
    let doubling = (0..15).map(|at| format!("r{} ::= r{at} r{at}\n", at + 1));
    let negations = chain(135, |next| (0..110).fold(next, |inner, _| json!({"not": inner})), json!({}));
    for (format, expected) in [
        (json_format(json!({"$ref": "#/$defs/0", "$defs": negations})), "nested deeply"),
        (Format::Regex("a?".repeat(30_000)), "token by token"),
        (Format::Regex(r"\p{L}".repeat(20_000)), "Unicode classes"),
        (Format::Regex("(((ab){1000}){1000}){1000}".into()), "too large"),
        (Format::Grammar(format!("start: T\nT: {}", r#""a"? "#.repeat(20_000))), "optional parts"),
        (
            Format::Grammar(format!("root ::= r15\nr0 ::= \"a\"?\n{}", String::from_iter(doubling))),
            "optional parts",
        ),
    ] {
        assert_fails(grammars.start(&grammars.raw(&format)), expected);
    }
}

#[test]
fn the_deepest_schemas_and_grammars_do_not_overflow_the_stack() {
    let grammars = grammars();
    let starts =
        |format: &Format| grammars.start(&grammars.raw(format)).map(drop).map_err(|error| error.to_string());
    let schema = |definitions| json_format(json!({"$ref": "#/$defs/0", "$defs": definitions}));
    let arrays = chain(2000, |next| json!({"type": "array", "items": next}), json!({"type": "null"}));
    assert_eq!(starts(&schema(arrays)), Ok(()));

    let looping = schema(chain(4000, |next| next, json!({"items": {"$ref": "#/$defs/0"}})));
    assert_eq!(starts(&looping), Ok(()));
    let nested = "[".repeat(120) + &"]".repeat(120);
    assert_fails(grammars.raw(&looping).check().answer(&nested), "too many references");

    for name in ["r", "T"] {
        let rules = (0..9000).map(|at| format!("{name}{at}: {name}{}\n", at + 1));
        let source = format!("start: {name}0\n{}{name}9000: \"a\"", String::from_iter(rules));
        assert_eq!(starts(&Format::Grammar(source)), Ok(()));
    }
    let wrapped = chain(10, |next| (0..55).fold(next, |inner, _| json!({"allOf": [inner]})), json!({}));
    let unevaluated = json!({"$ref": "#/$defs/0", "unevaluatedProperties": false, "$defs": wrapped});
    assert_eq!(starts(&json_format(unevaluated)), Ok(()));
    let embedded =
        json!({"$ref": "#/$defs/0", "$defs": chain(1900, |next| json!({"items": next}), json!({}))});
    assert_eq!(starts(&Format::Grammar(format!("start: %json {embedded}"))), Ok(()));

    let bracketed =
        |depth| Format::Grammar(format!("start: {}\"a\"{}", "(".repeat(depth), ")".repeat(depth)));
    assert_eq!(starts(&bracketed(20)), Ok(()));
    assert!(starts(&bracketed(60_000)).is_err());
}
