//! Every provider at every SIMD level, with equal bytes demanded of steps of any size.

use celer_conformance::{Level, Options};
use celer_core::Precision;
use celer_env_config::CpuLevel;

use crate::open;

const PRECISIONS: [Precision; 2] = [Precision::Fast, Precision::F32];

fn conform(level: Option<CpuLevel>, precision: Precision, suite: Level, filter: &str) {
    let (device, reference) = (open(level, precision, 2), open(Some(CpuLevel::Portable), Precision::F32, 1));
    println!("{}, {precision:?}", device.describe());
    let options = Options {
        level: suite,
        filter: filter.into(),
        equal_rows: usize::MAX,
        exact_with_fusion: true,
        jobs: 1,
    };
    let report =
        celer_conformance::run(&*device, &*reference, &options, |outcome, _, _| println!("{outcome}"));
    assert!(report.passed() && !report.outcomes.is_empty(), "{precision:?}:\n{report}");
}

#[test]
fn the_best_level_conforms() {
    conform(None, Precision::Fast, Level::Quick, "");
}

#[test]
fn the_best_level_conforms_in_f32() {
    conform(None, Precision::F32, Level::Quick, "");
}

/// All that differs between Arm processors with and without i8mm.
#[test]
#[cfg(target_arch = "aarch64")]
fn integer_products_conform() {
    for filter in ["linear/q4g64", "linear/q8"] {
        conform(None, Precision::Fast, Level::Quick, filter);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2_conforms() {
    PRECISIONS.into_iter().for_each(|precision| conform(Some(CpuLevel::Avx2), precision, Level::Quick, ""));
}

#[test]
fn the_portable_level_conforms() {
    PRECISIONS
        .into_iter()
        .for_each(|precision| conform(Some(CpuLevel::Portable), precision, Level::Quick, ""));
}

#[test]
#[ignore = "needs a few minutes on two cores"]
fn the_best_level_conforms_at_real_sizes() {
    PRECISIONS.into_iter().for_each(|precision| conform(None, precision, Level::Full, ""));
}
