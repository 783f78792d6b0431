//! One suite that holds any backend's providers against the reference.
//!
//! Each case is a small graph around one op. It runs on the device under test once for every provider that
//! accepts it, over steps of many sizes, and is compared with the same graph on the reference device. The
//! suite needs no model and names no backend.
//!
//! A provider that no case reaches is a failure, unless it [declines the device](celer_core::require_device).
//! So a crate that adds an op also registers a [`CaseSet`].
//!
//! A [`SpotCheck`] is the few seconds of it that bear on one model.

mod builder;
mod cases;
mod compare;
mod graphs;
mod level;
mod miniature;
mod random;
mod report;
mod sampling;
mod script;
mod spot_check;
mod suite;
mod trial;

pub use builder::{CaseBuilder, Form};
pub use cases::{Case, CaseSet, Cases};
pub use compare::Tolerance;
pub use level::Level;
pub use report::{Outcome, Report, Verdict};
pub use spot_check::SpotCheck;
pub use suite::{Options, run};
