//! A short way through BERT's tokenizer for words of plain ASCII.
//!
//! The library tracks each character's origin through every stage, which makes it slower than a GPU is at reading the
//! tokens. No stage of BERT's looks across a space, so the library is needed only for the words that are not plain.

use anyhow::{Result, anyhow};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::{Model, ModelWrapper, NormalizerWrapper, PreTokenizerWrapper};

use crate::tokenizer::encoded;

/// BERT deletes the other white space in ASCII as control characters, which joins the words around it.
const SPACES: [char; 4] = [' ', '\t', '\n', '\r'];

pub(crate) struct PlainWords {
    lowercases: bool,
    /// For each byte, whether it is printable ASCII that starts no added token.
    is_plain: [bool; 256],
}

impl PlainWords {
    /// There is none unless every stage of the tokenizer is BERT's.
    pub(crate) fn of(encoder: &tokenizers::Tokenizer) -> Option<Self> {
        let PreTokenizerWrapper::BertPreTokenizer(_) = encoder.get_pre_tokenizer()? else { return None };
        word_piece(encoder)?;
        let mut is_plain = std::array::from_fn(|byte| (byte as u8).is_ascii_graphic());
        for spelling in encoder.get_added_vocabulary().get_vocab().keys() {
            let first =
                spelling.bytes().next().filter(|_| spelling.bytes().all(|byte| byte.is_ascii_graphic()))?;
            is_plain[usize::from(first.to_ascii_lowercase())] = false;
            is_plain[usize::from(first.to_ascii_uppercase())] = false;
        }
        Some(Self { lowercases: lowercases(encoder.get_normalizer()?)?, is_plain })
    }

    /// Gives what `encoder` would, with no special tokens around it.
    pub(crate) fn encode(&self, encoder: &tokenizers::Tokenizer, text: &str) -> Result<Vec<u32>> {
        let mut ids = Vec::new();
        // The words from `unread` to `start` are the library's.
        let (mut unread, mut start) = (0, 0);
        for word in text.split(SPACES) {
            let next = start + word.len() + 1;
            if let Some(model) = word_piece(encoder)
                && word.bytes().all(|byte| self.is_plain[usize::from(byte)])
            {
                push_by_library(encoder, &text[unread..start], &mut ids)?;
                self.push_word(model, word, &mut ids)?;
                unread = next.min(text.len());
            }
            start = next;
        }
        push_by_library(encoder, &text[unread..], &mut ids)?;
        Ok(ids)
    }

    /// Each punctuation mark is a word of its own.
    fn push_word(&self, model: &WordPiece, word: &str, ids: &mut Vec<u32>) -> Result<()> {
        let has_capitals = self.lowercases && word.bytes().any(|byte| byte.is_ascii_uppercase());
        let lowered = has_capitals.then(|| word.to_ascii_lowercase());
        let mut rest = lowered.as_deref().unwrap_or(word);
        while !rest.is_empty() {
            let letters = rest.bytes().take_while(u8::is_ascii_alphanumeric).count();
            let part;
            (part, rest) = rest.split_at(letters.max(1));
            match model.token_to_id(part).filter(|_| part.len() <= model.max_input_chars_per_word) {
                Some(id) => ids.push(id),
                None => {
                    let pieces =
                        model.tokenize(part).map_err(|error| anyhow!("cannot tokenize the text: {error}"))?;
                    ids.extend(pieces.iter().map(|piece| piece.id));
                }
            }
        }
        Ok(())
    }
}

fn push_by_library(encoder: &tokenizers::Tokenizer, text: &str, ids: &mut Vec<u32>) -> Result<()> {
    if !text.is_empty() {
        ids.extend(encoded(|| encoder.encode_fast(text, false))?.get_ids());
    }
    Ok(())
}

fn word_piece(encoder: &tokenizers::Tokenizer) -> Option<&WordPiece> {
    if let ModelWrapper::WordPiece(model) = encoder.get_model() { Some(model) } else { None }
}

/// Whether it puts plain words in lower case, if that is all that it does to them.
fn lowercases(normalizer: &NormalizerWrapper) -> Option<bool> {
    match normalizer {
        NormalizerWrapper::BertNormalizer(bert) => Some(bert.lowercase),
        NormalizerWrapper::Lowercase(_) => Some(true),
        NormalizerWrapper::Sequence(steps) => {
            steps.as_ref().iter().try_fold(false, |any, step| Some(any | lowercases(step)?))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};
    use tokenizers::AddedToken;

    use super::*;

    #[test]
    fn any_text_gets_the_ids_that_the_library_gives() {
        let piece = prop_oneof![
            "[ -~]{0,6}",
            "[\\x00-\\x20\\x7f\\xa0\u{301}\u{200b}\u{3000}éİ你]",
            "( |the|The|WHEEL|turns|##s|\\[SEP\\]|\\[sep\\]|<mask>|Qz|qZ|a{99,102})",
        ];
        let texts = prop::collection::vec(piece, 0..12).prop_map(|pieces| pieces.concat());
        for case in ["bert", "bert_dense", "mpnet"] {
            let pooled = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/oracle/pooled");
            let mut encoder =
                tokenizers::Tokenizer::from_file(pooled.join(case).join("tokenizer.json")).unwrap();
            encoder.add_tokens([AddedToken::from("Qz", false)]).unwrap();
            let plain = PlainWords::of(&encoder).unwrap();
            let config = Config {
                cases: 2000,
                rng_seed: RngSeed::Fixed(0),
                failure_persistence: None,
                ..Config::default()
            };
            let agrees = |text: String| {
                let expected = encoder.encode_fast(text.as_str(), false).unwrap();
                prop_assert_eq!(plain.encode(&encoder, &text).unwrap(), expected.get_ids());
                Ok(())
            };
            TestRunner::new(config).run(&texts, agrees).unwrap();
        }
    }
}
