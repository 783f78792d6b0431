//! How a check ends, short of failing.

pub(crate) enum Outcome {
    Passed,
    /// It passed before, and nothing that it depends on has changed since.
    Unchanged,
    /// What is missing, and how to get it.
    Skipped(String),
}

impl Outcome {
    pub(crate) fn skipped(reason: &str) -> Self {
        Self::Skipped(reason.to_owned())
    }
}
