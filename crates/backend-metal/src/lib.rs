//! The Metal backend, and the same kernels on Vulkan, through wgpu.
//!
//! Loading a plan has two stages. First it is lowered: each op's provider tells a [`Builder`] which buffers and
//! which WGSL [`Shader`]s it needs. That takes no device, so tests can check every kernel on any machine. Then a
//! program creates those buffers and pipelines, once, and encodes one command buffer for each step.
//!
//! The public items are what a provider needs, whether it is built in or comes from a plugin. Plugins reach them
//! as `celer::plugin::wgsl`.

// Kernels run without bounds checks on real GPUs, and only the native APIs can tell how much memory is free.
#![allow(unsafe_code)]

mod adapter;
mod buffer;
mod builder;
mod command;
mod device;
mod dispatch;
mod download;
mod gpu;
mod kernels;
mod kv_cache;
mod lower;
mod matrix;
mod memory;
mod pipeline;
mod profile;
mod program;
mod provide;
mod providers;
mod shader;
mod source;
#[cfg(test)]
mod tests;
mod unroll;
mod upload;

use anyhow::Result;
use celer_core::{Backend, Device, DeviceOptions};
// `provide!` reaches these through this crate, so that a plugin need not depend on theirs.
pub use celer_core::{Provider, inventory};

pub use self::buffer::BufferId;
pub use self::builder::Builder;
pub use self::dispatch::{DispatchStep, Grid};
pub use self::provide::{Build, KERNEL_SET};
pub use self::shader::Shader;
pub use self::source::Source;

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
    let abilities = device::abilities(&hardware, options);
    Ok(Box::new(gpu::Gpu::open(adapter, hardware, abilities)?))
}
