//! Encodes text in which a mark breaks up the spellings that must not become their added tokens.

use std::collections::HashMap;

use anyhow::Result;
use tokenizers::{Model, OffsetType, PreTokenizer, Token};

use crate::tokenizer::{Tokenizer, encoded};
use crate::windows;

impl Tokenizer {
    /// The library's own steps, with any marks taken out once added tokens have been matched. Only that
    /// match can give one of the sorted `controls`.
    pub(crate) fn encode_marked(&self, text: &str, mark: Option<char>, controls: &[u32]) -> Result<Vec<u32>> {
        let encoder = self.encoder();
        let encode = |window: &str| {
            let mut pieces =
                encoder.get_added_vocabulary().extract_and_normalize(encoder.get_normalizer(), window);
            if let Some(mark) = mark {
                pieces.normalize(|piece| piece.replace(mark, ""))?;
            }
            encoder.get_pre_tokenizer().map_or(Ok(()), |splitter| splitter.pre_tokenize(&mut pieces))?;
            pieces.tokenize(|piece| plain_tokens(encoder.get_model(), piece.get(), controls))?;
            pieces.into_encoding(None, 0, OffsetType::Byte)
        };
        windows::encode(text, |window| encoded(|| encode(window)))
    }
}

/// A SentencePiece vocabulary has control tokens among its pieces, and can arrive at one by itself.
fn plain_tokens(model: &impl Model, text: &str, controls: &[u32]) -> tokenizers::Result<Vec<Token>> {
    let mut tokens = Vec::new();
    let mut spelled = HashMap::new();
    for token in model.tokenize(text)? {
        if controls.binary_search(&token.id).is_err()
            || !*spelled.entry(token.id).or_insert_with(|| text.contains(&token.value))
        {
            tokens.push(token);
            continue;
        }
        for letter in token.value.chars() {
            let parts = model.tokenize(&letter.to_string())?;
            tokens.extend(parts.into_iter().map(|part| Token { offsets: token.offsets, ..part }));
        }
    }
    Ok(tokens)
}
