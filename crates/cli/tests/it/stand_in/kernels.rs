//! Each variable that chooses or shapes a kernel, seen in the launches.

use celer_hip_stand_in::Card;

use super::machine::Machine;

/// Each case is variables, without their common prefix; the rows of a step; and which of `kernels` then run.
#[track_caller]
fn expect(machine: &Machine, kernels: &str, cases: &[(&str, usize, &str)]) {
    for &(variables, rows, expected) in cases {
        let seen = machine.step(&prefixed(variables), rows);
        assert_eq!(seen.among(kernels), expected, "{variables} with {rows} rows");
    }
}

fn prefixed(variables: &str) -> String {
    variables.split_whitespace().map(|pair| format!("MLX_ROCM_{pair} ")).collect()
}

const EXPERT_KERNELS: &str = "expert_batched_gemv grouped_gemm gather_gemv matmul";

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn quantized_experts() {
    let machine = Machine::new("mlx_qwen3_moe_q4");
    let cases = [
        ("", 32, "expert_batched_gemv"),
        ("", 31, "gather_gemv"),
        ("GATHER_QMV_EXPERT_BATCHED=0", 32, "gather_gemv"),
        ("GATHER_QMV_USE_WARP=0", 1, "matmul"),
        ("GATHER_QMV_USE_WARP=0", 32, "expert_batched_gemv"),
        ("GROUPED_PREFILL=1", 32, "grouped_gemm"),
        ("GROUPED_PREFILL=1 GROUPED_PREFILL_MIN_B=65", 32, "expert_batched_gemv"),
        ("GROUPED_PREFILL=1 GATHER_QMV_USE_WMMA=0", 32, "expert_batched_gemv"),
    ];
    expect(&machine, EXPERT_KERNELS, &cases);
    assert!(machine.logits("", 32, 32) == machine.logits("MLX_ROCM_GATHER_QMV_EXPERT_BATCHED=0", 32, 32));

    let threads = |variables| machine.step(&prefixed(variables), 9).threads("gather_gemv");
    assert_eq!(threads(""), 128);
    assert_eq!(threads("GATHER_QMV_THREADS_PER_COL=32"), 256);
    assert_eq!(threads("QMV_THREADS_PER_COL=32"), 256);
    assert_eq!(threads("QMV_THREADS_PER_COL=32 GATHER_QMV_THREADS_PER_COL=16"), 128);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn any_number_of_experts_is_batched() {
    let machine = Machine::new("qwen3_moe");
    machine.place.edit("config.json", |config| {
        config["num_local_experts"] = 80.into();
        config["num_experts_per_tok"] = 8.into();
        config["moe_intermediate_size"] = 64.into();
    });
    let seen = machine.run("", "bench -m model --synthetic --quantize 4 --pp 40 --tg 1 --runs 1");
    let [_, _, batches] = seen.first_launch("expert_batched_gemv").grid;
    assert_eq!(batches, 80);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn unquantized_experts() {
    // Two of six experts for each of 12 rows is a mean run of four.
    let cases = [
        ("", 12, "grouped_gemm"),
        ("SORTED_GATHER=0", 12, "gather_gemv"),
        ("MOE_SEG_MIN=4", 12, "grouped_gemm"),
        ("MOE_SEG_MIN=5", 12, "gather_gemv"),
    ];
    expect(&Machine::new("qwen3_moe"), EXPERT_KERNELS, &cases);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn dense_matmuls() {
    let cases = [
        ("", 8, "gemv"),
        ("QMV_USE_WARP=0", 1, "matmul"),
        ("", 9, "gemm"),
        ("WMMA_QMM=0", 9, "gemv"),
        ("WMMA_QMM=0", 32, "dequantize gemm"),
        ("WMMA_QMM=0 QMM_DEQUANT_GEMM=true", 32, "gemv"),
        ("FORCE_LOW_CU=1", 9, "gemv"),
        ("FORCE_LOW_CU=1 WMMA_QMM=1", 9, "gemm"),
        ("", 127, "gemm"),
        ("", 128, "dequantize gemm"),
        ("WMMA_QMM_MAX_M=9", 9, "dequantize gemm"),
        ("WMMA_QMM_MAX_M=9 QMM_DEQUANT_GEMM=0", 9, "gemm"),
        ("WMMA_QMM_MAX_M=9 WMMA_QMM=1", 9, "gemm"),
        ("QMM_DEQUANT_M_THRESHOLD=4", 4, "dequantize gemm"),
        ("QMM_DEQUANT_M_THRESHOLD=4", 3, "gemv"),
        ("QMM_DEQUANT_M_THRESHOLD=4 WMMA_QMM=1", 4, "gemv"),
        ("FORCE_WARP_SIZE=32", 9, "gemm"),
        ("FORCE_WARP_SIZE=64", 9, "gemv"),
    ];
    let kernels = "gemv matmul dequantize gemm";
    expect(&Machine::new("mlx_llama3_q4"), kernels, &cases);
    let small = Machine::with("mlx_llama3_q4", Card { compute_units: 8, ..Card::new("gfx1151") });
    expect(&small, kernels, &[("", 9, "gemv")]);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn the_wide_load_kernels_block() {
    let machine = Machine::new("mlx_llama3_q4");
    let usual = machine.logits("", 1, 1);
    // The first matmul has 256 columns, and 16 lanes take two of them.
    let cases = [
        ("QMV_COLS_PER_BLOCK=4", 32),
        ("QMV_COLS_PER_BLOCK=64", 512),
        ("QMV_TILE_N=32", 256),
        ("QMV_TILE_N=18", 32),
        ("FORCE_LOW_CU=1", 64),
        ("QMV_THREADS_PER_COL=64", 128),
    ];
    for (variables, threads) in cases {
        let seen = machine.step(&prefixed(variables), 1);
        assert_eq!(seen.threads("gemv"), threads, "{variables}");
        assert!(machine.place.read("dump") == usual, "{variables}");
        assert_eq!(
            seen.run.stderr.contains("is ignored: here it takes 16 or 32"),
            variables.contains("THREADS")
        );
    }
    assert_eq!(machine.step("MLX_ROCM_QMV_THREADS_PER_COL=32", 1).threads("gemv"), 256);
}

#[test]
#[ignore = "needs the stand-in's C++ compiler"]
fn gemm_debug_logs_by_its_presence() {
    let machine = Machine::new("mlx_llama3_q4");
    let logs =
        |variables| machine.step(variables, 9).run.stderr.contains("note: [ROCm] gemm: M=9 N=256 K=128 ");
    assert!(!logs(""));
    assert!(logs("MLX_ROCM_GEMM_DEBUG=0"));
}
