//! As much of the conformance suite as reaches every kernel, matrix layout and strategy.

use celer_conformance::{Level, Options};
use celer_core::Precision;

use crate::fixture::{DEQUANTIZE, GROUPED, Variables, cpu, stand_in};

fn conforms(target: &str, variables: Variables, filters: &[&str]) {
    let device = stand_in(target, variables);
    let reference = cpu(Precision::F32);
    for filter in filters {
        let options = Options { level: Level::Quick, filter: filter.to_string(), jobs: 1 };
        let report = celer_conformance::run(&*device, &*reference, &options, |_, _, _| {});
        assert!(report.passed(), "`{}` on {target} with {variables:?}:\n{report}", options.filter);
    }
}

const MATRIX_CASES: &[&str] =
    &["matmul/ 75x384 q4", "expert_matmul/bf16", "attention/ sinks/stale", "attention/ cap"];

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn gfx11() {
    conforms(
        "gfx1151",
        &[],
        &[MATRIX_CASES, &["model/experts", "matmul/q3", "matmul/nvfp4", "unaligned"]].concat(),
    );
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn gfx12() {
    conforms("gfx1201", &[], &[MATRIX_CASES, &["head_matmul/"]].concat());
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn gfx942_with_waves_of_64() {
    let others = ["model/gemma", "route/grouped", "causal_conv/", "delta_rule/", "sampling/"];
    conforms("gfx942", &[], &[MATRIX_CASES, &others].concat());
    conforms("gfx942", &[("MLX_ROCM_QMV_THREADS_PER_COL", "64")], &["expert_matmul/q4"]);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn no_matrix_cores() {
    conforms("gfx1030", &[], &["matmul/ 75x384 q4", "expert_matmul/bf16"]);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn the_strategies_that_variables_choose() {
    conforms("gfx1151", DEQUANTIZE, &["matmul/ 75x384 q4", "fused_matmul/ 112x192/gelu"]);
    conforms("gfx1151", GROUPED, &["expert_matmul/q4"]);
    // Blocks that hold part of a tile, and that straddle two.
    conforms("gfx1151", &[("MLX_ROCM_QMV_TILE_N", "5")], &["expert_matmul/q4"]);
}
