//! The longest sequence that a config allows.

use anyhow::Result;
use celer_core::Config;

const ORIGINAL: &str = "original_max_position_embeddings";

/// Users turn YaRN on by adding a section to the config, and leave `max_position_embeddings` as it was. That
/// may be the original context, or a little more, as Qwen3's 40,960 is.
pub(crate) fn context(config: &Config) -> Result<usize> {
    let stated = config.length("max_position_embeddings")?;
    let Some(yarn) = yarn_section(config)? else { return Ok(stated) };
    let Some(factor) = yarn.maybe("factor", Config::positive)? else { return Ok(stated) };
    // In the order in which the RoPE frequencies look for it.
    let holder = [config, &yarn].into_iter().find(|holder| holder.states(ORIGINAL));
    let original = holder.map_or(Ok(stated), |holder| holder.length(ORIGINAL))?;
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
    Ok((kind.as_deref() == Some("yarn") && !rope.states("long_factor")).then_some(rope))
}
