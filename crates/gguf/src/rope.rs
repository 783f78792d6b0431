//! RoPE: its settings, and the order of the values that it rotates.

use anyhow::Result;
use serde_json::{Value, json};

use crate::model::Model;
use crate::tensors::Tensors;

pub(crate) const USUAL_THETA: f32 = 10_000.0;
const ORIGINAL_CONTEXT: (&str, &str) =
    ("original_max_position_embeddings", "rope.scaling.original_context_length");

/// The config's `rope_parameters`. The tensors that hold some of them are taken out of the model.
pub(crate) fn parameters(model: &mut Model, head_dim: usize) -> Result<Value> {
    let keys = model.keys;
    let mut rope = json!({"rope_type": "default", "rope_theta": USUAL_THETA, "partial_rotary_factor": 1.0});
    keys.copy(&mut rope, &[("rope_theta", "rope.freq_base")])?;
    if let Some(rotated) = keys.optional_count("rope.dimension_count")? {
        rope["partial_rotary_factor"] = share(rotated, head_dim).into();
    }
    if let Some(sections) = keys.optional::<Vec<usize>>("rope.dimension_sections")? {
        rope["mrope_section"] = sections.into_iter().take(3).collect();
    }
    if keys.optional::<f32>("attention.temperature_scale")?.is_some_and(|beta| beta != 0.0) {
        keys.copy(&mut rope, &[("llama_4_scaling_beta", "attention.temperature_scale"), ORIGINAL_CONTEXT])?;
    }
    scaling(model, &mut rope)?;
    Ok(rope)
}

/// The least share of `whole` that does not round down to less than `part`.
pub(crate) fn share(part: usize, whole: usize) -> f64 {
    let nearest = part as f64 / whole as f64;
    if nearest * (whole as f64) < part as f64 { nearest.next_up() } else { nearest }
}

fn scaling(model: &mut Model, rope: &mut Value) -> Result<()> {
    const TYPE: &str = "rope.scaling.type";
    let keys = model.keys;
    let mut table = |name| model.tensors.remove(name).first().map(|table| table.setting()).transpose();
    if let (Some(long), Some(short)) = (table("rope_factors_long")?, table("rope_factors_short")?) {
        (rope["rope_type"], rope["long_factor"], rope["short_factor"]) =
            ("longrope".into(), long.into(), short.into());
        return keys.copy(rope, &[ORIGINAL_CONTEXT, ("attention_factor", "rope.scaling.attn_factor")]);
    }
    // Of Llama 3's scaling, only a divisor for each frequency is left. That is LongRoPE with one list for all lengths.
    if let Some(divisors) = table("rope_freqs")?.map(Value::from) {
        (rope["rope_type"], rope["attention_factor"]) = ("longrope".into(), 1.0.into());
        (rope["long_factor"], rope["short_factor"]) = (divisors.clone(), divisors);
        return keys.copy(rope, &[(ORIGINAL_CONTEXT.0, "context_length"), ORIGINAL_CONTEXT]);
    }
    // A factor of zero is how llama.cpp spells none.
    let factor = keys.optional::<f32>("rope.scaling.factor")?.or(keys.optional("rope.scale_linear")?);
    let Some(factor) = factor.filter(|&factor| factor != 0.0) else { return Ok(()) };
    match keys.optional::<String>(TYPE)?.as_deref() {
        Some("none") => Ok(()),
        None | Some("linear") => {
            (rope["rope_type"], rope["factor"]) = ("linear".into(), factor.into());
            Ok(())
        }
        Some("yarn") => {
            rope["factor"] = factor.into();
            yarn(model, rope)
        }
        Some(other) => Err(keys.invalid(TYPE, &format!("none, linear or yarn, not {other:?}"))),
    }
}

/// YaRN's settings, apart from its factor.
pub(crate) fn yarn(model: &Model, rope: &mut Value) -> Result<()> {
    rope["rope_type"] = "yarn".into();
    let keys = [
        ORIGINAL_CONTEXT,
        ("attention_factor", "rope.scaling.yarn_attn_factor"),
        ("beta_fast", "rope.scaling.yarn_beta_fast"),
        ("beta_slow", "rope.scaling.yarn_beta_slow"),
        ("truncate", "rope.scaling.yarn_truncate"),
    ];
    model.keys.copy(rope, &keys)
}

/// Some converters reorder the rows of each query and key head, so that llama.cpp can rotate neighbours. Rows `i` and
/// `i + head_dim / 2` became `2i` and `2i + 1`.
pub(crate) fn restore_halves(tensors: &mut Tensors, head_dim: usize) -> Result<()> {
    let half = head_dim / 2;
    tensors.rewrite(&["attn_q", "attn_k"], |tensor| {
        tensor.expect(half > 0 && head_dim.is_multiple_of(2) && tensor.height().is_multiple_of(head_dim))?;
        Ok(tensor
            .with_rows_from(move |row| row / head_dim * head_dim + row % half * 2 + row % head_dim / half))
    })
}
