//! Every provider at every SIMD level, which must be bit-identical in steps of any size.

use celer_conformance::{Level, Options, Verdict};
use celer_core::{Backend, DeviceOptions, Precision};
use celer_env_config::{CpuLevel, Settings};

use crate::open;

fn conform(level: Option<CpuLevel>, precision: Precision, suite: Level, filter: &str) {
    let (device, reference) = (open(level, precision, 2), open(Some(CpuLevel::Portable), Precision::F32, 1));
    println!("{}, {precision:?}", device.describe());
    let options = Options { level: suite, filter: filter.into(), jobs: 1 };
    let report =
        celer_conformance::run(&*device, &*reference, &options, |outcome, _, _| println!("{outcome}"));
    assert!(report.passed() && !report.outcomes.is_empty(), "{precision:?}:\n{report}");
}

fn conform_at_both_precisions(level: Option<CpuLevel>, suite: Level) {
    for precision in [Precision::Fast, Precision::F32] {
        conform(level, precision, suite, "");
    }
}

#[test]
fn the_best_level_conforms() {
    conform(None, Precision::Fast, Level::Quick, "");
}

#[test]
fn the_best_level_conforms_in_f32() {
    conform(None, Precision::F32, Level::Quick, "");
}

#[test]
fn rounding_inputs_to_fp8_conforms_and_shows_in_a_model() {
    let mut settings = Settings::default();
    settings.cpu_fp8_inputs = true;
    let device = (Backend::all()[0].open)(&DeviceOptions { settings, ..DeviceOptions::default() }).unwrap();
    let options = Options { level: Level::Quick, filter: "w8a8".into(), jobs: 1 };
    let reference = open(None, Precision::F32, 1);
    let report =
        celer_conformance::run(&*device, &*reference, &options, |outcome, _, _| println!("{outcome}"));
    assert!(report.passed(), "{report}");
    let model = report.outcomes.iter().find(|outcome| outcome.case.starts_with("model/")).unwrap();
    assert!(matches!(model.verdict, Verdict::Passed { error: 0.02.., .. }), "{model}");
}

/// All that differs between Arm processors with and without i8mm.
#[test]
#[cfg(target_arch = "aarch64")]
fn integer_matmuls_conform() {
    for filter in ["matmul/q4g64", "matmul/q8"] {
        conform(None, Precision::Fast, Level::Quick, filter);
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2_conforms() {
    conform_at_both_precisions(Some(CpuLevel::Avx2), Level::Quick);
}

#[test]
fn the_portable_level_conforms() {
    conform_at_both_precisions(Some(CpuLevel::Portable), Level::Quick);
}

#[test]
#[ignore = "needs a few minutes on two cores"]
fn the_best_level_conforms_at_real_sizes() {
    conform_at_both_precisions(None, Level::Full);
}
