//! How far one trace is from another.

use std::collections::HashMap;
use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::formats::Logits;
use crate::formats::trace::{self, Row};
use crate::output::bad_usage;

/// How many of a dump's best tokens are compared.
const TOP_K: usize = 8;

pub(super) fn run(reference: &Path, candidate: &Path, decided_gap: f32) -> Result<()> {
    let reference = read(reference)?;
    let candidate = read(candidate)?;
    if !reference.iter().map(|row| row.target).eq(candidate.iter().map(|row| row.target)) {
        return Err(bad_usage(format!(
            "the traces ({} and {} rows) are of different tokens; trace the same text",
            reference.len(),
            candidate.len()
        )));
    }
    let mut overall = Disagreement::default();
    let mut where_decided = Disagreement::default();
    let mut distances = Vec::new();
    for (expected, found) in reference.iter().zip(&candidate) {
        overall.add(expected, found);
        if is_decided(expected, decided_gap) {
            where_decided.add(expected, found);
        }
        distances.extend(logit_distances(expected, found));
    }

    outln!("positions           {}", reference.len())?;
    outln!("top-1 disagreement  {overall}")?;
    outln!("  where decided     {where_decided}")?;
    match distances.iter().copied().reduce(f64::max) {
        Some(max) => {
            let mean = distances.iter().sum::<f64>() / distances.len() as f64;
            outln!("logit distance      mean {mean:.6}, max {max:.6}")?;
        }
        None => outln!("logit distance      unknown: no best token is in both")?,
    }
    let before = perplexity(&reference);
    let after = perplexity(&candidate);
    outln!("perplexity          {before:.4} to {after:.4} ({:+.3}%)", 100.0 * (after / before - 1.0))
}

/// How often two traces have different best tokens.
#[derive(Default)]
struct Disagreement {
    differing: usize,
    positions: usize,
}

impl Disagreement {
    fn add(&mut self, expected: &Row, found: &Row) {
        self.positions += 1;
        if expected.top[0].id != found.top[0].id {
            self.differing += 1;
        }
    }
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { differing, positions } = *self;
        write!(f, "{differing} of {positions} ({:.2}%)", 100.0 * differing as f64 / positions.max(1) as f64)
    }
}

/// Whether the best token leads the second by at least `gap`.
fn is_decided(row: &Row, gap: f32) -> bool {
    matches!(row.top[..], [best, second, ..] if best.logit - second.logit >= gap)
}

/// The distance between the logits of each token that both rows list.
fn logit_distances(expected: &Row, found: &Row) -> Vec<f64> {
    let found: HashMap<_, _> = found.top.iter().map(|token| (token.id, token.logit)).collect();
    let mut distances = Vec::new();
    for token in &expected.top {
        if let Some(&logit) = found.get(&token.id) {
            distances.push((f64::from(token.logit) - f64::from(logit)).abs());
        }
    }
    distances
}

fn perplexity(rows: &[Row]) -> f64 {
    (rows.iter().map(|row| f64::from(row.nll)).sum::<f64>() / rows.len() as f64).exp()
}

fn read(path: &Path) -> Result<Vec<Row>> {
    let rows = if is_dump(path) { read_dump(path)? } else { trace::read(path)? };
    ensure!(!rows.is_empty(), "{} has no rows; trace at least two tokens", path.display());
    Ok(rows)
}

/// A safetensors file starts with a small 64-bit length, and then JSON.
fn is_dump(path: &Path) -> bool {
    let mut start = [0; size_of::<u64>() + 1];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start.ends_with(b"\0\0\0{")
}

fn read_dump(path: &Path) -> Result<Vec<Row>> {
    let Logits { tokens, rows } = Logits::read(path)?;
    let is_valid = rows.iter().flatten().all(|logit| logit.is_finite())
        && tokens.iter().all(|&token| (token as usize) < rows[0].len());
    ensure!(is_valid, "{} holds a logit that is not finite or a token that is out of range", path.display());
    Ok(rows.iter().zip(&tokens[1..]).map(|(logits, &target)| Row::new(logits, target, TOP_K)).collect())
}
