//! What the backends add to the benchmark log's `settings` column.

use celer_env_config::{Environment, Settings};

#[test]
fn only_the_tuning_variables_that_are_set_are_recorded() {
    let environment = Environment::from_pairs([
        ("MLX_ROCM_WMMA_QMM", "0"),
        ("MLX_ROCM_MAX_INFLIGHT_MB", "512"),
        ("MLX_ROCM_FORCE_WARP_SIZE", "ignored"),
        ("MLXCEL_FUSED_MOE", "no"),
        ("MLXCEL_FUSED_ROPE_APPEND", "no"),
        ("ROCM_PATH", "/opt/rocm"),
        ("CELER_CUDA_ARCH", "sm_80"),
        ("HF_TOKEN", "secret"),
    ]);
    assert_eq!(
        environment.benchmark_entries(),
        ["MLXCEL_FUSED_MOE=off", "MLX_ROCM_MAX_INFLIGHT_MB=512", "MLX_ROCM_WMMA_QMM=off"]
    );
}

#[test]
fn the_cuda_architecture_is_recorded_under_the_logs_own_name() {
    let entries = |text| Settings::from_pairs([("CELER_CUDA_ARCH", text)]).benchmark_entries();
    assert_eq!(entries("sm_80"), ["portable_kernels=true"]);
    assert!(entries("native").is_empty());
}
