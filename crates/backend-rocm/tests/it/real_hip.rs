//! AMD's own hipRTC and runtime, which need no GPU to compile kernels or to say that there is none.

use std::collections::BTreeSet;
use std::path::Path;

use celer_conformance::{Level, Options};
use celer_core::{DeviceOptions, Precision};
use celer_env_config::Settings;
use celer_env_config::rocm::RocmSettings;
use celer_gpu_kernels::{Compiler, Gpu};

use crate::code_object;
use crate::fixture::{self, DEQUANTIZE, GROUPED, Variables};
use crate::idle::Idle;
use crate::variants::{self, Gatherer, Origin, Variant};

/// Variants in one compile. Starting hipRTC costs as much as several kernels do.
const JOINED: usize = 64;
const MATRIX_KERNELS: [&str; 5] =
    ["chunked_delta_rule", "delta_terms", "flash_attention", "gemm", "grouped_gemm"];
/// Every kernel that the backend launches.
const KERNELS: &str = "adapt adapter_matrices add attention bidirectional_attention causal_conv \
     chunked_delta_rule clamp_between concat delta_rule delta_terms dequantize embed expand_logits \
     expert_batched_gemv expert_sum flash_attention fused_moe_down fused_moe_up gate gather_gemv gemm gemv \
     group_by_expert grouped_gemm indexer join latent_append layer_norm matmul merge_rows merge_splits \
     mix_streams moe_sum ngram_ids pack permute pool pool_groups position_scale rms_norm rope_append route \
     route_by_token sample scale select_rows selective_scan sparse_attention splice_features standardize \
     store_features stream_weights summarize top_clusters unpack_pixels";

/// What a kernel's machine code is checked for.
#[derive(Debug, PartialEq)]
struct CodeTraits {
    scratch_bytes: u32,
    wave_size: usize,
    has_matrix_instruction: bool,
}

fn options(variables: Variables) -> DeviceOptions {
    let installed = Settings::from_env().backend::<RocmSettings>().library_dirs.clone();
    fixture::options(variables, installed)
}

/// The variants of the full conformance suite, by every strategy and with every width of wave.
fn gather(compiler: &dyn Compiler) -> Vec<Variant> {
    let gatherer = Gatherer::new(compiler);
    let run = |target, options: DeviceOptions, level, filter| {
        let (_, abilities) = celer_backend_rocm::compiling_for(target, &options).unwrap();
        gatherer.run(abilities, level, filter);
    };
    run("gfx1151", options(&[]), Level::Full, "");
    run("gfx1151", options(GROUPED), Level::Full, "expert_matmul/");
    run("gfx1151", options(DEQUANTIZE), Level::Quick, "matmul/");
    run("gfx1151", options(&[("MLX_ROCM_QMV_THREADS_PER_COL", "32")]), Level::Quick, "matmul/q4");
    run("gfx942", options(&[("MLX_ROCM_QMV_THREADS_PER_COL", "64")]), Level::Quick, "matmul/q4");
    run("gfx1151", options(&[("MLXCEL_FUSED_MOE_SGY", "32")]), Level::Quick, "model/experts");
    run("gfx1151", DeviceOptions { precision: Precision::F32, ..options(&[]) }, Level::Quick, "model/");
    assert_eq!(gatherer.driver.loaded(), BTreeSet::from_iter(KERNELS.split_whitespace().map(String::from)));
    gatherer.variants()
}

/// Without `all`, it takes just enough variants to give each kernel's every macro its every value.
fn compile(target: &str, all: bool) {
    let (compiler, _) = celer_backend_rocm::compiling_for(target, &options(&[])).unwrap();
    let gathered = gather(&compiler);
    let chosen = if all { gathered.iter().collect() } else { variants::cover(&gathered) };
    let mut faults = Vec::new();
    for together in chosen.chunks(JOINED) {
        faults.extend(find_faults(&compiler, target, together));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
    println!("{target}: {} of {} variants", chosen.len(), gathered.len());
}

/// Compiles the variants as one text, and describes each kernel whose code is not as it should be.
fn find_faults(compiler: &dyn Compiler, target: &str, together: &[&Variant]) -> Vec<String> {
    let code = compiler.compile("joined.hip", &variants::join(together), &[], &compiler.options()).unwrap();
    let mut compiled = BTreeSet::new();
    let mut faults = Vec::new();
    for kernel in code_object::kernels(&code, target) {
        let Origin { variant, name } = Origin::of(kernel.symbol);
        compiled.insert(variant);
        let expected = CodeTraits {
            scratch_bytes: 0,
            wave_size: if target == "gfx942" { 64 } else { 32 },
            has_matrix_instruction: MATRIX_KERNELS.contains(&name),
        };
        let found = CodeTraits {
            scratch_bytes: kernel.scratch_bytes(),
            wave_size: kernel.wave_size(),
            has_matrix_instruction: kernel.has_matrix_instruction(target),
        };
        if found != expected {
            faults.push(format!("`{name}` has {found:?} with\n{}", together[variant].macros()));
        }
    }
    assert_eq!(compiled.len(), together.len());
    faults
}

macro_rules! targets {
    ($($target:ident),*) => {
        $(mod $target {
            #[test]
            #[ignore = "needs hipRTC"]
            fn each_macro_value_compiles() {
                super::compile(stringify!($target), false);
            }

            #[test]
            #[ignore = "needs hipRTC, and several minutes"]
            fn every_variant_compiles() {
                super::compile(stringify!($target), true);
            }
        })*
    };
}

targets!(gfx1100, gfx1151, gfx1201, gfx942);

#[test]
#[ignore = "needs HIP"]
fn the_runtime_opens_a_gpu_or_says_that_there_is_none() {
    match fixture::open("rocm", &options(&[])) {
        Ok(device) => assert!(Path::new("/dev/kfd").exists() && device.describe().contains("(gfx")),
        Err(error) => assert!(error.to_string().starts_with("HIP found no AMD GPU"), "{error:#}"),
    }
}

#[test]
#[ignore = "needs hipRTC"]
fn the_runtime_survives_a_target_that_it_does_not_know() {
    let cache = tempfile::tempdir().unwrap();
    let driver = Idle::default();
    let options = options(&[("MLX_ROCM_ARCHITECTURES", "gfx9999;gfx90a:xnack+")]);
    let (compiler, abilities) = celer_backend_rocm::compiling_for("gfx1151", &options).unwrap();
    let device = Gpu::new(driver.clone(), compiler, abilities, Some(cache.path().into()));
    let options = Options { level: Level::Quick, filter: "embed/q3".into(), ..Options::default() };
    celer_conformance::run(&device, &device, &options, |_, _, _| {});
    assert!(driver.loaded().contains("embed"));
    assert_eq!(cache.path().read_dir().unwrap().count(), 2 * driver.loaded().len());
}
