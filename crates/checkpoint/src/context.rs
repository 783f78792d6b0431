//! The longest sequence that a config allows.

use anyhow::Result;
use celer_core::Config;

const ORIGINAL: &str = "original_max_position_embeddings";

/// Users turn [YaRN](https://arxiv.org/abs/2309.00071) on by adding a section to the config, and leave
/// `max_position_embeddings` as it was. That may be the original context, or a little more, as Qwen3's 40,960
/// is.
pub(crate) fn context(config: &Config) -> Result<usize> {
    let stated = config.length("max_position_embeddings")?;
    let Some(yarn) = yarn_section(config)? else { return Ok(stated) };
    let Some(factor) = yarn.maybe("factor", Config::positive)? else { return Ok(stated) };
    // This is the order in which the RoPE frequencies look for it.
    let original = match [config, &yarn].into_iter().find(|section| section.states(ORIGINAL)) {
        Some(section) => section.length(ORIGINAL)?,
        None => stated,
    };
    let stretched = (f64::from(factor) * original as f64).min(f64::from(i32::MAX));
    Ok(stated.max(stretched as usize))
}

/// The RoPE section of the layers that see the whole sequence, if it asks for YaRN.
fn yarn_section(config: &Config) -> Result<Option<Config>> {
    let Some(rope) = config.section("rope_scaling")?.or(config.section("rope_parameters")?) else {
        return Ok(None);
    };
    let rope = rope.section("full_attention")?.unwrap_or(rope);
    let kind = rope.optional::<String>(if rope.states("rope_type") { "rope_type" } else { "type" })?;
    // Early Phi-3 checkpoints say `yarn` for longrope.
    let is_yarn = kind.as_deref() == Some("yarn") && !rope.states("long_factor");
    Ok(if is_yarn { Some(rope) } else { None })
}
