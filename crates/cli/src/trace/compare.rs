//! How far one trace is from another.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::rows::{self, Row};
use crate::files::{Logits, read_text};
use crate::output::bad_usage;

/// How many of a dump's best tokens are compared.
const TOP_K: usize = 8;

pub(super) fn run(reference: &Path, candidate: &Path, decided_gap: f32) -> Result<()> {
    let (a, b) = (read(reference)?, read(candidate)?);
    if !a.iter().map(|row| row.target).eq(b.iter().map(|row| row.target)) {
        let (a, b) = (a.len(), b.len());
        return Err(bad_usage(format!(
            "the traces ({a} and {b} rows) are of different tokens; trace the same text"
        )));
    }
    let pairs = || a.iter().zip(&b);
    let is_decided = |row: &Row| row.top.get(1).is_some_and(|second| row.top[0].1 - second.1 >= decided_gap);
    let disagreement = |only_decided: bool| {
        let counted = || pairs().filter(|(a, _)| !only_decided || is_decided(a));
        let (differing, all) =
            (counted().filter(|(a, b)| a.top[0].0 != b.top[0].0).count(), counted().count());
        format!("{differing} of {all} ({:.2}%)", 100.0 * differing as f64 / all.max(1) as f64)
    };
    let mut distances = Vec::new();
    for (a, b) in pairs() {
        let theirs: HashMap<_, _> = b.top.iter().copied().collect();
        let distance =
            |&(id, logit): &(u32, f32)| Some((f64::from(logit) - f64::from(*theirs.get(&id)?)).abs());
        distances.extend(a.top.iter().filter_map(distance));
    }
    let perplexity =
        |rows: &[Row]| (rows.iter().map(|row| f64::from(row.nll)).sum::<f64>() / rows.len() as f64).exp();
    let (before, after) = (perplexity(&a), perplexity(&b));

    outln!("positions           {}", a.len())?;
    outln!("top-1 disagreement  {}", disagreement(false))?;
    outln!("  where decided     {}", disagreement(true))?;
    match distances.iter().copied().reduce(f64::max) {
        Some(max) => {
            let mean = distances.iter().sum::<f64>() / distances.len() as f64;
            outln!("logit distance      mean {mean:.6}, max {max:.6}")?;
        }
        None => outln!("logit distance      unknown: no best token is in both")?,
    }
    outln!("perplexity          {before:.4} to {after:.4} ({:+.3}%)", 100.0 * (after / before - 1.0))
}

fn read(path: &Path) -> Result<Vec<Row>> {
    // A safetensors file starts with a small 64-bit length, and then JSON.
    let mut start = [0; 9];
    let is_dump = path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start.ends_with(b"\0\0\0{");
    let rows = if is_dump {
        let Logits { tokens, rows } = Logits::read(path)?;
        let valid = rows.iter().flatten().all(|logit| logit.is_finite())
            && tokens.iter().all(|&token| (token as usize) < rows[0].len());
        ensure!(valid, "{} holds a logit that is not finite or a token that is out of range", path.display());
        rows.iter().zip(&tokens[1..]).map(|(logits, &target)| Row::new(logits, target, TOP_K)).collect()
    } else {
        rows::parse(&read_text(path)?).with_context(|| format!("cannot read the trace {}", path.display()))?
    };
    ensure!(!rows.is_empty(), "{} has no rows; trace at least two tokens", path.display());
    Ok(rows)
}
