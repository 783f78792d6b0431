//! All of a `tekken.json` but its vocabulary.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::files::read_text;
use crate::format::Format;

/// The special tokens of a file that lists none.
const UNLISTED_SPECIAL_TOKENS: [&str; 20] = [
    "<unk>",
    "<s>",
    "</s>",
    "[INST]",
    "[/INST]",
    "[AVAILABLE_TOOLS]",
    "[/AVAILABLE_TOOLS]",
    "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]",
    "[TOOL_CALLS]",
    "[IMG]",
    "<pad>",
    "[IMG_BREAK]",
    "[IMG_END]",
    "[PREFIX]",
    "[MIDDLE]",
    "[SUFFIX]",
    "[SYSTEM_PROMPT]",
    "[/SYSTEM_PROMPT]",
    "[TOOL_CONTENT]",
];
const LAST_UNLISTED_VERSION: u32 = 7;
/// Published files have 1,000. Most are only counted, so the file's size is no bound on them.
const MAX_SPECIAL_TOKENS: usize = 1 << 14;

/// What a `tekken.json` says about the way that its model's conversations are written.
#[non_exhaustive]
pub struct Settings {
    /// 13 for `v13`.
    pub version: u32,
    /// By id.
    pub special_tokens: Vec<String>,
    pub reasoning_efforts: ReasoningEfforts,
}

/// The efforts that a prompt may ask of the model. Most models have none.
#[derive(Default, Deserialize)]
#[non_exhaustive]
pub struct ReasoningEfforts {
    pub values: Vec<String>,
    pub default: Option<String>,
}

/// `V` is the vocabulary, which is most of the file and so is skipped when it is not needed.
#[derive(Deserialize)]
pub(super) struct File<V> {
    pub(super) config: Config,
    pub(super) vocab: V,
    special_tokens: Option<Vec<SpecialToken>>,
    model_settings_builder: Option<ModelSettings>,
}

#[derive(Deserialize)]
pub(super) struct Config {
    /// Matches each word. No token reaches from one word into another.
    pub(super) pattern: String,
    /// With the special tokens. The file may list more tokens than the model has.
    pub(super) default_vocab_size: usize,
    default_num_special_tokens: usize,
    version: String,
}

#[derive(Deserialize)]
struct SpecialToken {
    rank: usize,
    token_str: String,
}

#[derive(Deserialize)]
struct ModelSettings {
    reasoning_effort: Option<ReasoningEfforts>,
}

impl Settings {
    /// `None` unless the folder's tokenizer is a `tekken.json`.
    pub fn load(dir: &Path) -> Result<Option<Self>> {
        if Format::of(dir) != Some(Format::Tekken) {
            return Ok(None);
        }
        let path = dir.join(Format::Tekken.file_name());
        let text = read_text(&path)?.unwrap_or_default();
        let settings = File::<serde::de::IgnoredAny>::parse(&text).and_then(File::into_settings);
        settings.map(Some).with_context(|| format!("cannot load the tokenizer {}", path.display()))
    }
}

impl<'a, V: Deserialize<'a>> File<V> {
    pub(super) fn parse(text: &'a str) -> Result<Self> {
        serde_json::from_str(text).context("it is cut short or not a Tekken file")
    }

    fn into_settings(self) -> Result<Settings> {
        let version = self.version()?;
        let special_tokens = self.special_tokens()?;
        let efforts = self.model_settings_builder.and_then(|settings| settings.reasoning_effort);
        Ok(Settings { version, special_tokens, reasoning_efforts: efforts.unwrap_or_default() })
    }

    fn version(&self) -> Result<u32> {
        let version = &self.config.version;
        let number = version.strip_prefix('v').and_then(|digits| digits.parse().ok());
        number.with_context(|| format!("its version is {version:?}, and not one like \"v13\""))
    }

    /// By id, with a name for each that the file only keeps a place for.
    pub(super) fn special_tokens(&self) -> Result<Vec<String>> {
        let version = self.version()?;
        let mut tokens: Vec<String> = match &self.special_tokens {
            Some(listed) => {
                let misplaced = listed.iter().enumerate().find(|(place, token)| token.rank != *place);
                if let Some((place, token)) = misplaced {
                    bail!("special_tokens[{place}] has the rank {}", token.rank);
                }
                listed.iter().map(|token| token.token_str.clone()).collect()
            }
            None if version <= LAST_UNLISTED_VERSION => UNLISTED_SPECIAL_TOKENS.map(String::from).into(),
            None => bail!("it has no special_tokens, which version {version} must list"),
        };
        let count = self.config.default_num_special_tokens;
        let named = tokens.len();
        ensure!(
            (named..=MAX_SPECIAL_TOKENS).contains(&count),
            "its default_num_special_tokens is {count}, and must be from {named} to {MAX_SPECIAL_TOKENS}"
        );
        tokens.extend((named..count).map(|id| format!("<SPECIAL_{id}>")));
        Ok(tokens)
    }
}
