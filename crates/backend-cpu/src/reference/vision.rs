//! Pixels, the merging of patches, and the feature store.

use anyhow::Result;
use celer_core::Call;
use celer_core::ops::{self, MergeRows, Merging, Normalization, Splice};

use super::NAME;
use crate::{Kernel, Loader, provide};

provide!(ops::UNPACK_PIXELS, NAME, unpack_pixels);
provide!(ops::MERGE_ROWS, NAME, merge_rows);
provide!(ops::STORE_FEATURES, NAME, store_features);
provide!(ops::SPLICE_FEATURES, NAME, splice_features);

fn unpack_pixels(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let Normalization { mean, deviation } = call.node.expect(ops::UNPACK_PIXELS)?.normalization;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            let bytes = inputs[0].indices(row).iter().flat_map(|word| word.to_le_bytes());
            for ((out, byte), channel) in out.iter_mut().zip(bytes).zip((0..3).cycle()) {
                *out = (f32::from(byte) - mean[channel]) / deviation[channel];
            }
        });
    }))
}

fn merge_rows(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let MergeRows { group, merging } = *call.node.expect(ops::MERGE_ROWS)?;
    Ok(Box::new(move |step, inputs, outputs| {
        step.each_row(&mut outputs[0], |row, out| {
            out.fill(0.0);
            for member in 0..group {
                let x = inputs[0].row(row * group + member);
                for (col, &value) in x.iter().enumerate() {
                    match merging {
                        Merging::SideBySide => out[member * x.len() + col] = value,
                        Merging::Interleaved => out[col * group + member] = value,
                        Merging::Mean => out[col] += value / group as f32,
                    }
                }
            }
        });
    }))
}

fn store_features(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let level = *call.node.expect(ops::STORE_FEATURES)?;
    let group = call.inputs[0].rows.group().unwrap_or(1);
    Ok(Box::new(move |step, inputs, _| {
        for row in 0..inputs[0].rows() {
            if let Some(stored) = step.rows[row * group].place.feature_row {
                step.features[level].row(stored as usize).copy_from_slice(inputs[0].row(row));
            }
        }
    }))
}

fn splice_features(_: &mut Loader, call: &Call) -> Result<Kernel> {
    let Splice { level, adds } = *call.node.expect(ops::SPLICE_FEATURES)?;
    Ok(Box::new(move |step, inputs, outputs| {
        for row in 0..inputs[0].rows() {
            let out = outputs[0].row(row);
            out.copy_from_slice(inputs[0].row(row));
            let Some(stored) = step.rows[row].place.feature_row else { continue };
            for (out, feature) in out.iter_mut().zip(step.features[level].row(stored as usize)) {
                *out = if adds { *out + *feature } else { *feature };
            }
        }
    }))
}
