//! Holds a reply to a grammar, with a mask of the allowed tokens at each step.

mod lark;

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use serde_json::Value;

pub(crate) use self::lark::{ANY_TEXT, Lark};
use crate::Tokenizer;

/// The most schema text, tools' included, in one grammar.
const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// Compiling a schema takes time in the square of its properties.
const MAX_SCHEMA_PROPERTIES: usize = 1000;
const MAX_GRAMMAR_PROPERTIES: usize = 5000;
/// llguidance recurses once for each property and each reference. Only the pages that it touches count.
const COMPILER_STACK_BYTES: usize = 512 << 20;

/// The replies that a request allows. [`Grammars::start`] enforces it.
#[derive(Clone, Debug)]
pub struct Grammar {
    lark: String,
    /// How many each of its schemas has.
    properties: Vec<usize>,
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
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { factory, tokenizer: tokenizer.clone(), width })
    }

    /// Compact JSON that fits a schema, from the first token on: for a raw prompt, which has no template.
    pub fn json(&self, schema: &Value) -> Grammar {
        let mut lark = Lark::new(&self.tokenizer);
        let start = lark.json(schema, false);
        lark.finish(&start)
    }

    /// Compiles a grammar for one reply. It fails on a schema that is malformed, too large or impossible.
    pub fn start(&self, grammar: &Grammar) -> Result<GrammarMatcher> {
        ensure!(
            grammar.lark.len() <= MAX_GRAMMAR_BYTES,
            "the schemas to enforce are over the limit of {MAX_GRAMMAR_BYTES} bytes"
        );
        ensure!(
            grammar.properties.iter().all(|&count| count <= MAX_SCHEMA_PROPERTIES)
                && grammar.properties.iter().sum::<usize>() <= MAX_GRAMMAR_PROPERTIES,
            "there are too many properties to enforce; the limit is {MAX_SCHEMA_PROPERTIES} in a schema and \
             {MAX_GRAMMAR_PROPERTIES} in a request"
        );
        let compile = || {
            let parser = self.factory.create_parser(TopLevelGrammar::from_lark(grammar.lark.clone()))?;
            let mut matcher = llguidance::Matcher::new(Ok(parser));
            // Some impossible schemas compile, and fail only when asked for their first token.
            matcher.compute_mask().map(|_| matcher)
        };
        let matcher = std::thread::scope(|scope| {
            let compiler =
                std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile)?;
            compiler.join().unwrap_or_else(|_| Err(anyhow!("the grammar compiler failed on it")))
        });
        let matcher = matcher.map_err(|error| explain("the schema cannot be enforced", &error))?;
        Ok(GrammarMatcher { matcher, width: self.width })
    }
}

/// Where one reply stands in its grammar.
#[derive(Clone)]
pub struct GrammarMatcher {
    matcher: llguidance::Matcher,
    width: usize,
}

impl GrammarMatcher {
    /// The tokens that may come next: bit `t % 32` of word `t / 32` for token `t`.
    pub fn mask(&mut self) -> Result<Arc<[u32]>> {
        let mask = self
            .matcher
            .compute_mask_or_eos()
            .map_err(|error| explain("the grammar cannot go on", &error))?;
        Ok(mask.as_slice().iter().copied().take(self.width.div_ceil(32)).collect())
    }

    /// Moves past a token that the mask allowed. The end token needs no report.
    pub fn accept(&mut self, token: u32) -> Result<()> {
        self.matcher
            .consume_token(token)
            .map_err(|error| explain("the grammar does not allow the token", &error))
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
