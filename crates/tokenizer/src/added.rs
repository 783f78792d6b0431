//! The tokens that a checkpoint adds to its tokenizer in side files.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use tokenizers::AddedToken;

use crate::config::{TokenizerConfig, spelling};
use crate::files::read_object;

/// The added tokens by id, from the config or else from the older `added_tokens.json`.
pub(crate) fn declared(dir: &Path, config: &TokenizerConfig) -> Result<BTreeMap<u32, AddedToken>> {
    let mut tokens = BTreeMap::new();
    if let Some(entries) = config.get("added_tokens_decoder").and_then(Value::as_object) {
        for (id, entry) in entries {
            let (id, content) = id.parse().ok().zip(spelling(entry)).with_context(|| {
                format!("tokenizer_config.json: added_tokens_decoder[{id:?}] is not a token under its id")
            })?;
            let flag = |name| entry.get(name).and_then(Value::as_bool);
            let special = flag("special").unwrap_or(false);
            let token = AddedToken::from(content, special)
                .single_word(flag("single_word").unwrap_or(false))
                .lstrip(flag("lstrip").unwrap_or(false))
                .rstrip(flag("rstrip").unwrap_or(false))
                .normalized(flag("normalized").unwrap_or(!special));
            tokens.insert(id, token);
        }
        return Ok(tokens);
    }
    let special: HashSet<&str> = config.special_tokens().collect();
    for (content, id) in read_object(&dir.join("added_tokens.json"))? {
        let id = id.as_u64().and_then(|id| u32::try_from(id).ok());
        let id = id.with_context(|| format!("added_tokens.json: the id of {content:?} is not a token id"))?;
        tokens.insert(id, AddedToken::from(&content, special.contains(content.as_str())));
    }
    Ok(tokens)
}

/// Adds the declared and special tokens that the tokenizer does not match whole yet.
pub(crate) fn complete(
    tokenizer: &mut tokenizers::Tokenizer,
    declared: &BTreeMap<u32, AddedToken>,
    config: &TokenizerConfig,
) -> tokenizers::Result<()> {
    let is_added = |tokenizer: &tokenizers::Tokenizer, content: &str| {
        tokenizer.get_added_vocabulary().get_vocab().contains_key(content)
    };
    let missing: Vec<_> = declared.iter().filter(|(_, token)| !is_added(tokenizer, &token.content)).collect();
    if !missing.is_empty() {
        let mut next = tokenizer.get_vocab_size(true) as u32;
        let mut tokens = Vec::new();
        let mut unused = 0u32;
        for (&id, token) in missing {
            if tokenizer.token_to_id(&token.content).is_none() {
                // Its id is taken: the side file is stale, and the tokenizer's own spelling stands.
                if id < next {
                    continue;
                }
                // The library numbers new tokens in order, so a gap would shift every id after it.
                unused = unused.saturating_add(id - next);
                if unused > MAX_UNUSED {
                    return Err(
                        format!("the id {id} of {:?} is far past the vocabulary", token.content).into()
                    );
                }
                tokens.extend((next..id).map(|gap| AddedToken::from(format!("<|unused_id_{gap}|>"), true)));
                next = id + 1;
            }
            tokens.push(token.clone());
        }
        tokenizer.add_tokens(tokens)?;
    }
    // A special token with no id stays text, since the model has no embedding for it.
    let special: Vec<_> = config
        .special_tokens()
        .filter(|content| !is_added(tokenizer, content) && tokenizer.token_to_id(content).is_some())
        .map(|content| AddedToken::from(content, true))
        .collect();
    if !special.is_empty() {
        tokenizer.add_special_tokens(special)?;
    }
    Ok(())
}

/// The most unused ids that may lie between the added tokens, in all.
const MAX_UNUSED: u32 = 1 << 14;
