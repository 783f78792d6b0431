//! A file's list of tokens. Their types are SentencePiece's, whatever the tokenizer.

use anyhow::{Result, ensure};
use tokenizers::AddedToken;

use super::Keys;
use crate::config::TokenizerConfig;
use crate::proto::{Piece, PieceKind};
use crate::vocabulary::MAX_TOKENS;

/// Many of Gemma 3's files end just before this token, which only a prompt with a picture has.
const GEMMA3_PLACEHOLDER: &str = "<image_soft_token>";

/// The tokens by id, without the padding that follows them.
pub(super) fn read(keys: &Keys) -> Result<Vec<Piece>> {
    let texts = keys.0.texts(&Keys::whole("tokens"))?;
    let count = texts.iter().count();
    ensure!(count <= MAX_TOKENS, "it has {count} tokens, and the limit is {MAX_TOKENS}");
    // Zeros read as empty tokens, and a damaged file may have any number of them.
    ensure!(2 * texts.iter().filter(|text| text.is_empty()).count() < count, "most of its tokens are empty");
    let kinds = keys.0.numbers(&Keys::whole("token_type"), count)?.unwrap_or_default();
    let scores = keys.0.numbers(&Keys::whole("scores"), count)?.unwrap_or_default();
    let mut tokens = Vec::from_iter(texts.iter().enumerate().map(|(id, text)| Piece {
        text: text.into_owned(),
        score: scores.get(id).copied().unwrap_or_default(),
        kind: kinds.get(id).map(|&kind| kind as i32),
    }));
    if keys.architecture()? == "gemma3" && tokens.iter().all(|token| token.text != GEMMA3_PLACEHOLDER) {
        tokens.push(Piece {
            text: GEMMA3_PLACEHOLDER.into(),
            score: 0.0,
            kind: Some(PieceKind::Control.into()),
        });
    }
    while tokens.pop_if(|token| token.kind() == PieceKind::Unused).is_some() {}
    Ok(tokens)
}

/// Those that are matched whole. No file says which of them take the white space beside them, so that goes by the family.
pub(super) fn added(keys: &Keys, tokens: &[Piece], config: &TokenizerConfig) -> Result<Vec<AddedToken>> {
    let model = keys.model()?;
    let is_phi3 = keys.architecture()? == "phi3" && model == "llama";
    let mask = config.token("mask_token").filter(|_| ["gpt2", "t5"].contains(&&*model));
    let added = tokens.iter().filter_map(|token| {
        let is_special = match token.kind() {
            PieceKind::Control | PieceKind::Unknown => true,
            PieceKind::UserDefined => false,
            _ => return None,
        };
        let text = token.text.as_str();
        let ends_space = is_phi3 && !["<s>", "<unk>", "<|endoftext|>"].contains(&text);
        Some(
            AddedToken::from(text, is_special)
                .normalized(false)
                .lstrip(Some(text) == mask)
                .rstrip(ends_space),
        )
    });
    Ok(added.collect())
}
