//! Finds which file of a model's folder is its tokenizer, and reads it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use tokenizers::{AddedToken, Tokenizer};

use crate::config::TokenizerConfig;
use crate::files::{contain, read_bytes, read_object, read_text};
use crate::{sentencepiece, tekken};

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

    /// The folder's tokenizer, with its file. The `declared` tokens are made ready to be added to it.
    pub(crate) fn load(
        dir: &Path,
        config: &TokenizerConfig,
        declared: &mut BTreeMap<u32, AddedToken>,
    ) -> Result<(PathBuf, Tokenizer)> {
        let format = Self::of(dir).with_context(|| {
            format!(
                "{} has no tokenizer.json, tokenizer.model or tekken.json; copy one from the original model",
                dir.display()
            )
        })?;
        let path = dir.join(format.file_name());
        let library_error = |error: tokenizers::Error| anyhow!(error);
        let tokenizer = match format {
            Self::Json => {
                let text = read_text(&path)?.unwrap_or_default();
                contain(format.file_name(), || text.parse())?.map_err(library_error)
            }
            Self::SentencePiece => {
                let bytes = read_bytes(&path)?.unwrap_or_default();
                let family = read_object(&dir.join("config.json"))?.remove("model_type").unwrap_or_default();
                sentencepiece::convert(&bytes, family.as_str().unwrap_or_default(), config, declared)
                    .map_err(library_error)
            }
            Self::Tekken => tekken::convert(&read_text(&path)?.unwrap_or_default(), config),
        };
        let tokenizer = tokenizer.with_context(|| unloadable(&path))?;
        Ok((path, tokenizer))
    }

    pub(crate) fn file_name(self) -> &'static str {
        match self {
            Self::Json => "tokenizer.json",
            Self::SentencePiece => "tokenizer.model",
            Self::Tekken => "tekken.json",
        }
    }
}

pub(crate) fn unloadable(path: &Path) -> String {
    format!("cannot load the tokenizer {}", path.display())
}
