//! Which file of a model's folder is its tokenizer.

use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Format {
    Json,
    SentencePiece,
    Tekken,
}

impl Format {
    /// The best that the folder has. A file that can't be looked at counts, so that reading it gives the reason.
    pub(crate) fn of(dir: &Path) -> Option<Self> {
        let is_there = |format: &Self| dir.join(format.file_name()).try_exists().unwrap_or(true);
        [Self::Json, Self::SentencePiece, Self::Tekken].into_iter().find(is_there)
    }

    pub(crate) fn file_name(self) -> &'static str {
        match self {
            Self::Json => "tokenizer.json",
            Self::SentencePiece => "tokenizer.model",
            Self::Tekken => "tekken.json",
        }
    }
}
