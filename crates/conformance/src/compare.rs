//! Runs a script, and judges what comes back.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hasher};

use anyhow::{Context, Result, bail, ensure};
use celer_core::{Abilities, DType, Module, Precision, Program, Rows, StepResult};

use crate::Verdict;
use crate::script::{Place, Script};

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
    Compound,
    /// Attention over an int8 cache, which is held against an exact one.
    Int8Cache,
    /// A long sum whose inputs are rounded to FP8, which is held against an exact one. With three bits of mantissa,
    /// that moves an input by up to 1/16, on top of what any sum is allowed.
    Fp8Sum,
    /// Several such sums. Rounding moves each by about 2.7%, and in the two layers of a test's model a dozen of
    /// those add in quadrature to 9%. The limit is twice that, for the worst element of the worst row.
    Fp8Compound,
}

impl Tolerance {
    /// What it becomes for a graph whose inputs this device rounds to FP8, if it rounds any.
    pub(crate) fn allowing_for_fp8(self, module: &Module, abilities: &Abilities) -> Self {
        match self {
            _ if !module.has_fp8_inputs(abilities) => self,
            Self::Sum => Self::Fp8Sum,
            _ => Self::Fp8Compound,
        }
    }

    pub(crate) fn limit(self, abilities: &Abilities) -> f32 {
        match (self, abilities.precision, abilities.activation) {
            (Self::Rounded, _, DType::Bf16) => 5e-3,
            (Self::Rounded, _, DType::F16) => 1e-3,
            (Self::Exact | Self::Rounded, ..) => 1e-5,
            (Self::Sum, Precision::F32, _) => 3e-5,
            (Self::Compound, Precision::F32, _) => 1e-4,
            (Self::Sum, Precision::Fast, _) => 0.02,
            (Self::Compound, Precision::Fast, _) => 0.06,
            (Self::Int8Cache, ..) => 0.06,
            (Self::Fp8Sum, ..) => 0.0825,
            (Self::Fp8Compound, ..) => 0.18,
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

    fn rows(&self) -> impl Iterator<Item = (Place, &[f32])> {
        let steps = self.0.iter().enumerate();
        steps.flat_map(|(step, rows)| {
            rows.iter().enumerate().map(move |(output, row)| (Place { step, output }, &row[..]))
        })
    }

    /// Finds the row that lies furthest from `expected`.
    pub(crate) fn judge(&self, expected: &Self, limit: f32, script: &Script) -> Verdict {
        // A row that happens to be near zero is measured against the usual size instead.
        let usual = expected.mean_norms();
        let mut worst_error = 0.0;
        let mut worst_place = String::new();
        for ((place, found), (_, expected)) in self.rows().zip(expected.rows()) {
            if found.len() != expected.len() {
                return Verdict::Failed(format!("a row is {} wide, not {}", found.len(), expected.len()));
            }
            // `min` turns a NaN into infinity, which no limit allows.
            let gaps: Vec<_> =
                found.iter().zip(expected).map(|(a, b)| (a - b).abs().min(f32::INFINITY)).collect();
            let (gap, size) = (Norms::of(&gaps), Norms::of(expected));
            let drift = gap.euclidean / size.euclidean.max(usual.euclidean);
            let outlier = gap.largest / size.largest.max(usual.largest);
            let error = drift.max(outlier).min(f32::INFINITY);
            if error > worst_error {
                let col = gaps.iter().position(|&each| each == gap.largest).unwrap_or(0);
                worst_error = error;
                worst_place = format!(
                    "{}, column {col} ({} for {})",
                    script.describe(place),
                    found[col],
                    expected[col]
                );
            }
        }
        if worst_error <= limit {
            Verdict::Passed { error: worst_error, limit, digest: self.digest() }
        } else {
            Verdict::Inexact { error: worst_error, limit, place: worst_place }
        }
    }

    fn mean_norms(&self) -> Norms {
        let count = self.rows().count() as f32;
        let mut mean = Norms { euclidean: 0.0, largest: 0.0 };
        for (_, row) in self.rows() {
            let norms = Norms::of(row);
            mean.euclidean += norms.euclidean / count;
            mean.largest += norms.largest / count;
        }
        mean
    }

    fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        for value in self.rows().flat_map(|(_, row)| row) {
            hasher.write_u32(value.to_bits());
        }
        hasher.finish()
    }

    /// Fails unless `other` is bit-identical. `what` says how it came about.
    pub(crate) fn expect_same(&self, other: &Self, what: &str, script: &Script) -> Result<()> {
        for ((place, row), (_, other)) in self.rows().zip(other.rows()) {
            ensure!(bit_identical(row, other), "{what} gave other bits at {}", script.describe(place));
        }
        Ok(())
    }

    /// Fails unless a row is bit-identical however its sequence was cut into steps.
    pub(crate) fn expect_invariant(&self, script: &Script) -> Result<()> {
        let mut seen = HashMap::new();
        for (place, row) in self.rows() {
            let identity = &script.identities[place.step][place.output];
            let (first_place, first_row) = *seen.entry(identity).or_insert((place, row));
            ensure!(
                bit_identical(first_row, row),
                "one row has different bits at {} and at {}",
                script.describe(first_place),
                script.describe(place)
            );
        }
        Ok(())
    }
}

/// Two measures of a row's size.
struct Norms {
    /// Over the errors, this shows drift.
    euclidean: f32,
    /// The largest magnitude. Over the errors, this shows one bad element.
    largest: f32,
}

impl Norms {
    fn of(values: &[f32]) -> Self {
        let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
        Self {
            euclidean: squares.sqrt() as f32,
            largest: values.iter().fold(0.0, |largest, value| value.abs().max(largest)),
        }
    }
}

fn bit_identical(a: &[f32], b: &[f32]) -> bool {
    a.iter().map(|value| value.to_bits()).eq(b.iter().map(|value| value.to_bits()))
}
