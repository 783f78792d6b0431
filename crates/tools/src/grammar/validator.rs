//! Holds a value against a JSON schema, within bounds on time and memory.
//!
//! References let a small schema double its work at each level, or recurse far deeper than it nests. So each one is given a keyword of ours, which
//! counts the times that it is followed.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use anyhow::{Context, Result, anyhow, bail, ensure};
use jsonschema::error::ValidationErrorKind;
use jsonschema::{Draft, Keyword, PatternOptions, ValidationError, Validator};
use serde_json::{Value, json};

use super::drafts::{DATA, modernize};
use super::stack::{self, on_deep_stack};

const REFERENCES: [&str; 2] = ["$ref", "$dynamicRef"];
const METER: &str = "x-celer-meter";
/// References that may be followed to reach a verdict.
const VERDICT_FUEL: isize = 1_000_000;
/// And to explain a failure, which keeps an error for each.
const EXPLANATION_FUEL: isize = 10_000;
/// All of a schema's regular expressions, compiled.
const PATTERN_BYTES: usize = 64 << 20;
/// The most that the rest of a compiled schema may take.
const SCHEMA_BYTES: usize = 96 << 20;
/// The levels of stack for each object in a schema. References can put them all in one chain.
const LEVELS_PER_OBJECT: usize = 4;
/// The keywords that look at what all the others have evaluated take far more.
const UNEVALUATED: [&str; 2] = ["unevaluatedProperties", "unevaluatedItems"];
const UNEVALUATED_LEVELS_PER_OBJECT: usize = 32;

/// Refuses a schema that is malformed, or that is already too costly on the smallest values.
pub(super) fn check_schema(schema: Value) -> Result<()> {
    with_validator(schema, |validator| {
        let smallest = [Value::Null, json!(0), json!(""), json!([]), json!({})];
        smallest.iter().try_for_each(|value| validator.accepts(value).map(drop))
    })
}

pub(super) fn validate(schema: Value, value: &Value) -> Result<()> {
    with_validator(schema, |validator| {
        if validator.accepts(value)? {
            return Ok(());
        }
        match validator.run(EXPLANATION_FUEL, |inner| inner.validate(value)) {
            // The value is left out, as it can be long.
            Some(Err(error)) => bail!("at \"{}\", {}", error.instance_path(), error.masked()),
            _ => bail!("it fits none of the alternatives"),
        }
    })
}

fn with_validator(mut schema: Value, work: impl FnOnce(&Metered) -> Result<()> + Send) -> Result<()> {
    modernize(&mut schema);
    let mut census = Census::default();
    census.count(&schema, Place::default());
    ensure!(census.bytes <= SCHEMA_BYTES, "too much of it is nested deeply; flatten it");
    add_meters(&mut schema, census.refers_to_data);
    let levels = census.objects
        * if census.has_unevaluated { UNEVALUATED_LEVELS_PER_OBJECT } else { LEVELS_PER_OBJECT };
    on_deep_stack(levels, || {
        let meter = Meter {
            fuel: Arc::default(),
            stack_base: stack::top(),
            stack_bytes: stack::usable_bytes(levels),
        };
        work(&Metered::new(&schema, meter, census.patterns)?)
    })
}

#[derive(Default)]
struct Census {
    objects: usize,
    /// The most that the library takes. It keeps each part's path, and some keywords keep a copy of all below them.
    bytes: usize,
    has_unevaluated: bool,
    patterns: usize,
    /// A reference may lead into a keyword's data, which is then read as a schema.
    refers_to_data: bool,
}

#[derive(Clone, Copy, Default)]
struct Place {
    depth: usize,
    path_bytes: usize,
}

impl Census {
    fn count(&mut self, schema: &Value, Place { depth, path_bytes }: Place) {
        let copy_bytes = size_of::<Value>() * if schema.is_object() { 6 } else { 1 };
        self.bytes += 2 * path_bytes + depth * (copy_bytes + schema.as_str().map_or(0, str::len));
        for target in REFERENCES.iter().filter_map(|&keyword| schema[keyword].as_str()) {
            self.refers_to_data |= target.contains('%') || target.split('/').any(|step| DATA.contains(&step));
        }
        self.objects += usize::from(schema.is_object());
        self.has_unevaluated |= UNEVALUATED.iter().any(|&keyword| schema.get(keyword).is_some());
        self.patterns += usize::from(schema["pattern"].is_string());
        self.patterns += schema["patternProperties"].as_object().map_or(0, |patterns| patterns.len());
        let members = schema.as_object().into_iter().flatten().map(|(key, part)| (key.len(), part));
        for (key_bytes, part) in members.chain(schema.as_array().into_iter().flatten().map(|part| (0, part)))
        {
            self.count(part, Place { depth: depth + 1, path_bytes: path_bytes + key_bytes });
        }
    }
}

/// The meter goes in `allOf`, since the library applies that before a reference, and our own keywords after.
fn add_meters(schema: &mut Value, in_data_too: bool) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| add_meters(item, in_data_too)),
        Value::Object(part) => {
            let inner = part.iter_mut().filter(|(key, _)| in_data_too || !DATA.contains(&key.as_str()));
            inner.for_each(|(_, value)| add_meters(value, in_data_too));
            if REFERENCES.iter().any(|&keyword| part.get(keyword).is_some_and(Value::is_string))
                && let Value::Array(all) = part.entry("allOf").or_insert_with(|| json!([]))
            {
                all.push(json!({METER: true}));
            }
        }
        _ => {}
    }
}

struct Metered {
    validator: Validator,
    meter: Meter,
}

impl Metered {
    fn new(schema: &Value, meter: Meter, patterns: usize) -> Result<Self> {
        let keyword = meter.clone();
        let pattern_bytes = PATTERN_BYTES / patterns.max(1);
        let options = jsonschema::options()
            .offline()
            .with_draft(Draft::Draft202012)
            .should_validate_formats(true)
            .with_pattern_options(
                PatternOptions::fancy_regex().size_limit(pattern_bytes).dfa_size_limit(pattern_bytes),
            )
            .with_keyword(METER, move |_, _, _| Ok(Box::new(keyword.clone())));
        let validator = options.build(schema).map_err(|error| {
            let is_pattern =
                matches!(error.kind(), ValidationErrorKind::Format { format } if format == "regex");
            let or_size = if is_pattern { ", or is too large once it is compiled" } else { "" };
            anyhow!("at \"{}\", {error}{or_size}", error.instance_path())
        })?;
        Ok(Self { validator, meter })
    }

    fn accepts(&self, value: &Value) -> Result<bool> {
        self.run(VERDICT_FUEL, |inner| inner.is_valid(value))
            .context("checking it follows too many references; simplify the schema")
    }

    /// Nothing, if the fuel or the stack runs out.
    fn run<T>(&self, fuel: isize, work: impl FnOnce(&Validator) -> T) -> Option<T> {
        self.meter.fuel.store(fuel, Ordering::Relaxed);
        catch_unwind(AssertUnwindSafe(|| work(&self.validator))).ok()
    }
}

#[derive(Clone)]
struct Meter {
    fuel: Arc<AtomicIsize>,
    /// A chain of references is followed again at each level of a value, so its length does not bound the depth.
    stack_base: usize,
    stack_bytes: usize,
}

impl Meter {
    /// A keyword can't end a validation but by unwinding. Unlike a panic, this prints nothing.
    fn tick(&self) {
        if self.fuel.fetch_sub(1, Ordering::Relaxed) <= 0
            || stack::top().abs_diff(self.stack_base) > self.stack_bytes
        {
            resume_unwind(Box::new(()));
        }
    }
}

impl<'i> Keyword<'i> for Meter {
    fn validate(&self, _: &'i Value) -> Result<(), ValidationError<'i>> {
        self.tick();
        Ok(())
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        self.tick();
        true
    }
}
