//! What some published files say wrongly of their tokenizers. Most are in Ollama's library, and Ollama mends those in its
//! `llama/compat` folder.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::Keys;
use crate::proto::Piece;

pub(super) fn model(architecture: &str, stated: String) -> String {
    if architecture == "gemma4" && stated == "llama" { "gemma4".into() } else { stated }
}

pub(super) fn pre_tokenizer(keys: &Keys, tokens: &[Piece]) -> Result<Option<String>> {
    const LLAMA3_END_OF_TURN: usize = 128_009;
    let is_llama3 = tokens.get(LLAMA3_END_OF_TURN).is_some_and(|token| token.text == "<|eot_id|>");
    let stated = keys.optional::<String>("pre")?.filter(|name| !["", "default"].contains(&&**name));
    let known = match keys.architecture()?.as_str() {
        "gptoss" => "gpt-4o",
        "glm4moelite" => "glm4",
        // The converter's test text does not tell these two apart. They differ in the white space before a digit.
        "granite" | "granitemoe" if stated.as_deref() == Some("refact") => "gpt-2",
        _ if stated.is_some() => return Ok(stated),
        "lfm2" => "lfm2",
        "mistral3" => "tekken",
        "llama" if is_llama3 => "llama-bpe",
        _ => return Ok(None),
    };
    Ok(Some(known.into()))
}

/// SentencePiece's character map, which may be a list of base64's letters.
pub(super) fn character_map(keys: &Keys) -> Result<Vec<u8>> {
    let key = Keys::whole("precompiled_charsmap");
    let Ok(letters) = keys.0.texts(&key) else { return Ok(keys.0.bytes(&key)?.unwrap_or_default()) };
    BASE64_STANDARD.decode(String::from_iter(letters.iter())).context("its character map is damaged")
}
