//! The Metal backend, and the same kernels on Vulkan, through wgpu.
//!
//! Providers describe a plan as a `Blueprint` of buffers and WGSL kernels, which needs no device. A program
//! makes those once, at load, and then encodes one command buffer a step.

// Kernels run without bounds checks on real GPUs, and only the native APIs can tell how much memory is free.
#![allow(unsafe_code)]

mod adapter;
mod blueprint;
mod device;
mod kernel;
mod matrix;
mod memory;
mod profile;
mod program;
mod providers;
mod resources;
mod source;
#[cfg(test)]
mod tests;

use anyhow::Result;
use celer_core::{Backend, Device, DeviceOptions, inventory};

inventory::submit!(Backend {
    name: "metal",
    priority: 80,
    open: |options| open(wgpu::Backend::Metal, options)
});
inventory::submit!(Backend {
    name: "vulkan",
    priority: 70,
    open: |options| open(wgpu::Backend::Vulkan, options)
});

fn open(api: wgpu::Backend, options: &DeviceOptions) -> Result<Box<dyn Device>> {
    let adapter = adapter::find(api, options.by_name)?;
    let hardware = adapter::Hardware::of(&adapter);
    Ok(Box::new(device::Gpu::open(adapter, hardware, options)?))
}
