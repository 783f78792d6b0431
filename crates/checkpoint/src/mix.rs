//! The types that a GGUF file would give a model's matrices, for drawing synthetic weights in them.

use anyhow::{Context, Result};
use celer_core::{Declared, Format, Role};

/// One of llama.cpp's mixes, or one type for every matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mix {
    pub(crate) name: &'static str,
    usual: Format,
    /// Whether the head, and half of the value and down projections, are in Q6_K.
    is_medium: bool,
}

/// What a mix depends on, beside the weight itself.
#[derive(Clone, Copy)]
pub(crate) struct ModelShape {
    pub(crate) layers: usize,
    pub(crate) is_tied: bool,
}

impl Mix {
    pub(crate) fn named(name: &str) -> Result<Self> {
        let medium = [("Q4_K_M", Format::Q4_K), ("Q5_K_M", Format::Q5_K)];
        let shared = [("Q4_1", Format::Q4_1), ("Q5_1", Format::Q5_1), ("MXFP4", Format::MXFP4)];
        let all = medium.into_iter().chain(Format::GGML).chain(shared);
        let (name, usual) =
            all.clone().find(|(known, _)| known.eq_ignore_ascii_case(name)).with_context(|| {
                format!("the GGUF types are {}", Vec::from_iter(all.map(|(name, _)| name)).join(", "))
            })?;
        Ok(Self { name, usual, is_medium: medium.iter().any(|&(medium, _)| medium == name) })
    }

    /// A weight's format, unless it stays dense.
    pub(crate) fn format(self, declared: &Declared, model: ModelShape) -> Option<Format> {
        if declared.role != Role::Matrix {
            return None;
        }
        let is_favoured = self.is_medium && is_favoured(declared.origin.name(), model);
        let wanted = if is_favoured { Format::Q6_K } else { self.usual };
        let fits = |format: &Format| matches!(format, Format::Quantized(q) if declared.cols.is_multiple_of(q.section()));
        [wanted, for_narrow_rows(wanted)].into_iter().find(fits)
    }
}

fn is_favoured(name: &str, ModelShape { layers, is_tied }: ModelShape) -> bool {
    let Some(layer) = name.split('.').find_map(|part| part.parse::<usize>().ok()) else {
        return name.contains("lm_head") || is_tied;
    };
    // That is the first and the last eighth of the layers, and every third of those between.
    let has_more_bits = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
    has_more_bits && (name.contains("v_proj") || name.contains("down_proj"))
}

/// What stands in for a type where a row is not a whole number of super-blocks.
fn for_narrow_rows(format: Format) -> Format {
    match format {
        Format::Q2_K | Format::Q3_K => Format::Q4_0,
        Format::Q4_K => Format::Q5_0,
        Format::Q5_K => Format::Q5_1,
        Format::Q6_K => Format::Q8_0,
        _ => Format::IQ4_NL,
    }
}
