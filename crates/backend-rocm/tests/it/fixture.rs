//! Devices, and the settings that reach every kernel.

use std::path::{Path, PathBuf};

use celer_backend_cpu as _;
use celer_backend_rocm as _;
use celer_core::{Backend, Device, DeviceOptions, Precision};
use celer_env_config::Settings;
use celer_env_config::rocm::RocmSettings;
use celer_hip_stand_in::Card;

pub(crate) type Variables<'a> = &'a [(&'a str, &'a str)];

pub(crate) const DEQUANTIZE: Variables =
    &[("MLX_ROCM_WMMA_QMM", "0"), ("MLX_ROCM_QMM_DEQUANT_M_THRESHOLD", "9")];
pub(crate) const GROUPED: Variables =
    &[("MLX_ROCM_GROUPED_PREFILL", "1"), ("MLX_ROCM_GROUPED_PREFILL_MIN_B", "1")];

pub(crate) fn kept(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

pub(crate) fn options(variables: Variables, library_dirs: Vec<PathBuf>) -> DeviceOptions {
    let mut settings = Settings::from_pairs(variables.iter().copied());
    settings.backend_mut::<RocmSettings>().library_dirs = library_dirs;
    settings.kernel_cache = Some(kept("kernels"));
    DeviceOptions { settings, by_name: true, ..DeviceOptions::default() }
}

pub(crate) fn open(name: &str, options: &DeviceOptions) -> anyhow::Result<Box<dyn Device>> {
    let backend = Backend::all().into_iter().find(|known| known.name == name).unwrap();
    (backend.open)(options)
}

pub(crate) fn cpu(precision: Precision) -> Box<dyn Device> {
    open("cpu", &DeviceOptions { precision, threads: Some(1), ..DeviceOptions::default() }).unwrap()
}

pub(crate) fn stand_in(target: &str, variables: Variables) -> Box<dyn Device> {
    let folder = Card::new(target).install(&kept("hip-stand-in")).unwrap();
    open("rocm", &options(variables, vec![folder])).unwrap()
}
