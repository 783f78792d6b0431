//! Runs one Jinja template under transformers' settings, within a budget of work and memory.

use std::fmt;

use anyhow::{Result, anyhow, ensure};
use celer_tokenizer::files::contain;
use jiff::civil::DateTime;
use minijinja::machinery::{self, CodeGenerator};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};
use serde_json::Map;

use crate::budget::Budget;
use crate::{builtins, operators, source};

const NAME: &str = "chat template";
const MAX_SOURCE_BYTES: usize = 1 << 20;

/// The template ran out of fuel.
#[derive(Debug)]
pub struct OverBudget {
    /// Where, in words.
    line: String,
}

impl fmt::Display for OverBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let advice = "shorten the conversation, or mend the template";
        write!(f, "the chat template ran past its limit of time and memory{}; {advice}", self.line)
    }
}

pub(crate) fn render(
    template: &str,
    variables: &Map<String, serde_json::Value>,
    now: Option<DateTime>,
) -> Result<String> {
    ensure!(template.len() <= MAX_SOURCE_BYTES, "the chat template is over {MAX_SOURCE_BYTES} bytes long");
    let context = Value::from(Serde(variables));
    let budget = Budget::of(variables)?;
    contain("the chat template", || run(template, context, &budget, now))?.map_err(|error| explain(&error))
}

pub(crate) fn run(
    template: &str,
    context: Value,
    budget: &Budget,
    now: Option<DateTime>,
) -> Result<String, Error> {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    let template = source::adapt(template, &syntax)?;
    let mut generator = CodeGenerator::new(NAME, &template);
    generator.compile_stmt(&machinery::parse(&template, NAME, syntax)?);
    let (program, blocks) = generator.finish();
    let program = operators::adapt(&program);
    let blocks = blocks.iter().map(|(&name, block)| (name, operators::adapt(block))).collect();

    let mut env = Environment::new();
    env.set_debug(false);
    builtins::install(&mut env, now);
    operators::install(&mut env);
    budget.install(&mut env);

    let mut prompt = String::new();
    let mut out = machinery::make_string_output(&mut prompt);
    machinery::eval(&env, &program, context, &blocks, &mut out, AutoEscape::None)?;
    Ok(prompt)
}

fn explain(error: &Error) -> anyhow::Error {
    let causes = || std::iter::successors(Some(error as &dyn std::error::Error), |cause| cause.source());
    if let Some(refusal) = causes().find_map(|cause| cause.downcast_ref::<builtins::Refusal>()) {
        return anyhow!("the chat template refuses this conversation: {refusal}");
    }
    let root = causes().filter_map(|cause| cause.downcast_ref::<Error>()).last().unwrap_or(error);
    let line = root.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    match (root.kind(), root.detail()) {
        (ErrorKind::OutOfFuel, _) => anyhow!(OverBudget { line }),
        (kind, Some(detail)) => anyhow!("the chat template failed{line}: {kind}: {detail}"),
        (kind, None) => anyhow!("the chat template failed{line}: {kind}"),
    }
}

/// What Python would raise as a `TypeError` or a `ValueError`.
pub(crate) fn invalid(detail: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, detail.into())
}
