//! Every provider at every SIMD level, with equal bytes demanded of steps of any size.

use celer_conformance::{Level, Options};
use celer_core::Precision;
use celer_env_config::CpuLevel;

use crate::open;

fn conform(level: Option<CpuLevel>, suite: Level) {
    let reference = open(Some(CpuLevel::Portable), Precision::F32, 1);
    for precision in [Precision::Fast, Precision::F32] {
        let device = open(level, precision, 2);
        println!("{}, {precision:?}", device.describe());
        let options = Options {
            level: suite,
            equal_rows: usize::MAX,
            exact_with_fusion: true,
            jobs: 1,
            ..Options::default()
        };
        let report =
            celer_conformance::run(&*device, &*reference, &options, |outcome, _, _| println!("{outcome}"));
        assert!(report.passed(), "{precision:?}:\n{report}");
    }
}

#[test]
fn the_best_level_conforms() {
    conform(None, Level::Quick);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn avx2_conforms() {
    conform(Some(CpuLevel::Avx2), Level::Quick);
}

#[test]
fn the_portable_level_conforms() {
    conform(Some(CpuLevel::Portable), Level::Quick);
}

#[test]
#[ignore = "needs a few minutes on two cores"]
fn the_best_level_conforms_at_real_sizes() {
    conform(None, Level::Full);
}
