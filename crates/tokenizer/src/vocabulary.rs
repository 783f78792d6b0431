//! The bytes that each token stands for, worked out once from the tokenizer's decoder.

use anyhow::{Result, bail, ensure};
use serde_json::Value;
use tokenizers::Model;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

/// Far above any published vocabulary; it keeps one absurd id from sizing the table.
pub(crate) const MAX_TOKENS: usize = 1 << 22;

/// How a token came to be in the vocabulary.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Learned,
    /// Matched whole, before the model splits the text.
    Added,
    /// Added, and left out of decoded text.
    Special,
}

pub(crate) struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `t` is `bytes[bounds[t]..bounds[t + 1]]`.
    bounds: Vec<usize>,
    kinds: Vec<Kind>,
    /// Encoding puts a space before the text, which decoding takes off again.
    pub(crate) strips_first_space: bool,
}

impl Vocabulary {
    pub(crate) fn new(tokenizer: &tokenizers::Tokenizer) -> Result<Self> {
        let mut decoder = Decoder::default();
        decoder.add(&serde_json::to_value(tokenizer.get_decoder())?)?;
        let learned = tokenizer.get_model().get_vocab();
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let size = learned.values().chain(added.keys()).max().map_or(0, |&id| id as usize + 1);
        ensure!((1..=MAX_TOKENS).contains(&size), "it has {size} token ids; 1 to {MAX_TOKENS} are supported");

        let mut tokens = vec![("", Kind::Learned); size];
        for (spelling, &id) in &learned {
            tokens[id as usize].0 = spelling;
        }
        for (&id, token) in added {
            tokens[id as usize] = (&token.content, if token.special { Kind::Special } else { Kind::Added });
        }
        let mut bytes = Vec::new();
        let mut bounds = vec![0];
        for &(spelling, kind) in &tokens {
            decoder.decode(spelling, kind, &mut bytes);
            bounds.push(bytes.len());
        }
        let kinds = tokens.iter().map(|&(_, kind)| kind).collect();
        Ok(Self { bytes, bounds, kinds, strips_first_space: decoder.strips_first_space })
    }

    pub(crate) fn len(&self) -> usize {
        self.kinds.len()
    }

    pub(crate) fn bytes(&self, id: u32) -> &[u8] {
        match self.bounds.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub(crate) fn kind(&self, id: u32) -> Kind {
        self.kinds.get(id as usize).copied().unwrap_or(Kind::Learned)
    }
}

/// The steps of a `tokenizer.json` decoder, reduced to what they do to a single token.
#[derive(Default)]
struct Decoder {
    byte_level: bool,
    byte_fallback: bool,
    space_before_each: bool,
    /// A token that starts with this goes on the word before it, and so has no space.
    continuation: Option<String>,
    replacements: Vec<(String, String)>,
    strips_first_space: bool,
}

impl Decoder {
    fn add(&mut self, step: &Value) -> Result<()> {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        match step["type"].as_str() {
            None => {
                self.space_before_each = true;
                self.strips_first_space = true;
            }
            Some("WordPiece") => {
                self.add(&Value::Null)?;
                self.continuation = Some(text(&step["prefix"]));
            }
            Some("Sequence") => {
                step["decoders"].as_array().into_iter().flatten().try_for_each(|step| self.add(step))?;
            }
            Some("ByteLevel") => self.byte_level = true,
            Some("ByteFallback") => self.byte_fallback = true,
            Some("Fuse") => {}
            Some("Replace") if step["pattern"]["String"].is_string() => {
                self.replacements.push((text(&step["pattern"]["String"]), text(&step["content"])));
            }
            Some("Metaspace") => {
                self.replacements.push((text(&step["replacement"]), " ".into()));
                self.strips_first_space = step["prepend_scheme"] != "never";
            }
            Some("Strip") if step["content"] == " " && step["stop"] == 0 => {
                self.strips_first_space = step["start"] != 0;
            }
            Some(_) => {
                bail!("its decoder {step} is not supported; byte-level, SentencePiece and WordPiece ones are")
            }
        }
        // A chain of replacements that lengthen would double a token at each link.
        let shortens = self.replacements.last().is_none_or(|(from, to)| to.len() <= from.len());
        ensure!(shortens, "its decoder {step} lengthens tokens, which is not supported");
        Ok(())
    }

    fn decode(&self, spelling: &str, kind: Kind, out: &mut Vec<u8>) {
        let continued = self.continuation.as_ref().and_then(|prefix| spelling.strip_prefix(prefix));
        if self.space_before_each && continued.is_none() {
            out.push(b' ');
        }
        let spelling = continued.unwrap_or(spelling);
        if self.byte_fallback
            && let Some(byte) = fallback_byte(spelling)
        {
            out.push(byte);
        } else if self.byte_level && kind == Kind::Learned && spelling.chars().all(|c| byte_of(c).is_some()) {
            out.extend(spelling.chars().filter_map(byte_of));
        } else {
            let replace = |text: String, (from, to): &(String, String)| text.replace(from, to);
            out.extend(self.replacements.iter().fold(spelling.to_owned(), replace).as_bytes());
        }
    }
}

/// The byte of a SentencePiece token like `<0xE2>`.
fn fallback_byte(spelling: &str) -> Option<u8> {
    let hex = spelling.strip_prefix("<0x")?.strip_suffix('>').filter(|hex| hex.len() == 2)?;
    u8::from_str_radix(hex, 16).ok()
}

/// The letter that stands for each byte in a byte-level vocabulary.
pub(crate) fn byte_letters() -> [char; 256] {
    let mut letters = ['\0'; 256];
    for letter in ByteLevel::alphabet() {
        if let Some(byte) = byte_of(letter) {
            letters[usize::from(byte)] = letter;
        }
    }
    letters
}

/// GPT-2's alphabet: printable bytes stand for themselves, and the others follow in order from U+0100.
fn byte_of(c: char) -> Option<u8> {
    let byte = match u32::from(c) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7F,
        0x143 => 0xAD,
        _ => return None,
    };
    Some(byte as u8)
}
