//! What the suite found.

use std::collections::BTreeMap;
use std::fmt;

const UNREACHED: &str = "the model's miniature does not reach this kernel";

/// How one case went with one provider.
#[derive(Clone, Debug)]
pub struct Outcome {
    pub case: String,
    pub provider: String,
    pub verdict: Verdict,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The worst row's relative error, which is within the limit, and a hash of all the results' bits.
    Passed { error: f32, limit: f32, digest: u64 },
    /// The worst row's relative error, and where that row is.
    Inexact { error: f32, limit: f32, place: String },
    /// It did not load, did not run, or broke a rule that allows no error.
    Failed(String),
    /// The device lacks something that it need not have.
    Skipped(String),
    /// A model uses this provider, but its [spot check](crate::SpotCheck) can't.
    Unreached,
}

impl Outcome {
    pub fn failed(&self) -> bool {
        matches!(self.verdict, Verdict::Inexact { .. } | Verdict::Failed(_))
    }

    pub fn skipped(&self) -> bool {
        matches!(self.verdict, Verdict::Skipped(_) | Verdict::Unreached)
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { case, provider, verdict } = self;
        match verdict {
            Verdict::Passed { error, limit, .. } => {
                write!(f, "ok      {case} [{provider}]: error {error:.1e}, limit {limit:.1e}")
            }
            Verdict::Inexact { error, limit, place } => {
                write!(f, "FAILED  {case} [{provider}]: error {error:.1e}, limit {limit:.1e}, at {place}")
            }
            Verdict::Failed(reason) => write!(f, "FAILED  {case} [{provider}]: {reason}"),
            Verdict::Skipped(reason) => write!(f, "skipped {case} [{provider}]: {reason}"),
            Verdict::Unreached => write!(f, "skipped {case} [{provider}]: {UNREACHED}"),
        }
    }
}

/// Every outcome, in the suite's order. It prints as the skips by reason, the failures and a line of totals.
#[derive(Clone, Debug)]
pub struct Report {
    pub outcomes: Vec<Outcome>,
}

impl Report {
    /// Whether something ran, and nothing failed.
    pub fn passed(&self) -> bool {
        !self.outcomes.iter().any(Outcome::failed) && !self.outcomes.iter().all(Outcome::skipped)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut skips = BTreeMap::<_, Vec<_>>::new();
        for outcome in &self.outcomes {
            match &outcome.verdict {
                Verdict::Skipped(reason) => skips.entry(reason.as_str()).or_default().push(outcome),
                Verdict::Unreached => skips.entry(UNREACHED).or_default().push(outcome),
                _ => {}
            }
        }
        for (reason, outcomes) in &skips {
            match outcomes[..] {
                [only] => writeln!(f, "{only}")?,
                _ => writeln!(f, "skipped {} and {} more: {reason}", outcomes[0].case, outcomes.len() - 1)?,
            }
        }
        let skipped: usize = skips.values().map(Vec::len).sum();
        let failed: Vec<_> = self.outcomes.iter().filter(|outcome| outcome.failed()).collect();
        failed.iter().try_for_each(|outcome| writeln!(f, "{outcome}"))?;
        let passed = self.outcomes.len() - failed.len() - skipped;
        write!(f, "{passed} passed, {} failed, {skipped} skipped", failed.len())
    }
}
