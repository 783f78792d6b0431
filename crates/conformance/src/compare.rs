//! Runs a script, and judges what comes back.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

use anyhow::{Context, Result, bail, ensure};
use celer_core::{Abilities, DType, Precision, Program, Rows, StepResult};

use crate::Verdict;
use crate::script::Script;

/// How far a case's results may lie from the reference's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tolerance {
    /// All of it is f32 on every device.
    Exact,
    /// The result is rounded to the activation type.
    Rounded,
    /// A long sum, whose terms the fast path may round to 8 bits.
    Sum,
    /// Several such sums, one after another or multiplied.
    Chain,
    /// Attention over an int8 cache, which is held against an exact one.
    Int8Cache,
}

impl Tolerance {
    pub(crate) fn limit(self, abilities: &Abilities) -> f32 {
        match (self, abilities.precision, abilities.activation) {
            (Self::Rounded, _, DType::Bf16) => 5e-3,
            (Self::Rounded, _, DType::F16) => 1e-3,
            (Self::Exact | Self::Rounded, ..) => 1e-5,
            (Self::Sum, Precision::F32, _) => 3e-5,
            (Self::Chain, Precision::F32, _) => 1e-4,
            (Self::Sum, Precision::Fast, _) => 0.02,
            (Self::Chain, Precision::Fast, _) => 0.06,
            (Self::Int8Cache, ..) => 0.06,
        }
    }
}

/// The rows that a script gave, by step and output.
pub(crate) struct Trace(Vec<Vec<Vec<f32>>>);

impl Trace {
    pub(crate) fn record(program: &mut dyn Program, script: &Script) -> Result<Self> {
        let steps = script.batches.iter().enumerate().map(|(step, batch)| {
            let results = program.submit(batch).and_then(|()| program.collect());
            let results =
                results.with_context(|| format!("in step {step}, of {} rows", batch.count(Rows::Tokens)))?;
            ensure!(results.len() == batch.outputs.len(), "step {step} gave {} results", results.len());
            let logits = results.into_iter().map(|result| match result {
                StepResult::Logits(logits) => Ok(logits),
                other => bail!("step {step} gave {other:?} rather than logits"),
            });
            logits.collect()
        });
        steps.collect::<Result<_>>().map(Self)
    }

    fn rows(&self) -> impl Iterator<Item = ((usize, usize), &[f32])> {
        let steps = self.0.iter().enumerate();
        steps.flat_map(|(step, rows)| {
            rows.iter().enumerate().map(move |(output, row)| ((step, output), &row[..]))
        })
    }

    /// Finds the row that lies furthest from `expected`.
    pub(crate) fn judge(&self, expected: &Self, limit: f32, script: &Script) -> Verdict {
        // A row that happens to be near zero is measured against the usual size instead.
        let usual = expected.rows().map(|(_, row)| norms(row.iter().copied()));
        let count = expected.rows().count() as f32;
        let usual = usual.fold([0.0; 2], |sum, row| [sum[0] + row[0] / count, sum[1] + row[1] / count]);
        let mut worst = (0.0, (0, 0), 0);
        for ((at, found), (_, expected)) in self.rows().zip(expected.rows()) {
            if found.len() != expected.len() {
                return Verdict::Failed(format!("a row is {} wide, not {}", found.len(), expected.len()));
            }
            // `min` turns a NaN into infinity, which no limit allows.
            let gaps =
                || found.iter().zip(expected).map(|(a, b)| (a - b).abs()).map(|gap| gap.min(f32::INFINITY));
            let (gap, size) = (norms(gaps()), norms(expected.iter().copied()));
            let [whole, single] = [0, 1].map(|norm| gap[norm] / size[norm].max(usual[norm]));
            let error = whole.max(single).min(f32::INFINITY);
            if error > worst.0 {
                worst = (error, at, gaps().position(|each| each == gap[1]).unwrap_or(0));
            }
        }
        let (error, (step, output), col) = worst;
        if error <= limit {
            let mut hasher = DefaultHasher::new();
            self.rows().flat_map(|(_, row)| row).for_each(|value| hasher.write_u32(value.to_bits()));
            return Verdict::Passed { error, limit, digest: hasher.finish() };
        }
        let [found, expected] = [self, expected].map(|trace| trace.0[step][output][col]);
        let place = format!("{}, column {col} ({found} for {expected})", script.place(step, output));
        Verdict::Inexact { error, limit, place }
    }

    /// Fails unless `other` has the very same bytes. `what` says how it came about.
    pub(crate) fn expect_same(&self, other: &Self, what: &str, script: &Script) -> Result<()> {
        match self.rows().zip(other.rows()).find(|((_, a), (_, b))| !same_bytes(a, b)) {
            Some((((step, output), _), _)) => {
                bail!("{what} gave other bytes at {}", script.place(step, output))
            }
            None => Ok(()),
        }
    }

    /// Fails unless a row has the same bytes however its sequence was cut into steps.
    pub(crate) fn expect_invariant(&self, script: &Script) -> Result<()> {
        let mut seen = HashMap::new();
        for ((step, output), row) in self.rows() {
            let (at, first) = *seen.entry(&script.identities[step][output]).or_insert(((step, output), row));
            ensure!(
                same_bytes(first, row),
                "one row has different bytes at {} and at {}",
                script.place(at.0, at.1),
                script.place(step, output)
            );
        }
        Ok(())
    }
}

/// The Euclidean norm, which shows drift, and the largest magnitude, which shows one bad element.
fn norms(values: impl Iterator<Item = f32>) -> [f32; 2] {
    let (squares, largest) = values.fold((0.0, 0.0f32), |(squares, largest), value| {
        (squares + f64::from(value).powi(2), largest.max(value.abs()))
    });
    [squares.sqrt() as f32, largest]
}

fn same_bytes(a: &[f32], b: &[f32]) -> bool {
    a.iter().map(|value| value.to_bits()).eq(b.iter().map(|value| value.to_bits()))
}
