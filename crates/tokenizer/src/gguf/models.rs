//! The kinds of tokenizer, one for each value of `tokenizer.ggml.model`.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, BpeBuilder, Vocab};
use tokenizers::normalizers::{Lowercase, NFC, NormalizerWrapper, Sequence};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::{DecoderWrapper, PostProcessorWrapper, Tokenizer};

use super::pre_tokenizers::PreTokenizer;
use super::{Keys, corrections, tokens};
use crate::config::TokenizerConfig;
use crate::files::contain;
use crate::proto::{Model, ModelType, NormalizerSpec, Piece, PieceKind, TrainerSpec};
use crate::recipe::Framing;
use crate::sentencepiece;

/// Whether a text gets a start token, and an end token, and whether a second text gets a separator too.
type Marks = [bool; 3];
const START: Marks = [true, false, false];

pub(crate) fn convert(path: &Path, config: &TokenizerConfig) -> Result<Tokenizer> {
    let keys = Keys::read(path)?;
    let built = contain("its tokenizer", || build(&keys, config)).and_then(|built| built);
    built.with_context(|| format!("cannot load the tokenizer in {}", path.display()))
}

fn build(keys: &Keys, config: &TokenizerConfig) -> Result<Tokenizer> {
    let mut tokens = tokens::read(keys)?;
    let model = keys.model()?;
    if model == "bert" {
        tokens.iter_mut().for_each(respell_word_piece);
    }
    let (mut tokenizer, usual_marks) = match model.as_str() {
        "gpt2" => byte_level(keys, &tokens)?,
        "llama" => (sentence_piece(keys, &tokens)?, START),
        "gemma4" => (merged_pieces(keys, &tokens, config)?, START),
        "t5" => (unigram(keys, &tokens)?, [true; 3]),
        "bert" => (word_piece(keys, &tokens, config)?, [true, true, false]),
        _ => bail!(
            "the kind of tokenizer {model:.80?} is not supported; these are: bert, gemma4, gpt2, llama, t5"
        ),
    };
    tokenizer.add_tokens(tokens::added(keys, &tokens, config)?).map_err(|error| anyhow!(error))?;

    let named = |names: &[&str]| {
        let spelling = names.iter().find_map(|name| config.token(name))?;
        Some((spelling, tokenizer.token_to_id(spelling)? as usize))
    };
    let [start, end, separator] = usual_marks;
    let framing = if model == "bert" {
        Framing { before: named(&["cls_token"]), after: named(&["sep_token"]), between: None }
    } else {
        let stated = |key, usual, names| anyhow::Ok(keys.flag(key, usual)?.then(|| named(names)).flatten());
        Framing {
            before: stated("add_bos_token", start, &["bos_token"])?,
            after: stated("add_eos_token", end, &["eos_token"])?,
            between: stated("add_sep_token", separator, &["sep_token", "eos_token"])?,
        }
    };
    let processor: PostProcessorWrapper = serde_json::from_value(framing.post_processor())?;
    tokenizer.with_post_processor(Some(processor));
    Ok(tokenizer)
}

fn byte_level(keys: &Keys, tokens: &[Piece]) -> Result<(Tokenizer, Marks)> {
    let name = corrections::pre_tokenizer(keys, tokens)?.context(
        "it does not name its pre-tokenizer, as files from before May 2024 don't; use a newer conversion of the model",
    )?;
    let pre = PreTokenizer::named(&name)?;
    let model = bpe(keys, tokens)?.ignore_merges(pre.ignores_merges).build();
    let mut tokenizer = Tokenizer::new(model.map_err(|error| anyhow!(error))?);

    let mut normalizers = Vec::<NormalizerWrapper>::new();
    normalizers.extend(keys.flag("normalizer.nfc", false)?.then_some(NFC.into()));
    normalizers.extend(keys.flag("normalizer.lowercase", false)?.then_some(Lowercase.into()));
    let normalizer = Some(Sequence::new(normalizers)).filter(|steps| !steps.as_ref().is_empty());
    tokenizer.with_normalizer(normalizer).map_err(|error| anyhow!(error))?;
    tokenizer.with_pre_tokenizer(Some(pre.steps()?));
    tokenizer.with_decoder(Some(ByteLevel::default()));
    Ok((tokenizer, [pre.adds_start, false, name == "roberta-bpe"]))
}

/// As in llama.cpp, a merge that no token could come of does no harm.
fn bpe(keys: &Keys, tokens: &[Piece]) -> Result<BpeBuilder> {
    let vocab = Vocab::from_iter(tokens.iter().map(|token| token.text.clone()).zip(0..));
    let merge = |text: &str| {
        let (space, _) = text.char_indices().skip(1).find(|&(_, letter)| letter == ' ')?;
        let (left, right) = (&text[..space], &text[space + 1..]);
        let is_known = [left, right, &[left, right].concat()].iter().all(|&part| vocab.contains_key(part));
        is_known.then(|| (left.to_owned(), right.to_owned()))
    };
    let merges = keys.0.texts(&Keys::whole("merges"))?.iter().filter_map(|text| merge(&text)).collect();
    Ok(BPE::builder().vocab_and_merges(vocab, merges))
}

/// BPE over SentencePiece's spellings, with a list of merges in place of scores.
fn merged_pieces(keys: &Keys, tokens: &[Piece], config: &TokenizerConfig) -> Result<Tokenizer> {
    let unknown = config.token("unk_token").unwrap_or("<unk>").to_owned();
    let model = bpe(keys, tokens)?.unk_token(unknown).fuse_unk(true).byte_fallback(true).build();
    let mut tokenizer = Tokenizer::new(model.map_err(|error| anyhow!(error))?);
    let spaces: NormalizerWrapper =
        serde_json::from_value(json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}))?;
    tokenizer.with_normalizer(Some(spaces)).map_err(|error| anyhow!(error))?;
    tokenizer
        .with_decoder(Some(serde_json::from_value::<DecoderWrapper>(sentencepiece::decoder(true, false))?));
    Ok(tokenizer)
}

/// SentencePiece's BPE, which merges by the tokens' scores.
fn sentence_piece(keys: &Keys, tokens: &[Piece]) -> Result<Tokenizer> {
    let scheme = keys.optional::<String>("metaspace.prepend_scheme")?;
    let mut pieces = tokens.to_vec();
    // These are matched before the model sees the text, as control tokens are.
    for piece in pieces.iter_mut().filter(|piece| piece.kind() == PieceKind::UserDefined) {
        piece.set_kind(PieceKind::Control);
    }
    let trainer = TrainerSpec {
        model_type: Some(ModelType::Bpe.into()),
        byte_fallback: tokens.iter().any(|token| token.kind() == PieceKind::Byte),
    };
    let normalizer = NormalizerSpec {
        add_dummy_prefix: Some(keys.flag("add_space_prefix", true)? && scheme.as_deref() != Some("never")),
        remove_extra_whitespaces: Some(false),
        ..NormalizerSpec::default()
    };
    let recipe = sentencepiece::plain_recipe(
        &Model { pieces, trainer, normalizer },
        scheme.as_deref() != Some("first"),
    );
    parse(&recipe.map_err(|error| anyhow!(error))?)
}

/// XLM-RoBERTa's.
fn unigram(keys: &Keys, tokens: &[Piece]) -> Result<Tokenizer> {
    let normalizer =
        sentencepiece::character_map(&corrections::character_map(keys)?).map_err(|error| anyhow!(error))?;
    let metaspace =
        json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true});
    parse(&json!({
        "normalizer": normalizer,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "model": {
            "type": "Unigram",
            "vocab": Vec::from_iter(tokens.iter().map(|token| (&token.text, token.score))),
            "unk_id": tokens.iter().position(|token| token.kind() == PieceKind::Unknown),
        },
        "decoder": metaspace,
    }))
}

/// The converter marks the tokens that start a word, where WordPiece marks the others.
fn respell_word_piece(token: &mut Piece) {
    if let Some(start) = token.text.strip_prefix('▁') {
        token.text = start.into();
    } else if token.kind() == PieceKind::Normal {
        token.text.insert_str(0, "##");
    }
}

fn word_piece(keys: &Keys, tokens: &[Piece], config: &TokenizerConfig) -> Result<Tokenizer> {
    /// A longer word becomes the unknown token.
    const MAX_WORD_LETTERS: usize = 100;
    parse(&json!({
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": true,
            "lowercase": keys.flag("normalizer.lowercase", true)?,
            "strip_accents": keys.optional::<bool>("normalizer.strip_accents")?,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": tokens.iter().map(|token| &token.text).zip(0..).collect::<HashMap<_, u32>>(),
            "unk_token": config.token("unk_token"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": MAX_WORD_LETTERS,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
    }))
}

fn parse(recipe: &Value) -> Result<Tokenizer> {
    recipe.to_string().parse().map_err(|error: tokenizers::Error| anyhow!(error))
}
