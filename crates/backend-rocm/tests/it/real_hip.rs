//! AMD's own hipRTC and runtime, which need no GPU to compile kernels or to say that there is none.

use std::collections::BTreeSet;
use std::path::Path;
use std::ptr::NonNull;

use anyhow::{Result, ensure};
use celer_conformance::{Level, Options};
use celer_core::DeviceOptions;
use celer_env_config::Settings;
use celer_gpu_kernels::{Address, Driver, Handle, Hardware, Stream};

use crate::code_object::CodeObject;
use crate::fixture::{self, DEQUANTIZE, GROUPED, Variables};
use crate::idle::Idle;

const TARGETS: [&str; 4] = ["gfx1100", "gfx1151", "gfx1201", "gfx942"];
const MATRIX_KERNELS: [&str; 3] = ["flash_attention", "gemm", "grouped_gemm"];
const KERNELS: &str = "add attention causal_conv concat delta_rule dequantize embed expert_batched_gemv expert_sum \
     flash_attention fused_moe_down fused_moe_up gate gather_gemv gemm gemv grouped_gemm list_items narrow pack pick \
     product rms_norm rope_append route scale select_rows weigh_experts";

fn options(variables: Variables) -> DeviceOptions {
    fixture::options(variables, Settings::from_env().rocm.library_dirs)
}

/// Examines each code object, and runs nothing.
struct Examiner(Idle, &'static str);

impl Driver for Examiner {
    fn load(&self, code: &[u8], entry: &str) -> Result<Handle> {
        let (object, target) = (CodeObject::new(code), self.1);
        ensure!(object.is_for(target), "it is for another target");
        ensure!(
            object.has(".wavefront_size", if target == "gfx942" { 64 } else { 32 }),
            "its waves are wrong"
        );
        ensure!(object.has(".private_segment_fixed_size", 0), "it spills to scratch");
        let multiplies = object.has_matrix_instruction(target);
        ensure!(multiplies == MATRIX_KERNELS.contains(&entry), "matrix instructions: {multiplies}");
        self.0.load(code, entry)
    }
    fn hardware(&self) -> &Hardware {
        self.0.hardware()
    }
    fn free_memory(&self) -> Result<u64> {
        self.0.free_memory()
    }
    fn allocate(&self, bytes: usize) -> Result<Address> {
        self.0.allocate(bytes)
    }
    fn release(&self, _: Address) {}
    fn allocate_pinned(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.0.allocate_pinned(bytes)
    }
    unsafe fn release_pinned(&self, _: NonNull<u8>) {}
    fn stream(&self) -> Result<Box<dyn Stream>> {
        self.0.stream()
    }
}

/// Takes conformance cases through the real providers and compiler. Every kernel must be among them.
fn compile(target: &'static str, level: Level, arms: &[(Variables, &[&str])]) {
    let (driver, mut failures) = (Idle::default(), Vec::new());
    for &(variables, filters) in arms {
        let examiner = Examiner(driver.clone(), target);
        let device = celer_backend_rocm::compiling_for(examiner, target, &options(variables)).unwrap();
        for filter in filters {
            let options = Options { level, filter: filter.to_string(), jobs: 1, ..Options::default() };
            // Nothing runs, so the results mean nothing. Only a kernel that is refused is a failure here.
            let report = celer_conformance::run(&device, &device, &options, |_, _, _| {}).to_string();
            failures.extend(report.lines().filter(|line| line.contains("kernel `")).map(String::from));
        }
    }
    assert!(failures.is_empty(), "for {target}:\n{}", failures.join("\n"));
    assert_eq!(
        driver.loaded(),
        BTreeSet::from_iter(KERNELS.split_whitespace().map(String::from)),
        "for {target}"
    );
}

/// Every kernel for every target, and each kind of weight for one of them.
#[test]
#[ignore = "needs hipRTC"]
fn each_kernel_compiles() {
    let common =
        ["model/experts", "attention/2-on-2x128", "scale/", "causal_conv/", "delta_rule/", "sampling/"];
    let formats = [
        ["linear/q3", "linear/nvfp4"],
        ["linear/q6", "linear/f16"],
        ["linear/q2", "linear/mxfp8"],
        ["linear/q5", "linear/q8"],
    ];
    for (target, formats) in TARGETS.into_iter().zip(formats) {
        let rare = [DEQUANTIZE, GROUPED, &[("MLXCEL_FUSED_MOE", "0")]].concat();
        let filters = [&common[..], &formats].concat();
        compile(
            target,
            Level::Quick,
            &[(&[], &filters), (&rare, &["gated_expert_linear/q4", "linear/ 528x64"])],
        );
    }
}

fn compile_every_variant(target: &'static str) {
    let wide = [("MLX_ROCM_QMV_THREADS_PER_COL", "32"), ("MLX_ROCM_GATHER_QMV_THREADS_PER_COL", "64")];
    let arms: [(Variables, &[&str]); 4] =
        [(&[], &[""]), (DEQUANTIZE, &["linear/"]), (GROUPED, &["expert_linear/"]), (&wide, &["linear/q4"])];
    compile(target, Level::Full, &arms);
}

macro_rules! every_variant {
    ($($target:ident),*) => {
        mod every_variant {$(
            #[test]
            #[ignore = "needs hipRTC, and several minutes"]
            fn $target() {
                super::compile_every_variant(stringify!($target));
            }
        )*}
    };
}

every_variant!(gfx1100, gfx1151, gfx1201, gfx942);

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
    let (cache, driver) = (tempfile::tempdir().unwrap(), Idle::default());
    let mut options = options(&[("MLX_ROCM_ARCHITECTURES", "gfx9999;gfx90a:xnack+")]);
    options.settings.kernel_cache = Some(cache.path().into());
    let device = celer_backend_rocm::compiling_for(driver.clone(), "gfx1151", &options).unwrap();
    let options = Options { level: Level::Quick, filter: "embed/q3".into(), ..Options::default() };
    celer_conformance::run(&device, &device, &options, |_, _, _| {});
    assert!(driver.loaded().contains("embed"));
    assert_eq!(cache.path().read_dir().unwrap().count(), 2 * driver.loaded().len());
}
