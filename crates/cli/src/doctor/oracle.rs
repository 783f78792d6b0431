//! Compares whole models with reference logits. The oracle is a folder of small checkpoints, each with `expected.safetensors`.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use celer::{Device, LoadOptions, Loader, Precision};
use celer_engine::{EngineCore, Request, Update};

use crate::formats::Logits;

const EXPECTED: &str = "expected.safetensors";
const GREEDY_TOKENS: usize = 8;

pub(super) struct Case {
    pub(super) name: String,
    folder: PathBuf,
    /// The folder, or another spelling of its config.
    model: PathBuf,
}

/// The cases in a folder, or in its `tiny` folder, or the folder itself if it is one.
pub(super) fn find(root: &Path) -> Result<Vec<Case>> {
    let tiny = root.join("tiny");
    let parent = if tiny.is_dir() { tiny } else { root.into() };
    let entries = parent.read_dir().with_context(|| format!("cannot read {}", parent.display()))?;
    let mut folders: Vec<_> = entries.flatten().map(|entry| entry.path()).chain([parent]).collect();
    folders.retain(|folder| folder.join(EXPECTED).is_file());
    folders.sort();
    ensure!(
        !folders.is_empty(),
        "no folder in {} has an {EXPECTED}; name the oracle's folder",
        root.display()
    );

    let mut cases = Vec::new();
    for folder in folders {
        let name = format!("oracle/{}", folder.file_name().unwrap_or_default().display());
        cases.push(Case { name: name.clone(), folder: folder.clone(), model: folder.clone() });
        let older_config = folder.join("config.v4.json");
        if older_config.is_file() {
            cases.push(Case { name: format!("{name}/config.v4.json"), folder, model: older_config });
        }
    }
    Ok(cases)
}

/// Runs every case, whatever becomes of the others.
pub(super) fn run(
    cases: &[Case],
    backend: &str,
    options: &LoadOptions,
    jobs: usize,
    quick: bool,
    mut report: impl FnMut(&str, Result<LogitError>),
) {
    let next = AtomicUsize::new(0);
    let (sender, outcomes) = mpsc::channel();
    thread::scope(|scope| {
        for sender in vec![sender; jobs.min(cases.len())] {
            let next = &next;
            scope.spawn(move || {
                // Each job has a device of its own, and so its own threads or stream.
                let device = Device::open(backend, options).map(Device::unchecked);
                while let Some(case) = cases.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let device = device.as_ref().map_err(|error| anyhow!("{error:#}"));
                    let outcome = device.and_then(|device| check(case, device, options.clone(), quick));
                    _ = sender.send((case, outcome));
                }
            });
        }
        outcomes.into_iter().for_each(|(case, outcome)| report(&case.name, outcome));
    });
}

fn check(case: &Case, device: &Device, mut options: LoadOptions, quick: bool) -> Result<LogitError> {
    let Logits { tokens, rows: expected } = Logits::read(&case.folder.join(EXPECTED))?;
    let length = tokens.len();
    options.adapter = Some(case.folder.join("adapter")).filter(|adapter| adapter.is_dir());
    options.sequences = 3;
    options.score_width = length.max(3 * celer_core::BATCH_INVARIANT_ROWS);
    let precision = options.precision;
    let loader = Loader::open_on(device, &case.model, options)?.for_length(length);
    let limit = LogitError::limit(precision, loader.has_fp8_inputs());
    let mut engine = EngineCore::from(loader.engine()?);
    ensure!(
        engine.vocab() == expected[0].len(),
        "the model has {} logits, not {}",
        engine.vocab(),
        expected[0].len()
    );

    let mut worst = LogitError::default();
    let mut accept = |logits: &[Vec<f32>], how: &str| {
        let error = LogitError::between(logits, &expected);
        ensure!(error.median <= limit.median && error.max <= limit.max, "{how}, the error is {error}");
        worst = LogitError { median: worst.median.max(error.median), max: worst.max.max(error.max) };
        Ok(())
    };
    let single = score(&mut engine, &[&tokens], 1)?;
    accept(&single, "at width 1")?;
    accept(&score(&mut engine, &[&tokens], length)?, &format!("at width {length}"))?;
    for width in (2..=celer_core::BATCH_INVARIANT_ROWS).filter(|&width| !quick || width == 5) {
        let logits = score(&mut engine, &[&tokens], width)?;
        accept(&logits, &format!("at width {width}"))?;
        ensure_bit_identical(&logits, &single).with_context(|| format!("at widths 1 and {width}"))?;
    }

    let reversed: Vec<_> = tokens.iter().rev().copied().collect();
    let batch = [&reversed[..length.div_ceil(2)], &tokens, &reversed];
    accept(&score(&mut engine, &batch, 7)?, "in a batch")?;
    if !quick {
        ensure_bit_identical(&score(&mut engine, &batch, 2)?, &single)
            .context("alone and in a batch of 6 rows")?;
    }
    check_greedy(&mut engine, tokens[0]).context("in greedy decoding")?;
    Ok(worst)
}

/// The logits of the middle sequence.
fn score(engine: &mut EngineCore, sequences: &[&[u32]], width: usize) -> Result<Vec<Vec<f32>>> {
    let mut rows = Vec::new();
    let scored = engine.score(sequences, width, |sequence, _, logits| {
        if sequence == sequences.len() / 2 {
            rows.push(logits);
        }
        Ok(())
    });
    scored.with_context(|| format!("at width {width} with {} sequences", sequences.len()))?;
    Ok(rows)
}

/// The pipelined path, where the device chooses, must take the greatest of the logits that it would give.
fn check_greedy(engine: &mut EngineCore, first: u32) -> Result<()> {
    let (mut tokens, mut events) = (vec![first], Vec::new());
    engine.add(Request::new(tokens.clone(), GREEDY_TOKENS))?;
    while !engine.is_idle() {
        engine.step(&mut events)?;
    }
    for event in events {
        match event.update {
            Update::Token { token, .. } => tokens.push(token),
            Update::Logits { .. } | Update::Finished(_) => {}
            Update::Failed(error) => return Err(error),
        }
    }
    for (position, (logits, &token)) in score(engine, &[&tokens], 1)?.iter().zip(&tokens[1..]).enumerate() {
        let greatest = logits.iter().all(|&logit| logit <= logits[token as usize]);
        ensure!(greatest, "token {token} is not the likeliest after position {position}");
    }
    Ok(())
}

fn ensure_bit_identical(a: &[Vec<f32>], b: &[Vec<f32>]) -> Result<()> {
    let differs = |(a, b): (&Vec<f32>, &Vec<f32>)| a.iter().zip(b).any(|(a, b)| a.to_bits() != b.to_bits());
    match a.iter().zip(b).position(differs) {
        Some(position) => Err(anyhow!("the logits are not bit-identical from position {position}")),
        None => Ok(()),
    }
}

/// The relative distance between two rows of logits, over all positions.
#[derive(Clone, Copy, Default)]
pub(super) struct LogitError {
    median: f64,
    max: f64,
}

impl LogitError {
    fn between(ours: &[Vec<f32>], expected: &[Vec<f32>]) -> Self {
        let distance = |(ours, expected): (&Vec<f32>, &Vec<f32>)| {
            let squares: f64 = ours.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            (squares / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt().abs()
        };
        let mut all: Vec<_> = ours.iter().zip(expected).map(distance).collect();
        all.sort_by(f64::total_cmp);
        Self { median: all[all.len() / 2].midpoint(all[(all.len() - 1) / 2]), max: all[all.len() - 1] }
    }

    /// The most that a correct device is off by.
    fn limit(precision: Precision, fp8_inputs: bool) -> Self {
        match precision {
            Precision::F32 => Self { median: 1e-4, max: 1e-4 },
            // The expected logits have exact inputs. Rounding moves each matmul's result by about 2.7%, and a dozen
            // of those add in quadrature to 9%.
            Precision::Fast if fp8_inputs => Self { median: 0.09, max: 0.18 },
            Precision::Fast => Self { median: 0.04, max: 0.08 },
        }
    }
}

impl std::fmt::Display for LogitError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "median {:.1e}, max {:.1e}", self.median, self.max)
    }
}
