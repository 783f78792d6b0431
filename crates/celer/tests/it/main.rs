//! The library, on the tiny reference checkpoints.

mod adapters;
mod chat;
mod device_sampling;
mod extension;
mod generate_all;
mod generation;
mod int8_cache;
mod invariance;
mod pictures;
mod real;
mod retrieval;

use std::path::{Path, PathBuf};

use celer::{Engine, LoadOptions, Reply, Settings};

fn oracle() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/oracle")
}

fn tiny(case: &str) -> PathBuf {
    oracle().join("tiny").join(case)
}

/// The CPU, whatever the machine has and its environment says.
fn options() -> LoadOptions {
    let mut options = LoadOptions::new(Settings::default());
    options.backend = Some("cpu".into());
    options.threads = Some(1);
    options
}

/// For the stand-in HIP runtime.
fn stand_in_options() -> LoadOptions {
    let kept = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let runtime = celer_hip_stand_in::Card::new("gfx1151").install(&kept.join("hip-stand-in")).unwrap();
    LoadOptions::new(Settings::from_pairs([("CELER_HIP_DIR", runtime.to_str().unwrap())]))
}

/// Tokens with no pattern. Two prompts of one `family` share all of the shorter.
fn prompt(family: u32, length: u32) -> Vec<u32> {
    (0..length).map(|at| 3 + (family * 101 + at * at * 7 + at * 13) % 251).collect()
}

fn ids(reply: &mut Reply) -> Vec<u32> {
    reply.filter_map(|piece| piece.unwrap().token).collect()
}

/// The logits of the first sequence.
fn logits(engine: &mut Engine, sequences: &[&[u32]], width: usize) -> Vec<Vec<f32>> {
    let mut rows = Vec::new();
    let scored = engine.score(sequences, width, |sequence, _, logits| {
        rows.extend((sequence == 0).then_some(logits));
        Ok(())
    });
    scored.unwrap();
    rows
}
