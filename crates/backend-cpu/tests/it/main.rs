//! The CPU backend, seen from outside.

mod conformance;
mod program;
mod threads;

use celer_backend_cpu as _;
use celer_core::{Backend, Device, DeviceOptions, Precision};
use celer_env_config::{CpuLevel, Settings};

fn open(level: Option<CpuLevel>, precision: Precision, threads: usize) -> Box<dyn Device> {
    let mut settings = Settings::default();
    settings.cpu_level = level;
    (Backend::all()[0].open)(&DeviceOptions { settings, precision, threads: Some(threads), by_name: true })
        .unwrap()
}
