//! Which attention each layer has, and its RoPE. Published configs and those that transformers saves spell both
//! differently.

use celer_core::Config;
use celer_layers::{Result, Rotary, per_layer};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum LayerKind {
    Sliding,
    /// It also sees every earlier group of `period` tokens.
    Pooled {
        period: usize,
    },
    /// It also sees the groups that an indexer chooses.
    Indexed {
        period: usize,
    },
}

const SLIDING: &str = "sliding_attention";
const POOLED: &str = "heavily_compressed_attention";
const INDEXED: &str = "compressed_sparse_attention";

pub(crate) fn layer_kinds(config: &Config) -> Result<Vec<LayerKind>> {
    let rates = config.section("compress_rates")?;
    let period = |kind, older_key, usual| match &rates {
        _ if config.states(older_key) => config.count(older_key),
        Some(rates) => rates.count(kind),
        None => Ok(usual),
    };
    let kind =
        |name: String| match name.as_str() {
            SLIDING => Ok(LayerKind::Sliding),
            POOLED => Ok(LayerKind::Pooled { period: period(POOLED, "compress_rate_hca", 128)? }),
            INDEXED => Ok(LayerKind::Indexed { period: period(INDEXED, "compress_rate_csa", 4)? }),
            _ if config.states("layer_types") => Err(config
                .invalid("layer_types", format_args!("a list of `{SLIDING}`, `{POOLED}` and `{INDEXED}`"))),
            _ => Err(config.invalid("compress_ratios", "0, 4 or 128 for each layer")),
        };
    // This list goes on past the last layer, for the draft head.
    let ratios: Option<Vec<usize>> = config.optional("compress_ratios")?;
    let usual = |index: usize| match ratios.as_ref().map(|ratios| ratios.get(index)) {
        None if index > 2 && index % 2 == 1 => INDEXED,
        None | Some(Some(128)) => POOLED,
        Some(Some(4)) => INDEXED,
        Some(Some(0)) => SLIDING,
        Some(_) => "",
    };
    per_layer(config, "layer_types", |index| usual(index).to_owned())?.into_iter().map(kind).collect()
}

/// The RoPE of a kind of layer, for heads whose size is under `size_key`. It rotates their last elements.
pub(crate) fn rotary(config: &Config, kind: LayerKind, size_key: &str) -> Result<Rotary> {
    let is_sliding = kind == LayerKind::Sliding;
    let (label, theta_key) =
        if is_sliding { ("main", "rope_theta") } else { ("compress", "compress_rope_theta") };
    let theta = config.positive(theta_key)?;
    let section = match config.section("rope_scaling")?.or(config.section("rope_parameters")?) {
        Some(both) if both.states("main") && both.states("compress") => both.section(label)?,
        // A published section is for the pooling layers, and its YaRN leaves the values' magnitude alone.
        Some(flat) if !is_sliding => {
            let magnitude = flat.maybe("attention_factor", Config::positive)?.unwrap_or(1.0);
            Some(flat.with("rope_theta", theta).with("attention_factor", magnitude))
        }
        _ => None,
    };
    let head_dim = config.count("head_dim")?;
    let rotated =
        config.maybe("qk_rope_head_dim", Config::count)?.map_or(0.125, |dim| dim as f64 / head_dim as f64);
    let share = config.optional("partial_rotary_factor")?.unwrap_or(rotated);
    let mut rotary =
        Rotary::of_section(&config.with("partial_rotary_factor", share), section, head_dim, theta_key)?;

    let (size, rotated) = (config.count(size_key)?, 2 * rotary.rope.frequencies.len());
    let too_small =
        || config.invalid(size_key, format_args!("at least the {rotated} values that RoPE rotates"));
    rotary.rope.start = size.checked_sub(rotated).ok_or_else(too_small)?;
    rotary.rope.interleaved = true;
    Ok(rotary.for_heads_of(size))
}
