//! Compares whole models with reference logits. The oracle is a folder of small checkpoints, each with `expected.safetensors`.

mod error;
mod heads;
mod pooled;
mod vision;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use celer::{Device, LoadOptions, Loader};
use celer_engine::{EngineCore, Request, Update};

use self::error::LogitError;
use crate::formats::Logits;

const EXPECTED: &str = "expected.safetensors";
/// A case that has this file runs it, and not its folder.
const GGUF: &str = "model.gguf";
const GREEDY_TOKENS: usize = 8;

pub(super) struct Case {
    pub(super) name: String,
    folder: PathBuf,
    /// The folder, another spelling of its config, or its GGUF file.
    model: PathBuf,
}

/// The cases in a folder, or in its `tiny`, `heads`, `pooled` and `vision` folders, or the folder itself if it is one.
pub(super) fn find(root: &Path) -> Result<Vec<Case>> {
    let of_kind = |kind: &str, file: &str| {
        let own = root.join(kind);
        folders_with(file, if own.is_dir() { &own } else { root })
    };
    let mut cases = Vec::new();
    for folder in of_kind("tiny", EXPECTED)? {
        let name = format!("oracle/{}", folder.file_name().unwrap_or_default().display());
        cases.push(Case { name: name.clone(), folder: folder.clone(), model: model_in(&folder) });
        let older_config = folder.join("config.v4.json");
        if older_config.is_file() {
            cases.push(Case { name: format!("{name}/config.v4.json"), folder, model: older_config });
        }
    }
    for (kind, file) in
        [("heads", heads::EXPECTED[0]), ("pooled", pooled::EXPECTED), ("vision", vision::EXPECTED)]
    {
        for folder in of_kind(kind, file)? {
            let name = format!("oracle/{kind}/{}", folder.file_name().unwrap_or_default().display());
            cases.push(Case { name, model: model_in(&folder), folder });
        }
    }
    ensure!(!cases.is_empty(), "no folder in {} has an {EXPECTED}; name the oracle's folder", root.display());
    Ok(cases)
}

fn model_in(folder: &Path) -> PathBuf {
    Some(folder.join(GGUF)).filter(|file| file.is_file()).unwrap_or_else(|| folder.into())
}

/// Those of `parent` and its children that have this file, in order.
fn folders_with(file: &str, parent: &Path) -> Result<Vec<PathBuf>> {
    let entries = parent.read_dir().with_context(|| format!("cannot read {}", parent.display()))?;
    let mut folders: Vec<_> = entries.flatten().map(|entry| entry.path()).chain([parent.into()]).collect();
    folders.retain(|folder| folder.join(file).is_file());
    folders.sort();
    Ok(folders)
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
    if case.folder.join(heads::EXPECTED[0]).is_file() {
        return heads::check(case, device, options);
    }
    if case.folder.join(pooled::EXPECTED).is_file() {
        return pooled::check(case, device, options);
    }
    if case.folder.join(vision::EXPECTED).is_file() {
        return vision::check(case, device, options);
    }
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
        ensure!(error.is_within(limit), "{how}, the error is {error}");
        worst = worst.worse(error);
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
            Update::Failed(error) => return Err(error),
            _ => {}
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
