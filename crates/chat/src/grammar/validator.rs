//! Holds a value against a JSON schema, within bounds on time and memory.
//!
//! References let a small schema double its work at each level. So each one is given a keyword of ours, which
//! counts the times that it is followed.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering};

use anyhow::{Context, Result, anyhow, bail};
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
const PATTERN_BYTES: usize = 32 << 20;
/// A reference takes this many times the stack that a grammar's rule does.
const LEVELS_PER_REFERENCE: usize = 8;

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
    census.count(&schema);
    add_meters(&mut schema, census.refers_to_data);
    let levels = census.references * LEVELS_PER_REFERENCE;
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
    references: usize,
    patterns: usize,
    /// A reference may lead into a keyword's data, which is then read as a schema.
    refers_to_data: bool,
}

impl Census {
    fn count(&mut self, schema: &Value) {
        for target in REFERENCES.iter().filter_map(|&keyword| schema[keyword].as_str()) {
            self.references += 1;
            self.refers_to_data |= target.contains('%') || target.split('/').any(|step| DATA.contains(&step));
        }
        self.patterns += usize::from(schema["pattern"].is_string());
        self.patterns += schema["patternProperties"].as_object().map_or(0, |patterns| patterns.len());
        let members = schema.as_object().into_iter().flat_map(|part| part.values());
        members.chain(schema.as_array().into_iter().flatten()).for_each(|part| self.count(part));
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
        let (keyword, pattern_bytes) = (meter.clone(), PATTERN_BYTES / patterns.max(1));
        let options = jsonschema::options()
            .offline()
            .with_draft(Draft::Draft202012)
            .should_validate_formats(true)
            .with_pattern_options(
                PatternOptions::fancy_regex().size_limit(pattern_bytes).dfa_size_limit(pattern_bytes),
            )
            .with_keyword(METER, move |_, _, _| Ok(Box::new(keyword.clone())));
        let validator =
            options.build(schema).map_err(|error| anyhow!("at \"{}\", {error}", error.instance_path()))?;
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
