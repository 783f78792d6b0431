//! The grammar of a whole reply: its reasoning, which stays free, and then calls or an answer.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use celer_tokenizer::Tokenizer;

use super::calls::{CallWriter, Freedom, Series};
use super::cost;
use super::lark::{ANY_TEXT, Item, Lark, any_of, is_plain, quoted, text_without};
use super::value::Findings;
use super::{Format, Grammar, MAX_GRAMMAR_PROPERTIES, MAX_SCHEMA_BYTES, MAX_SCHEMA_PROPERTIES, ReplyCheck};
use crate::dialect::{Dialect, Frame};
use crate::tool::Tool;

/// Where the reasoning stands when the prompt ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Thinking {
    Never,
    Optional,
    Open,
}

/// What a request demands of a reply to a conversation.
pub struct Demands<'a> {
    pub tools: &'a Arc<[Tool]>,
    pub forces_call: bool,
    pub several_calls: bool,
    pub format: Option<&'a Format>,
    pub thinking: Thinking,
    /// The start of the answer, which the prompt already holds.
    pub answer_start: &'a str,
}

impl Demands<'_> {
    /// `None` if the model may write anything.
    pub fn grammar(&self, tokenizer: &Tokenizer, dialect: &Dialect) -> Result<Option<Grammar>> {
        let format = if self.forces_call { None } else { self.format };
        // A prefill may be the start of the JSON, or some words to lead up to it.
        let begins_json =
            matches!(format, Some(Format::Json { .. })) && self.answer_start.starts_with(['{', '[', '"']);
        let answer_start = if begins_json { self.answer_start } else { "" };
        let check = ReplyCheck {
            tools: self.tools.clone(),
            forces_call: self.forces_call,
            format: format.cloned().map(Arc::new),
            answer_start: answer_start.into(),
        };
        let limits_calls = !self.tools.is_empty() && (self.forces_call || !self.several_calls);
        if !limits_calls && !check.is_strict() {
            return Ok(None);
        }
        let write = |tools: &[Tool]| {
            self.write(Lark::new(tokenizer), dialect, tools, format).map_err(|error| error.to_string())
        };
        let mut versions = vec![write(self.tools)];
        if self.tools.iter().any(|tool| !tool.strict) {
            let loose = |tool: &Tool| if tool.strict { tool.clone() } else { tool.without_schema() };
            versions.push(write(&Vec::from_iter(self.tools.iter().map(loose))));
        }
        let prefill = if begins_json { tokenizer.encode_as_text(answer_start)? } else { Vec::new() };
        Ok(Some(Grammar { versions, prefill, is_lenient: !check.is_strict(), check }))
    }

    fn write(
        &self,
        mut lark: Lark,
        dialect: &Dialect,
        tools: &[Tool],
        format: Option<&Format>,
    ) -> Result<String> {
        check_sources(tools.iter().map(|tool| tool.schema.to_string()).chain(format.map(Format::source)))?;
        let freedom = Freedom { several: self.several_calls, text: !self.forces_call && format.is_none() };
        let mut series = Series::default();
        let mut properties = 0;
        if !tools.is_empty() {
            for syntax in &dialect.syntaxes {
                let findings = CallWriter { syntax, tools, freedom }.write(&mut lark, &mut series);
                let counts = tools.iter().zip(findings).map(|(tool, found)| accept(found, tool.strict));
                properties = counts.sum::<Result<_>>()?;
            }
        }

        let frame = &dialect.frame;
        let opens: Vec<_> = frame.answer_opens.iter().map(|open| lark.markup(open, "")).collect();
        let answer_open = repeated(opens.iter().map(|open| lark.sequence(open)), "?");
        let breaks: Vec<_> = frame
            .breaks
            .iter()
            .map(|mark| lark.sequence(&[vec![Item::Gap], lark.text(mark)].concat()))
            .collect();
        let mut options = series.alone;
        if let Some(format) = format {
            let (answer, found) = format.write(&mut lark)?;
            properties += accept(found, true)?;
            // Only JSON means the same with white space around it.
            let is_json = matches!(format, Format::Json { .. });
            let (before, after) = if is_json { (r"/ |\n{1,2}/?", r#""\n"?"#) } else { ("", "") };
            let after_reasoning =
                if is_json || self.thinking == Thinking::Never { "" } else { r"/\n{1,2}/?" };
            let breaks = repeated(breaks.clone(), "?");
            options.push(format!("{after_reasoning} {answer_open} {before} {answer} {after} {breaks}"));
        }
        let mut earlier = Vec::new();
        if freedom.text {
            let texts = series.after_text.into_iter().chain([ANY_TEXT.to_owned()]);
            options.push(format!("{answer_open} {}", any_of(texts)));
            earlier = series.mentions;
            if !breaks.is_empty() {
                earlier.push(format!("{answer_open} {ANY_TEXT} {}", repeated(breaks, "+")));
            }
        }
        let body = format!("{} {}", repeated(earlier, "*"), any_of(options));
        let start = self.after_reasoning(&mut lark, dialect, &body, freedom);
        finish(lark, &start, properties)
    }

    /// Puts any reasoning before the rest of a reply.
    fn after_reasoning(&self, lark: &mut Lark, dialect: &Dialect, rest: &str, freedom: Freedom) -> String {
        if self.thinking == Thinking::Never {
            return rest.to_owned();
        }
        let Frame { reasoning_open, reasoning_close, next_message, .. } = &dialect.frame;
        let close = lark.text(reasoning_close);
        let rest = lark.rule(rest);
        // The reader goes by text, so the mark must not slip in as ordinary tokens either.
        let words = lark.terminal(&text_without(&quoted(reasoning_close)));
        let mut call_texts = if self.tools.is_empty() { Vec::new() } else { dialect.call_texts() };
        call_texts.retain(|text| !dialect.frame.texts().concat().contains(text));
        let drafts =
            lark.special_tokens(&call_texts).map(|tokens| format!("({words} {tokens})*")).unwrap_or_default();

        let last_words = if is_plain(&close) { ANY_TEXT.into() } else { words.clone() };
        let closed = lark.lazy(&[vec![Item::Text(last_words)], close].concat());
        let next_message = lark.text(next_message);
        let mut endings = vec![format!("{closed} {} {rest}", lark.sequence(&next_message))];
        // A model may forget to close its reasoning before a call.
        if freedom.text {
            endings.push(words);
        } else if self.forces_call
            && let Some(closer) = dialect.syntaxes[0].trail().texts().last()
        {
            let closer = lark.text(closer);
            endings.push(lark.sequence(&[&[Item::Text(words)], &closer[..], &[Item::Gap]].concat()));
        }
        let reasoning = format!("{drafts} {}", any_of(endings));
        if self.thinking == Thinking::Open {
            return reasoning;
        }
        let open = [vec![Item::Gap], lark.text(reasoning_open)].concat();
        format!("{} {reasoning} | {rest}", lark.lazy(&open))
    }
}

/// For a prompt with no template.
pub(super) fn raw(tokenizer: &Tokenizer, format: &Format) -> Grammar {
    let write = || {
        check_sources([format.source()])?;
        let mut lark = Lark::new(tokenizer);
        let (answer, found) = format.write(&mut lark)?;
        // Most tokens that start a word start with a space.
        let space = if let Format::Json { .. } = format { r#"" "?"# } else { "" };
        finish(lark, &format!("{space} {answer}"), accept(found, true)?)
    };
    let check = ReplyCheck { format: Some(format.clone().into()), ..ReplyCheck::default() };
    Grammar {
        versions: vec![write().map_err(|error| error.to_string())],
        prefill: Vec::new(),
        check,
        is_lenient: false,
    }
}

/// Any of the options, as often as Lark's `operator` says; or nothing, if there are none.
fn repeated(options: impl IntoIterator<Item = String>, operator: &str) -> String {
    let mut options = options.into_iter().peekable();
    if options.peek().is_some() { any_of(options) + operator } else { String::new() }
}

fn check_sources(sources: impl IntoIterator<Item = String>) -> Result<()> {
    let sizes = sources.into_iter().map(|source| cost::check_classes(&source).map(|()| source.len()));
    let bytes = sizes.sum::<Result<usize>>()?;
    ensure!(
        bytes <= MAX_SCHEMA_BYTES,
        "the schemas to enforce are over the limit of {MAX_SCHEMA_BYTES} bytes"
    );
    Ok(())
}

/// Gives the number of the schema's properties, unless it has to be refused.
fn accept(found: Findings, is_strict: bool) -> Result<usize> {
    match found.contradiction {
        Some(contradiction) if is_strict => bail!("{contradiction}"),
        _ if found.properties > MAX_SCHEMA_PROPERTIES => Err(too_many_properties()),
        _ => Ok(found.properties),
    }
}

fn finish(lark: Lark, start: &str, properties: usize) -> Result<String> {
    ensure!(properties <= MAX_GRAMMAR_PROPERTIES, too_many_properties());
    ensure!(!lark.is_full(), "its alternatives multiply to a grammar that is over the limit");
    Ok(lark.finish(start))
}

fn too_many_properties() -> anyhow::Error {
    anyhow::anyhow!(
        "there are too many properties to enforce; the limit is {MAX_SCHEMA_PROPERTIES} in a schema and \
         {MAX_GRAMMAR_PROPERTIES} in a request"
    )
}
