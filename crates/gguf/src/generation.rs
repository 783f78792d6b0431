//! What `generation_config.json` would hold.

use anyhow::Result;
use celer_gguf_file::Metadata;
use serde_json::{Value, json};

use crate::TOKENS;
use crate::keys::Keys;

/// A file names one end token, where the model's own files may list several. So the control tokens with these
/// spellings end a reply too, as they do in llama.cpp. The tokenizer knows those that end a turn.
const END_SPELLINGS: [&str; 8] = [
    "</s>",
    "<EOT>",
    "<end_of_utterance>",
    "<eos>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
];
/// The `token_type` of a control token.
const CONTROL: f32 = 3.0;

pub(crate) fn config(metadata: &Metadata) -> Result<Value> {
    let mut config = json!({"eos_token_id": end_tokens(metadata)?});
    Keys { metadata, prefix: "tokenizer.ggml" }
        .copy(&mut config, &[("suppress_tokens", "suppress_tokens")])?;
    let sampling = [
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
        ("temperature", "temp"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
    ];
    Keys { metadata, prefix: "general.sampling" }.copy(&mut config, &sampling)?;
    Ok(config)
}

fn end_tokens(metadata: &Metadata) -> Result<Vec<u32>> {
    let keys = Keys { metadata, prefix: "tokenizer.ggml" };
    let mut ids: Vec<u32> = keys.optional("eos_token_ids")?.unwrap_or_default();
    for key in ["eos_token_id", "eot_token_id", "eom_token_id"] {
        ids.extend(keys.optional::<u32>(key)?);
    }
    if !metadata.has(TOKENS) {
        return Ok(ids);
    }
    let tokens = metadata.texts(TOKENS)?;
    let types = metadata.numbers("tokenizer.ggml.token_type", tokens.iter().count())?.unwrap_or_default();
    for (id, (token, kind)) in (0..).zip(tokens.iter().zip(types)) {
        ids.extend((kind == CONTROL && END_SPELLINGS.contains(&&*token)).then_some(id));
    }
    Ok(ids)
}
