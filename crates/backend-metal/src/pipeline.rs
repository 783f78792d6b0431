//! Compiles one variant of a kernel.

use std::num::NonZero;

use anyhow::{Result, bail};

use crate::adapter::Hardware;
use crate::buffer::MIN_BINDING_BYTES;
use crate::source::Variant;

#[derive(Clone)]
pub(crate) struct Pipeline {
    pub(crate) compiled: wgpu::ComputePipeline,
    pub(crate) layout: wgpu::BindGroupLayout,
}

impl Pipeline {
    pub(crate) fn compile(device: &wgpu::Device, hardware: &Hardware, variant: &Variant) -> Result<Self> {
        let label = Some(variant.kernel.name);
        let module = shader_module(device, hardware, variant)?;
        check_compiled(&module, variant)?;
        let layout = bind_group_layout(device, variant);
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: variant.arg_bytes as u32,
        });
        let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                // The built-in kernels write workgroup memory before they read it. A plugin's may rely on the zeros
                // that WGSL promises.
                zero_initialize_workgroup_memory: !variant.kernel.trusted,
            },
            cache: None,
        });
        Ok(Self { compiled, layout })
    }
}

fn shader_module(
    device: &wgpu::Device,
    hardware: &Hardware,
    variant: &Variant,
) -> Result<wgpu::ShaderModule> {
    let descriptor = wgpu::ShaderModuleDescriptor {
        label: Some(variant.kernel.name),
        source: wgpu::ShaderSource::Wgsl(variant.text(hardware.unroll_loops)?.into()),
    };
    if hardware.check_bounds || !variant.kernel.trusted {
        return Ok(device.create_shader_module(descriptor));
    }
    // SAFETY: a built-in kernel's indices follow from sizes that the plan fixed and from a batch that the plan has
    // checked, and every loop counts up to such a size.
    Ok(unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) })
}

/// Fails with the compiler's own message, which wgpu's error leaves out.
fn check_compiled(module: &wgpu::ShaderModule, variant: &Variant) -> Result<()> {
    for message in pollster::block_on(module.get_compilation_info()).messages {
        if message.message_type == wgpu::CompilationMessageType::Error {
            bail!("kernel `{}` did not compile: {}", variant.kernel.name, message.message.trim());
        }
    }
    Ok(())
}

fn bind_group_layout(device: &wgpu::Device, variant: &Variant) -> wgpu::BindGroupLayout {
    let mut entries = Vec::new();
    for (index, &writable) in variant.writable.iter().enumerate() {
        entries.push(wgpu::BindGroupLayoutEntry {
            binding: index as u32,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !writable },
                has_dynamic_offset: false,
                // Stating a minimum spares wgpu a check at every dispatch.
                min_binding_size: NonZero::new(MIN_BINDING_BYTES as u64),
            },
            count: None,
        });
    }
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: Some(variant.kernel.name),
        entries: &entries,
    })
}
