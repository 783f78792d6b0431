//! Other servers' fields that would change a reply. Their clients often send them switched off, which is fine.

use serde_json::{Value, json};

use crate::error::Result;
use crate::field::Field;

const SAMPLERS: &str = "use temperature, top_k, top_p and min_p";

pub(super) fn refuse(body: &Field, has_template: bool) -> Result<()> {
    let fields: [(&str, Value, &str); 25] = [
        // llama-server's.
        ("typical_p", json!([1]), SAMPLERS),
        ("dynatemp_range", json!([0]), SAMPLERS),
        ("mirostat", json!([0]), SAMPLERS),
        ("dry_multiplier", json!([0]), SAMPLERS),
        ("xtc_probability", json!([0]), SAMPLERS),
        ("top_n_sigma", json!([-1, 0]), SAMPLERS),
        ("lora", json!([[]]), "start the server with --adapter"),
        ("reasoning_format", json!(["auto", "deepseek"]), "reasoning always comes apart from the answer"),
        // vLLM's.
        ("use_beam_search", json!([false]), SAMPLERS),
        ("length_penalty", json!([1]), SAMPLERS),
        ("logits_processors", json!([[]]), SAMPLERS),
        ("repetition_detection", json!([]), "set a token limit"),
        ("bad_words", json!([[]]), "ban tokens with `logit_bias`"),
        ("allowed_token_ids", json!([]), "use `logit_bias` or `structured_outputs.choice`"),
        ("truncate_prompt_tokens", json!([]), "shorten the prompt instead"),
        ("add_special_tokens", json!([!has_template]), "send token ids to /v1/completions"),
        ("chat_template", json!([]), "the model's own template is used"),
        ("documents", json!([[]]), "give them in `chat_template_kwargs`"),
        ("include_reasoning", json!([true]), "reasoning always comes apart from the answer"),
        ("prompt_embeds", json!([]), "send text or token ids"),
        ("return_token_ids", json!([false]), "/completion has `return_tokens`"),
        ("return_tokens_as_token_ids", json!([false]), "/completion has `return_tokens`"),
        ("structural_tag", json!([]), "use `tools` with `strict`"),
        // SGLang's.
        ("stop_regex", json!([[]]), "use `stop`"),
        ("custom_logit_processor", json!([]), SAMPLERS),
    ];
    for (name, harmless, advice) in fields {
        body.get(name).unsupported(harmless.as_array().map_or(&[], Vec::as_slice), advice)?;
    }
    Ok(())
}
