//! The forms that a request may demand of an answer.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::lark::{Lark, any_of, quoted};
use super::string::{Constraints, Quoting};
use super::value::{Findings, ValueWriter};
use super::{cost, gbnf};
use crate::dialect::Notation;

/// What an answer must be.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Format {
    /// JSON that fits a schema. `{"type": "object"}` allows any object. Unless it is strict, what can't be enforced
    /// token by token goes unchecked.
    Json { schema: Value, strict: bool },
    /// Exactly one of these texts.
    Choice(Vec<String>),
    /// Text that a regular expression matches from its start to its end.
    Regex(String),
    /// Text in a grammar, which is in Lark or in GBNF.
    Grammar(String),
}

impl Format {
    /// The answer's expression, and what was found in its schema.
    pub(super) fn write(&self, lark: &mut Lark) -> Result<(String, Findings)> {
        let expression = match self {
            Self::Json { schema, .. } => {
                let notation = Notation::default();
                let mut values = ValueWriter::new(lark, schema, &notation);
                values.is_unseen = true;
                return Ok((values.value(&[schema]), values.finish()));
            }
            Self::Choice(texts) => {
                ensure!(!texts.is_empty(), "there is nothing to choose from");
                lark.terminal(&any_of(texts.iter().map(|text| quoted(text))))
            }
            Self::Regex(source) => match Constraints::matching([whole(source).as_str()]) {
                constraints if constraints.is_free() => {
                    bail!("the regular expression is malformed, or can't be followed token by token")
                }
                constraints => lark.terminal(&constraints.expression(Quoting::Bare)),
            },
            Self::Grammar(source) => {
                let source = if gbnf::is_gbnf(source) { gbnf::to_lark(source)? } else { source.clone() };
                cost::check_terminals(&source)?;
                lark.rule(&format!("%lark {{\n{source}\n}}"))
            }
        };
        Ok((expression, Findings::default()))
    }

    /// The text that the request spent on it.
    pub(super) fn source(&self) -> String {
        match self {
            Self::Json { schema, .. } => schema.to_string(),
            Self::Choice(texts) => texts.concat(),
            Self::Regex(source) | Self::Grammar(source) => source.clone(),
        }
    }

    /// The schema that an answer's text must fit, where the grammar may ask less.
    pub(super) fn text_schema(&self) -> Option<Value> {
        if let Self::Regex(source) = self {
            Some(json!({"pattern": format!("^(?:{source})$")}))
        } else {
            None
        }
    }
}

/// Anchors an expression, so that any look-aheads at its start stay there.
fn whole(source: &str) -> String {
    if source.contains('|') {
        format!("^(?:{source})$")
    } else {
        format!("^{}$", source.trim_start_matches('^'))
    }
}
