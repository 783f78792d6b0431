//! How far a device's logits are from the reference's, and how far they may be.

use celer::Precision;

/// The relative distance between two rows of logits, over all positions.
#[derive(Clone, Copy, Default)]
pub(crate) struct LogitError {
    median: f64,
    max: f64,
}

impl LogitError {
    pub(super) fn between(ours: &[Vec<f32>], expected: &[Vec<f32>]) -> Self {
        let distance = |(ours, expected): (&Vec<f32>, &Vec<f32>)| {
            let squares: f64 = ours.iter().zip(expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
            (squares / expected.iter().map(|&b| f64::from(b).powi(2)).sum::<f64>()).sqrt().abs()
        };
        let mut all: Vec<_> = ours.iter().zip(expected).map(distance).collect();
        all.sort_by(f64::total_cmp);
        Self { median: all[all.len() / 2].midpoint(all[(all.len() - 1) / 2]), max: all[all.len() - 1] }
    }

    pub(super) fn is_within(self, limit: Self) -> bool {
        self.median <= limit.median && self.max <= limit.max
    }

    pub(super) fn worse(self, other: Self) -> Self {
        Self { median: self.median.max(other.median), max: self.max.max(other.max) }
    }

    /// The most that a correct device is off by.
    pub(super) fn limit(precision: Precision, fp8_inputs: bool) -> Self {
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
