//! Builds a tokenizer from a SentencePiece `tokenizer.model`, so that it gives transformers' ids.
//!
//! transformers has two recipes. Its Llama and Gemma classes take only the pieces from the file and fix
//! everything else; any other class follows the file's own settings.

use std::collections::{BTreeMap, HashMap, HashSet};

use serde_json::{Value, json};
use tokenizers::normalizers::Precompiled;
use tokenizers::{AddedToken, Result, Tokenizer};

use crate::config::TokenizerConfig;
use crate::proto::{Model, ModelType, PieceKind};
use crate::recipe::{Framing, MAX_PIECE_BYTES, Merge, splits};

/// Families for which transformers overrules a config that names the Llama class.
const NOT_LLAMA: [&str; 8] =
    ["mistral", "mixtral", "phi3", "phimoe", "granite", "granitemoe", "qwen2", "iquestcoder"];

/// Also brings `declared` in line with the model, ready to be added to the result.
pub(crate) fn convert(
    bytes: &[u8],
    family: &str,
    config: &TokenizerConfig,
    declared: &mut BTreeMap<u32, AddedToken>,
) -> Result<Tokenizer> {
    let model =
        Model::parse(bytes).ok_or("it is cut short or not a SentencePiece model; use a tokenizer.json")?;
    check_pieces(&model)?;
    let flag = |name| config.get(name).and_then(Value::as_bool);
    let is_gemma =
        config.class() == "GemmaTokenizer" || (config.class().is_empty() && family.starts_with("gemma"));
    let is_llama = config.class() == "LlamaTokenizer" && !NOT_LLAMA.contains(&family);
    let fixed = is_gemma || is_llama;

    let mut json = if fixed {
        let prefix = match (is_llama && flag("add_prefix_space") != Some(false), flag("legacy")) {
            (false, _) => "never",
            (true, Some(true)) => "always",
            (true, _) => "first",
        };
        let unknown = if is_gemma { config.token("unk_token") } else { None };
        fixed_recipe(&model, prefix, unknown)
    } else {
        // Otherwise the space before the text would become part of each token's spelling.
        declared.values_mut().for_each(|token| token.normalized &= !model.normalizer.add_dummy_prefix());
        own_recipe(&model, declared, flag("legacy").unwrap_or(true))?
    };
    // A config's own list of special tokens takes the place of the model's.
    let unlisted = config.token_lists().next().is_none();
    for (id, piece) in (0..).zip(&model.pieces) {
        if unlisted
            && (piece.kind() == PieceKind::Control || (fixed && piece.kind() == PieceKind::UserDefined))
        {
            declared.entry(id).or_insert_with(|| {
                AddedToken::from(&piece.text, piece.kind() == PieceKind::Control).normalized(false)
            });
        }
    }

    let marker = |wanted, name| {
        if flag(wanted) != Some(true) {
            return None;
        }
        let token = config.token(name)?;
        let added = declared.iter().find(|(_, added)| added.content == token).map(|(&id, _)| id as usize);
        Some((token, added.or_else(|| model.pieces.iter().position(|piece| piece.text == token))?))
    };
    let (before, after) = (marker("add_bos_token", "bos_token"), marker("add_eos_token", "eos_token"));
    json["post_processor"] = Framing { before, after, between: None }.post_processor();
    json.to_string().parse()
}

/// A model by its own settings alone. In the `legacy` way, a space is put after each added token too.
pub(crate) fn plain_recipe(model: &Model, legacy: bool) -> Result<Value> {
    check_pieces(model)?;
    own_recipe(model, &BTreeMap::new(), legacy)
}

fn check_pieces(model: &Model) -> Result<()> {
    if model.pieces.iter().any(|piece| piece.text.len() > MAX_PIECE_BYTES) {
        return Err(format!("one of its pieces is over the limit of {MAX_PIECE_BYTES} bytes").into());
    }
    Ok(())
}

fn fixed_recipe(model: &Model, prefix: &str, unknown: Option<&str>) -> Value {
    let names: Vec<&str> = model.pieces.iter().map(|piece| piece.text.as_str()).collect();
    let mut merges = splits(&names, |_| true);
    merges.sort_by_key(|merge| (merge.id, merge.left.len()));
    json!({
        "pre_tokenizer": metaspace(prefix),
        "model": bpe(&names, &merges, unknown, true, false),
        "decoder": decoder(true, prefix != "never"),
    })
}

fn own_recipe(model: &Model, declared: &BTreeMap<u32, AddedToken>, legacy: bool) -> Result<Value> {
    let pieces = &model.pieces;
    // A config may give a placeholder piece its real name.
    let taken: HashSet<&str> = pieces.iter().map(|piece| piece.text.as_str()).collect();
    let renamed =
        |id| declared.get(&id).map(|token| token.content.as_str()).filter(|name| !taken.contains(name));
    let names: Vec<&str> = (0..).zip(pieces).map(|(id, piece)| renamed(id).unwrap_or(&piece.text)).collect();
    let unknown = pieces.iter().position(|piece| piece.kind() == PieceKind::Unknown);
    let mut whole: Vec<&str> = (0..names.len())
        .filter(|&id| pieces[id].kind() == PieceKind::UserDefined)
        .map(|id| names[id])
        .collect();
    whole.sort_by_key(|piece| std::cmp::Reverse(piece.len()));

    let replace =
        |pattern, content| json!({"type": "Replace", "pattern": {"Regex": pattern}, "content": content});
    let mut normalizers = Vec::from_iter(character_map(&model.normalizer.precompiled_charsmap)?);
    let mut splitters = Vec::new();
    if model.normalizer.remove_extra_whitespaces() {
        normalizers.extend([replace(r"\A +| +\z", ""), replace(" {2,}", " ")]);
    }
    if model.normalizer.escape_whitespaces() {
        normalizers.push(replace(" ", "▁"));
    }
    if model.normalizer.add_dummy_prefix() {
        // SentencePiece adds its space even before another, and `Metaspace` does not.
        if legacy {
            normalizers.push(replace(r"\A▁", "▁▁"));
        }
        splitters.push(metaspace(if legacy { "always" } else { "first" }));
    }
    if !whole.is_empty() {
        let escape = |c: char| if c.is_ascii() { format!(r"\x{:02x}", c as u8) } else { c.to_string() };
        let options: Vec<String> = whole.iter().map(|piece| piece.chars().map(escape).collect()).collect();
        let pattern = json!({"Regex": options.join("|")});
        splitters.push(json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false}));
    }

    let encoder = if model.trainer.model_type() == ModelType::Unigram {
        let vocab: Vec<_> = names.iter().zip(pieces).map(|(name, piece)| (name, piece.score)).collect();
        json!({"type": "Unigram", "vocab": vocab, "unk_id": unknown, "byte_fallback": model.trainer.byte_fallback})
    } else {
        let mut merges = splits(&names, |id| pieces[id].kind() == PieceKind::Normal);
        // Adding zero makes -0.0 equal to 0.0.
        let score = |merge: &Merge| pieces[merge.id].score + 0.0;
        merges.sort_by(|a, b| score(b).total_cmp(&score(a)).then(a.cmp(b)));
        bpe(&names, &merges, unknown.map(|id| names[id]), model.trainer.byte_fallback, !whole.is_empty())
    };
    Ok(json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "model": encoder,
        "decoder": decoder(model.trainer.byte_fallback, model.normalizer.add_dummy_prefix()),
    }))
}

fn bpe(
    names: &[&str],
    merges: &[Merge],
    unknown: Option<&str>,
    byte_fallback: bool,
    keep_whole: bool,
) -> Value {
    json!({
        "type": "BPE",
        "vocab": names.iter().zip(0..).collect::<HashMap<_, u32>>(),
        "merges": merges.iter().map(|merge| [merge.left, merge.right]).collect::<Vec<_>>(),
        "unk_token": unknown,
        "fuse_unk": true,
        "byte_fallback": byte_fallback,
        "ignore_merges": keep_whole,
    })
}

fn metaspace(prefix: &str) -> Value {
    json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": prefix, "split": false})
}

pub(crate) fn decoder(byte_fallback: bool, strip_space: bool) -> Value {
    let mut steps = vec![json!({"type": "Replace", "pattern": {"String": "▁"}, "content": " "})];
    if byte_fallback {
        steps.push(json!({"type": "ByteFallback"}));
    }
    if strip_space {
        steps.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({"type": "Sequence", "decoders": steps})
}

/// The normalizer that a character map stands for, unless it is empty.
pub(crate) fn character_map(map: &[u8]) -> Result<Option<Value>> {
    if map.is_empty() {
        return Ok(None);
    }
    check_charsmap(map).ok_or("its character map is damaged")?;
    Ok(Some(serde_json::to_value(Precompiled::from(map)?)?))
}

/// The map is a trie, in blocks of 256 units, and then the texts that its leaves point into. The library follows its
/// links unchecked. The trie's layout is that of <https://github.com/s-yata/darts-clone>.
fn check_charsmap(map: &[u8]) -> Option<()> {
    const IS_VALUE: usize = 1 << 31;
    const HAS_LEAF: usize = 1 << 8;
    const IS_FAR: usize = 1 << 9;
    const OFFSET_SHIFT: u32 = 10;
    const BLOCK_UNITS: usize = 256;
    let (size, rest) = map.split_first_chunk()?;
    let (trie, texts) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
    let units = Vec::from_iter(trie.as_chunks().0.iter().map(|&unit| u32::from_le_bytes(unit) as usize));
    if trie.is_empty() || !trie.len().is_multiple_of(BLOCK_UNITS * size_of::<u32>()) {
        return None;
    }
    let texts = str::from_utf8(texts).ok()?;
    for (at, &unit) in units.iter().enumerate().filter(|&(at, unit)| at == 0 || unit & IS_VALUE == 0) {
        // A far child's offset counts whole blocks.
        let offset = (unit >> OFFSET_SHIFT) * if unit & IS_FAR != 0 { BLOCK_UNITS } else { 1 };
        let first_child = units.get(at ^ offset)?;
        if unit & HAS_LEAF != 0 {
            texts.get(first_child & !IS_VALUE..)?;
        }
    }
    Some(())
}
