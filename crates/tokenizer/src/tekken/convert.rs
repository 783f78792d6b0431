//! Builds a byte-level BPE tokenizer that gives the ids of mistral-common's `Tekkenizer`.

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use tokenizers::models::bpe::{BPE, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, PostProcessorWrapper, SplitDelimiterBehavior, Tokenizer};

use super::BOS;
use super::settings::File;
use crate::config::TokenizerConfig;
use crate::recipe::{Framing, MAX_PIECE_BYTES, splits};
use crate::vocabulary::byte_letters;

/// The vocabulary starts with each byte by itself, so that any text can be encoded.
const SINGLE_BYTES: usize = 256;

#[derive(Deserialize)]
struct Entry<'a> {
    rank: usize,
    /// In base64.
    #[serde(borrow)]
    token_bytes: Cow<'a, str>,
}

pub(crate) fn convert(text: &str, config: &TokenizerConfig) -> Result<Tokenizer> {
    let file = File::<Vec<Entry>>::parse(text)?;
    let special = file.special_tokens()?;
    let learned = learned_tokens(&file, special.len())?;
    let mut tokenizer = Tokenizer::new(bpe(&special, &learned)?);

    let pattern = SplitPattern::Regex(file.config.pattern);
    let words = Split::new(pattern, SplitDelimiterBehavior::Isolated, false)
        .map_err(|error| anyhow!("its pattern is not a regular expression: {error}"))?;
    let bytes = ByteLevel::default().add_prefix_space(false).use_regex(false);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
    tokenizer.with_decoder(Some(bytes));

    let bos =
        special.iter().position(|token| token == BOS).context("it has no <s> among its special tokens")?;
    if config.get("add_bos_token").is_none_or(|adds| adds == true) {
        let framing = Framing { before: Some((BOS, bos)), ..Framing::default() };
        let processor: PostProcessorWrapper = serde_json::from_value(framing.post_processor())?;
        tokenizer.with_post_processor(Some(processor));
    }
    let added = special.into_iter().map(|token| AddedToken::from(token, true));
    tokenizer.add_special_tokens(added).map_err(|error| anyhow!(error))?;
    Ok(tokenizer)
}

/// The tokens that the model has beyond the special ones, by rank, with a letter for each byte.
fn learned_tokens(file: &File<Vec<Entry>>, special_count: usize) -> Result<Vec<String>> {
    let size = file.config.default_vocab_size;
    let sizes = special_count + SINGLE_BYTES..=special_count + file.vocab.len();
    ensure!(
        sizes.contains(&size),
        "its default_vocab_size is {size}, but it needs at least {} tokens and has {}",
        sizes.start(),
        sizes.end()
    );
    let letters = byte_letters();
    let spell = |(rank, entry): (usize, &Entry)| {
        let bytes = entry.bytes(rank).with_context(|| format!("vocab[{rank}] is damaged"))?;
        Ok(bytes.into_iter().map(|byte| letters[usize::from(byte)]).collect())
    };
    file.vocab[..size - special_count].iter().enumerate().map(spell).collect()
}

impl Entry<'_> {
    fn bytes(&self, rank: usize) -> Result<Vec<u8>> {
        ensure!(self.rank == rank, "it has the rank {}", self.rank);
        let bytes = BASE64_STANDARD.decode(&*self.token_bytes).context("its token_bytes are not base64")?;
        ensure!((1..=MAX_PIECE_BYTES).contains(&bytes.len()), "it must have 1 to {MAX_PIECE_BYTES} bytes");
        ensure!(rank >= SINGLE_BYTES || bytes == [rank as u8], "it must be the single byte {rank}");
        Ok(bytes)
    }
}

fn bpe(special: &[String], learned: &[String]) -> Result<BPE> {
    let mut vocab = Vocab::with_capacity(special.len() + learned.len());
    for (id, token) in (0..).zip(special.iter().chain(learned)) {
        ensure!(!token.is_empty(), "its token {id} is empty");
        let earlier = vocab.insert(token.clone(), id);
        ensure!(earlier.is_none(), "its token {id} repeats an earlier one");
    }
    // Tekken joins the pair that makes the token of the lowest rank. Merging reaches a token by only one of its
    // splits, whatever text is around it, so the order among those does not matter.
    let mut merges = splits(&Vec::from_iter(learned.iter().map(String::as_str)), |_| true);
    merges.sort_unstable_by_key(|merge| merge.id);
    let merges = merges.iter().map(|merge| (merge.left.to_owned(), merge.right.to_owned())).collect();
    // A word that is a token is taken whole, even if no merges lead to it.
    BPE::builder().vocab_and_merges(vocab, merges).ignore_merges(true).build().map_err(|error| anyhow!(error))
}
