//! Holds a reply to a grammar, with a mask of the allowed tokens at each step.

mod calls;
mod check;
mod cost;
mod drafts;
mod fields;
mod format;
mod gbnf;
mod lark;
mod members;
mod number;
mod reply;
mod stack;
mod string;
mod string_formats;
mod validator;
mod value;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use celer_tokenizer::Tokenizer;
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

pub use self::check::ReplyCheck;
pub use self::format::Format;
pub use self::reply::{Demands, Thinking};
use self::stack::on_deep_stack;

/// The most schema text, tools' included, in one grammar.
const MAX_SCHEMA_BYTES: usize = 1 << 20;
const MAX_SCHEMA_PROPERTIES: usize = 1000;
const MAX_GRAMMAR_PROPERTIES: usize = 5000;
/// Any member of an object may come next, and any tool, and the parser has a few items for each.
const MAX_PARSER_ITEMS: usize = 16 * MAX_SCHEMA_PROPERTIES;
/// What a compiled grammar holds for each byte of its source.
const BYTES_PER_SOURCE_BYTE: usize = 24;
/// What its lexer keeps for each unit of the work that llguidance counts, and its parser for each item.
const BYTES_PER_LEXER_COST: usize = 24;
const BYTES_PER_PARSER_ITEM: usize = 16;

/// The replies that a request allows. [`Grammars::start`] enforces it.
#[derive(Clone, Debug)]
pub struct Grammar {
    /// In Lark, or why it can't be written. The first that compiles is used; a later one asks less of the tools
    /// that are not strict.
    versions: Vec<Result<String, String>>,
    /// The start of the answer, which the prompt already holds.
    prefill: Vec<u32>,
    check: ReplyCheck,
    /// Nothing in it is strict, so the reply goes on freely if it leads to a dead end.
    is_lenient: bool,
}

impl Grammar {
    /// The size of its text, before it is compiled.
    pub fn source_bytes(&self) -> usize {
        self.versions.iter().flatten().map(String::len).sum()
    }

    /// What is left to check once the reply is written.
    pub fn check(&self) -> &ReplyCheck {
        &self.check
    }
}

/// A model's vocabulary, indexed for grammars. It is slow to build, so keep one for each model.
pub struct Grammars {
    factory: ParserFactory,
    tokenizer: Tokenizer,
    width: usize,
}

impl Grammars {
    /// `width` is the length of a row of logits. A finished reply may end with any of `end_tokens`.
    pub fn new(tokenizer: &Tokenizer, width: usize, end_tokens: &[u32]) -> Result<Self> {
        let size = u32::try_from(width)?;
        let ends: Vec<u32> = end_tokens.iter().copied().filter(|&id| id < size).collect();
        let first_end = *ends.first().context("the model has no end token, so no grammar could end")?;
        // The marker keeps a special token's spelling from passing as text, inside a JSON string for one.
        let word = |id| match tokenizer.token_bytes(id) {
            bytes if tokenizer.is_special(id) || ends.contains(&id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat()
            }
            // Never valid UTF-8, and it would be taken for the marker.
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..size).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(size, first_end), &words).with_eos_tokens(&ends);
        let mut factory = ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv))?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_items_in_row = MAX_PARSER_ITEMS;
        Ok(Self { factory, tokenizer: tokenizer.clone(), width })
    }

    /// A reply in this format from its first token on: for a raw prompt, which has no template.
    pub fn raw(&self, format: &Format) -> Grammar {
        reply::raw(&self.tokenizer, format)
    }

    /// Compiles a grammar for one reply. It fails on a strict schema that is malformed, too large or impossible.
    pub fn start(&self, grammar: &Grammar) -> Result<GrammarMatcher> {
        let mut versions = grammar.versions.iter();
        let first = self.compile(versions.next().context("there is no grammar")?);
        let compiled = versions.fold(first, |earlier, version| earlier.or_else(|_| self.compile(version)));
        let (mut matcher, bytes) = compiled
            .and_then(|compiled| grammar.check.compile().map(|()| compiled))
            .map_err(|error| explain("the schema cannot be enforced", &error))?;
        matcher
            .consume_tokens(&grammar.prefill)
            .map_err(|_| anyhow!("the reply's given start does not fit the schema"))?;
        Ok(GrammarMatcher {
            matcher: Some(matcher),
            is_lenient: grammar.is_lenient,
            width: self.width,
            bytes,
        })
    }

    /// A matcher, and about how many bytes it holds.
    fn compile(&self, version: &Result<String, String>) -> Result<(llguidance::Matcher, usize)> {
        celer_allowance::check()?;
        let lark = version.clone().map_err(|reason| anyhow!(reason))?;
        let source_bytes = lark.len() * BYTES_PER_SOURCE_BYTE;
        on_deep_stack(cost::stack_levels(&lark), || {
            let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark))?;
            let lexer_bytes = parser.parser_stats().lexer_cost as usize * BYTES_PER_LEXER_COST;
            let mut matcher = llguidance::Matcher::new(Ok(parser));
            // Some impossible schemas compile, and fail only when asked for their first token.
            matcher.compute_mask()?;
            Ok((matcher, source_bytes + lexer_bytes))
        })
    }
}

/// Where one reply stands in its grammar.
#[derive(Clone)]
pub struct GrammarMatcher {
    /// Gone once a lenient grammar has met a dead end.
    matcher: Option<llguidance::Matcher>,
    is_lenient: bool,
    width: usize,
    bytes: usize,
}

impl GrammarMatcher {
    /// About how much memory it holds, which grows with each mask. Clones share what it held when they were made.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The tokens that may come next: bit `t % 32` of word `t / 32` for token `t`. `None` allows all.
    pub fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        let mask = self.step("the grammar cannot go on", llguidance::Matcher::compute_mask_or_eos)?;
        if let Some(stats) = self.matcher.as_ref().and_then(|matcher| matcher.last_step_stats().ok()) {
            self.bytes += stats.lexer_cost as usize * BYTES_PER_LEXER_COST
                + stats.all_items.min(MAX_PARSER_ITEMS) * BYTES_PER_PARSER_ITEM;
        }
        Ok(mask.map(|mask| mask.as_slice().iter().copied().take(self.width.div_ceil(32)).collect()))
    }

    /// Moves past a token that the mask allowed. The end token needs no report.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.step("the grammar does not allow the token", |matcher| matcher.consume_token(token)).map(drop)
    }

    fn step<T>(
        &mut self,
        failure: &str,
        step: impl FnOnce(&mut llguidance::Matcher) -> Result<T>,
    ) -> Result<Option<T>> {
        match self.matcher.as_mut().map(step).transpose() {
            Err(_) if self.is_lenient => {
                self.matcher = None;
                Ok(None)
            }
            outcome => outcome.map_err(|error| explain(failure, &error)),
        }
    }
}

/// llguidance goes on to quote the grammar, which the user did not write.
fn explain(what: &str, error: &anyhow::Error) -> anyhow::Error {
    let message = error.to_string();
    let line = message.lines().next().unwrap_or_default();
    let cause =
        line.strip_prefix("at ").and_then(|rest| rest.split_once(": ")).map_or(line, |(_, cause)| cause);
    // A bad pattern has its reason on a later line.
    let reason = message.lines().find_map(|line| line.strip_prefix("error:")).unwrap_or_default();
    anyhow!("{what}: {}{reason}", cause.replace("NoExtensionBias", "no text fits it"))
}
