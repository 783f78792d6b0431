//! What can be checked of the CUDA backend with no GPU. `celer doctor --backend cuda` checks the rest.

// The driver that runs nothing still has to hand out host memory.
#![allow(unsafe_code)]

mod idle;
mod shared_memory;
mod warm_up;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use celer_conformance::{Level, Options};
use celer_core::DeviceOptions;
use celer_env_config::Settings;

use crate::idle::Idle;

/// The name of every kernel in both crates' source.
fn kernel_names() -> BTreeSet<String> {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut names = BTreeSet::new();
    for folder in ["kernels", "../gpu-kernels/kernels"] {
        for file in fs::read_dir(here.join(folder)).unwrap() {
            let text = fs::read_to_string(file.unwrap().path()).unwrap();
            for marker in ["\nKERNEL(", "\nGLOBAL_KERNEL("] {
                names.extend(text.split(marker).skip(1).map(first_function_name));
            }
        }
    }
    names
}

/// The first lower-case word that a parenthesis follows.
fn first_function_name(source: &str) -> String {
    let mut called = source.split_whitespace().filter_map(|word| Some(word.split_once('(')?.0));
    called.find(|name| name.starts_with(char::is_lowercase)).unwrap().to_owned()
}

/// Takes the conformance cases that match `filters` through the real providers and compiler.
fn compile(architecture: u32, filters: &[&str]) -> BTreeSet<String> {
    let driver = Idle::default();
    let options = DeviceOptions { settings: Settings::from_env(), ..DeviceOptions::default() };
    let device = celer_backend_cuda::device(driver.clone(), architecture, &options).unwrap();
    for filter in filters {
        let options = Options { level: Level::Quick, filter: filter.to_string(), ..Options::default() };
        // Nothing runs, so the results mean nothing. Only a kernel that doesn't compile is a failure here.
        let report = celer_conformance::run(&device, &device, &options, |_, _, _| {}).to_string();
        assert!(!report.contains("kernel `"), "{report}");
    }
    driver.loaded()
}

/// A few cases that between them use every kernel and every kind of code.
const COVERING: &[&str] = &[
    "adapt/add",
    "adapter_matrices/2x3",
    "fusion/adapters/one-projection",
    "model/experts",
    "model/two-formats",
    "scale/96/exact/capped",
    "concat/3x",
    "causal_conv/96x4",
    "delta_rule/2x16",
    "selective_scan/2x16-on-4x32/stale",
    "position_scale/96",
    "permute/experts/1x96",
    "layer_norm/37",
    "bidirectional_attention/2-on-2x32/",
    "bidirectional_attention/3-on-1x24/",
    "pool/37/",
    "fusion/tower",
    "clamp/37",
    "standardize/37",
    "looks-ahead",
    "m-rope",
    "ngram_ids/4",
    "route_by_token/2",
    "pool_groups/48",
    "sparse_attention/latent",
    "stream_weights/4/block",
    "mix_streams/4x37",
    "sampling/draws",
    "attention/3-on-1x24",
    "fusion/latent",
    "expand_logits/",
    "top_clusters/",
    "attention/2-on-2x128/int8",
    "head_matmul/bf16",
    "matmul/nvfp4/75x384",
    "matmul/mxfp8/80x384",
    "matmul/q3g64-bf16/80x384",
    "matmul/q8g64-bf16/80x384",
    "matmul/f16/75x384",
    "matmul/q4_k/80x768",
    "matmul/q6_k/75x768",
    "matmul/iq3_s/75x768",
    "matmul/w8a8g128-f32/75x384",
];

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles() {
    assert_eq!(compile(90, COVERING), kernel_names());
    let ampere = compile(80, &["expert_matmul/q4g64", "attention/2-on-2x128"]);
    for tuned in ["megakernel", "gemm", "decode_attention", "prefill_attention"] {
        assert!(ampere.contains(tuned), "{tuned} was not compiled for sm_80");
    }
    // No NVRTC knows this architecture, so its kernels are PTX.
    assert!(compile(990, &["rms_norm/96"]).contains("rms_norm"));
}

#[test]
#[ignore = "needs NVRTC, and takes some minutes"]
fn all_variants_of_the_quick_suite_compile() {
    for architecture in [80, 90] {
        assert!(compile(architecture, &[""]).contains("megakernel"));
    }
}
