//! Turns tokens into text as they are generated.

use crate::Tokenizer;

/// Decodes one token at a time, holding back the bytes of an unfinished character.
///
/// The pieces join up to exactly [`Tokenizer::decode`] of the same tokens.
#[derive(Clone)]
pub struct Detokenizer {
    tokenizer: Tokenizer,
    /// At most three bytes between calls.
    unfinished: Vec<u8>,
    strip_space: bool,
    keep_special: bool,
    /// Special tokens that are spelled out even so.
    markup: Vec<u32>,
}

impl Detokenizer {
    /// Decodes a new text, such as a chat reply, leaving special tokens out.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        Self {
            tokenizer: tokenizer.clone(),
            unfinished: Vec::new(),
            strip_space: tokenizer.vocabulary().strips_first_space,
            keep_special: false,
            markup: Vec::new(),
        }
    }

    /// The text continues a raw prompt, so a space at its start is real and is kept.
    #[must_use]
    pub fn continuing(self) -> Self {
        Self { strip_space: false, ..self }
    }

    /// Spells special tokens out.
    #[must_use]
    pub fn keep_special(self) -> Self {
        Self { keep_special: true, ..self }
    }

    /// Spells out the special tokens that these pieces of markup hold.
    pub fn keep_markup(self, markup: &[&str]) -> Self {
        let tokens = markup.iter().flat_map(|piece| self.tokenizer.special_spellings(piece));
        Self { markup: tokens.map(|(_, id)| id).collect(), ..self }
    }

    /// The spelling of a token that decoding leaves out.
    pub fn hidden_spelling(&self, id: u32) -> Option<&str> {
        let is_hidden = self.tokenizer.is_special(id) && !self.keep_special && !self.markup.contains(&id);
        if is_hidden { str::from_utf8(self.tokenizer.token_bytes(id)).ok() } else { None }
    }

    /// The text that this token completes, which may be none.
    pub fn push(&mut self, id: u32) -> String {
        let mut bytes = self.tokenizer.token_bytes(id);
        if bytes.is_empty() || self.hidden_spelling(id).is_some() {
            return String::new();
        }
        if std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.unfinished.extend_from_slice(bytes);

        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.unfinished.len() - if may_finish { tail.len() } else { 0 };
        String::from_utf8_lossy(self.unfinished.drain(..ready).as_slice()).into_owned()
    }

    /// Ends the text. A character left unfinished becomes U+FFFD.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into_owned()
    }
}
