//! A model's tokenizer: loading it, and encoding and decoding whole texts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow};
use tokenizers::Encoding;
use tokenizers::normalizers::{Lowercase, NormalizerWrapper, Sequence};

use crate::config::TokenizerConfig;
use crate::files::contain;
use crate::format::{Format, unloadable};
use crate::guard::Controls;
use crate::stream::Detokenizer;
use crate::vocabulary::{Kind, Vocabulary};
use crate::word_piece::PlainWords;
use crate::{added, gguf, windows};

/// Tokens that end a turn in some family. Published configs often leave them out of their end tokens.
const TURN_ENDERS: [&str; 9] = [
    "<end_of_turn>",
    "<turn|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|END_OF_TURN_TOKEN|>",
    "<|return|>",
    "<|call|>",
];

/// A model's tokenizer. Clones share one copy.
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    encoder: tokenizers::Tokenizer,
    plain_words: Option<PlainWords>,
    vocabulary: Vocabulary,
    bos: Option<u32>,
    end_tokens: Vec<u32>,
    gives_token_types: bool,
    specials: OnceLock<Result<Controls>>,
}

impl Tokenizer {
    /// Loads the tokenizer in a GGUF file, or the first that a model's folder has of `tokenizer.json`, SentencePiece's
    /// `tokenizer.model` and Mistral's `tekken.json`.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model.as_ref(), false)
    }

    /// Like [`load`](Self::load), but the tokenizer first puts all text in lower case, apart from its added tokens.
    pub fn load_lowercasing(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model.as_ref(), true)
    }

    fn load_with(model: &Path, lowercases: bool) -> Result<Self> {
        let config = TokenizerConfig::load(model)?;
        let (path, mut encoder, declared) = if gguf::is_gguf(model) {
            (model.to_owned(), gguf::convert(model, &config)?, BTreeMap::new())
        } else {
            let mut declared = added::declared(model, &config)?;
            let (path, encoder) = Format::load(model, &config, &mut declared)?;
            (path, encoder, declared)
        };
        let complete = || {
            added::complete(&mut encoder, &declared, &config).map_err(|error| anyhow!(error))?;
            if lowercases {
                let steps =
                    [NormalizerWrapper::from(Lowercase)].into_iter().chain(encoder.get_normalizer().cloned());
                encoder
                    .with_normalizer(Some(Sequence::new(steps.collect())))
                    .map_err(|error| anyhow!(error))?;
            }
            Self::new(encoder, &config)
        };
        complete().with_context(|| unloadable(&path))
    }

    /// The spelling of the end token that a folder's tokenizer config names, if it has one.
    pub fn end_spelling(dir: &Path) -> Result<Option<String>> {
        Ok(TokenizerConfig::load(dir)?.token("eos_token").map(str::to_owned))
    }

    fn new(mut encoder: tokenizers::Tokenizer, config: &TokenizerConfig) -> Result<Self> {
        // Settings left over from training would cut or pad prompts without a word.
        encoder.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
        let named = |name| encoder.token_to_id(config.token(name)?);
        let added = |spelling| encoder.get_added_vocabulary().get_vocab().get(spelling).copied();

        let mut end_tokens: Vec<u32> = ["eos_token", "eot_token"].into_iter().filter_map(named).collect();
        end_tokens.extend(TURN_ENDERS.into_iter().filter_map(added));
        // `<|end|>` ends a turn for Phi, but only one message of several for gpt-oss.
        if added("<|channel|>").is_none() {
            end_tokens.extend(added("<|end|>"));
        }
        end_tokens.sort_unstable();
        end_tokens.dedup();

        let bos = named("bos_token");
        let gives_token_types = config.gives_token_types();
        let vocabulary = Vocabulary::new(&encoder)?;
        Ok(Self(Arc::new(Shared {
            plain_words: PlainWords::of(&encoder),
            encoder,
            vocabulary,
            bos,
            end_tokens,
            gives_token_types,
            specials: OnceLock::new(),
        })))
    }

    pub(crate) fn encoder(&self) -> &tokenizers::Tokenizer {
        &self.0.encoder
    }

    pub(crate) fn gives_token_types(&self) -> bool {
        self.0.gives_token_types
    }

    pub(crate) fn vocabulary(&self) -> &Vocabulary {
        &self.0.vocabulary
    }

    /// The finder of special tokens. It is slow to build and seldom needed, so it waits for its first use.
    pub(crate) fn specials(&self) -> Result<&Controls> {
        self.0.specials.get_or_init(|| Controls::new(self, "")).as_ref().map_err(|error| anyhow!("{error:#}"))
    }

    /// Where a dialect's markup spells special tokens, and their ids.
    pub fn special_spellings(&self, markup: &str) -> Vec<(Range<usize>, u32)> {
        self.specials().map(|specials| specials.find(markup)).unwrap_or_default()
    }

    /// Encodes text and adds nothing. This is the one for a rendered chat, which has its own BOS.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.run_encoder(text, false)
    }

    /// Encodes a raw prompt with the tokens that the tokenizer puts around it, usually a BOS.
    /// A prompt that spells that BOS itself does not get a second.
    pub fn encode_with_specials(&self, text: &str) -> Result<Vec<u32>> {
        let mut ids = self.run_encoder(text, true)?;
        let doubled = matches!(ids[..], [first, second, ..] if first == second && self.is_special(first));
        if doubled && self.run_encoder("", true)?.first() == ids.first() {
            ids.remove(0);
        }
        Ok(ids)
    }

    fn run_encoder(&self, text: &str, add_specials: bool) -> Result<Vec<u32>> {
        let encoder = &self.0.encoder;
        if text.len() <= windows::WINDOW_BYTES {
            celer_allowance::afford(text.len() * windows::LIBRARY_BYTES_PER_BYTE)?;
            let ids = match &self.0.plain_words {
                Some(words) if !add_specials => words.encode(encoder, text)?,
                _ => encoded(|| encoder.encode_fast(text, add_specials))?.get_ids().to_vec(),
            };
            celer_allowance::spend(size_of_val(&ids[..]))?;
            return Ok(ids);
        }
        let ids = self.encode_marked(text, None, &[])?;
        Ok(if add_specials { self.frame()?.around(&[&ids]).0 } else { ids })
    }

    /// The text of some tokens, without the special ones. Broken UTF-8 becomes U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut stream = Detokenizer::new(self);
        let text: String = ids.iter().map(|&id| stream.push(id)).collect();
        text + &stream.finish()
    }

    /// The bytes that a token stands for. There are none for an id that is only padding in the model.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.vocabulary.bytes(id)
    }

    /// The id of the token with this spelling in the vocabulary, such as `<|im_end|>`.
    pub fn token_id(&self, spelling: &str) -> Option<u32> {
        self.0.encoder.token_to_id(spelling)
    }

    /// Whether decoding leaves this token out.
    pub fn is_special(&self, id: u32) -> bool {
        self.0.vocabulary.kind(id) == Kind::Special
    }

    /// The tokens that are matched whole, by id and spelling.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        self.0.encoder.get_added_vocabulary().get_vocab().iter().map(|(text, &id)| (id, text.as_str()))
    }

    /// One more than the highest id. A model's logits may be wider.
    pub fn vocab_size(&self) -> usize {
        self.0.vocabulary.len()
    }

    /// The token that begins a text, if the tokenizer names one.
    pub fn bos(&self) -> Option<u32> {
        self.0.bos
    }

    /// The end tokens that the tokenizer knows of. Stop on these and on those of the model's configs.
    pub fn end_tokens(&self) -> &[u32] {
        &self.0.end_tokens
    }
}

pub(crate) fn encoded(encode: impl FnOnce() -> tokenizers::Result<Encoding>) -> Result<Encoding> {
    contain("the tokenizer", encode)?.map_err(|error| anyhow!("cannot tokenize the text: {error}"))
}
