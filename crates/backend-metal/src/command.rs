//! Gives each dispatch its pipeline and its bind group, and encodes it for a step.

use std::collections::HashSet;
use std::num::NonZero;

use anyhow::{Context, Result};
use celer_core::Rows;
use celer_gpu_runtime::StepShape;

use crate::dispatch::{Dispatch, DispatchStep, Grid, GridRule};
use crate::gpu::Gpu;
use crate::pipeline::Pipeline;
use crate::shader::step_args;
use crate::source::Variant;
use crate::upload::Buffers;

/// A dispatch that is ready to encode.
pub(crate) struct Command {
    label: String,
    rows: Rows,
    grid: GridRule,
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    args: Vec<u32>,
}

impl Command {
    /// Prepares each dispatch, and compiles whatever the device has not seen yet.
    pub(crate) fn prepare_all(gpu: &Gpu, buffers: &Buffers, dispatches: Vec<Dispatch>) -> Result<Vec<Self>> {
        let variants: Vec<_> = dispatches.iter().map(|dispatch| dispatch.shader.variant()).collect();
        compile_missing(gpu, &variants)?;
        let mut commands = Vec::new();
        for (dispatch, variant) in dispatches.into_iter().zip(&variants) {
            let pipeline = gpu.pipelines.get(variant).context("a kernel was not compiled")?.clone();
            let bind_group = bind_group(gpu, buffers, &dispatch, &pipeline);
            let Dispatch { label, rows, shader, grid } = dispatch;
            commands.push(Self {
                label,
                rows,
                grid,
                pipeline: pipeline.compiled,
                bind_group,
                args: shader.args,
            });
        }
        Ok(commands)
    }

    /// Sizes the command for a step, unless it has nothing to do there.
    pub(crate) fn sized_for(&self, shape: StepShape, max_context: usize) -> Option<SizedCommand<'_>> {
        let rows = shape.count(self.rows);
        if rows == 0 {
            return None;
        }
        let step = DispatchStep { rows, nominal_rows: shape.nominal_count(self.rows), shape, max_context };
        let grid = (self.grid)(&step);
        if grid.contains(&0) {
            return None;
        }
        Some(SizedCommand { command: self, step, grid })
    }
}

fn compile_missing(gpu: &Gpu, variants: &[Variant]) -> Result<()> {
    let missing: HashSet<_> =
        variants.iter().filter(|variant| !gpu.pipelines.contains_key(variant)).collect();
    gpu.in_parallel(&Vec::from_iter(missing), |&variant| {
        // wgpu returns a pipeline even if compiling failed, and such a one must not be cached.
        let pipeline = gpu.catch_errors(|| Pipeline::compile(&gpu.device, &gpu.hardware, variant))?;
        gpu.pipelines.insert(variant.clone(), pipeline);
        Ok(())
    })
}

fn bind_group(gpu: &Gpu, buffers: &Buffers, dispatch: &Dispatch, pipeline: &Pipeline) -> wgpu::BindGroup {
    let mut entries = Vec::new();
    for (index, binding) in dispatch.shader.bindings.iter().enumerate() {
        let buffer = &buffers[binding.buffer];
        let offset = binding.offset as u64;
        let size = NonZero::new((buffer.size() - offset).min(gpu.hardware.max_binding_bytes as u64));
        entries.push(wgpu::BindGroupEntry {
            binding: index as u32,
            resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }),
        });
    }
    gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: Some(&dispatch.label),
        layout: &pipeline.layout,
        entries: &entries,
    })
}

/// A command with its grid for one step.
pub(crate) struct SizedCommand<'a> {
    command: &'a Command,
    step: DispatchStep,
    grid: Grid,
}

impl SizedCommand<'_> {
    pub(crate) fn label(&self) -> &str {
        &self.command.label
    }

    pub(crate) fn encode(&self, pass: &mut wgpu::ComputePass) {
        let args = [&step_args(self.step.rows, &self.step.shape)[..], &self.command.args].concat();
        let [x, y, z] = self.grid;
        pass.set_pipeline(&self.command.pipeline);
        pass.set_bind_group(0, &self.command.bind_group, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(&args));
        pass.dispatch_workgroups(x as u32, y as u32, z as u32);
    }
}
