//! Makes what a blueprint describes: buffers with their contents, pipelines and bind groups.

use std::collections::HashSet;
use std::num::NonZero;
use std::ops::Index;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, Result, anyhow, ensure};
use celer_core::Rows;
use celer_gpu_runtime::StepShape;
use wgpu::BufferUsages;

use crate::blueprint::{Blueprint, BufferId, Dispatch, Grid};
use crate::device::{Gpu, OUT_OF_MEMORY};
use crate::kernel::Step;
use crate::source::Source;

/// Each thread holds a piece of a weight while it loads, and more than this gain nothing.
const LOADERS: usize = 8;

pub(crate) struct Buffers(Vec<wgpu::Buffer>);

impl Index<BufferId> for Buffers {
    type Output = wgpu::Buffer;

    fn index(&self, id: BufferId) -> &wgpu::Buffer {
        &self.0[id.0]
    }
}

impl Buffers {
    pub(crate) fn new(gpu: &Gpu, blueprint: &Blueprint) -> Result<Self> {
        let most = gpu.device.limits().max_buffer_size;
        ensure!(blueprint.buffers.iter().all(|&bytes| bytes as u64 <= most), OUT_OF_MEMORY);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffers = gpu.guarded(|| {
            Ok(Self(blueprint.buffers.iter().map(|&bytes| gpu.buffer(bytes, usage)).collect()))
        })?;
        for (words, &buffer) in &blueprint.tables {
            gpu.queue.write_buffer(&buffers[buffer], 0, bytemuck::cast_slice(words));
        }
        let matrices = blueprint.matrices.values();
        let pieces: Vec<_> =
            matrices.flat_map(|matrix| matrix.pieces().map(move |bands| (matrix, bands))).collect();
        in_parallel(gpu, &pieces, |(matrix, bands)| {
            let (buffer, offset) = matrix.memory.locate(bands.start);
            gpu.queue.write_buffer(
                &buffers[buffer],
                offset,
                matrix.pack(bands.clone())?.as_flattened().as_flattened(),
            );
            // The wait frees the staging copy, so that weights are never held twice.
            gpu.wait(gpu.queue.submit([]))
        })?;
        Ok(buffers)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0.iter().map(wgpu::Buffer::size).sum()
    }
}

#[derive(Clone)]
pub(crate) struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

impl Pipeline {
    fn new(gpu: &Gpu, source: &Source) -> Result<Self> {
        let (device, label) = (&gpu.device, Some(source.file));
        let text = wgpu::ShaderSource::Wgsl(source.text(gpu.hardware.unrolled)?.into());
        let checks = match gpu.hardware.checked {
            true => wgpu::ShaderRuntimeChecks::checked(),
            false => wgpu::ShaderRuntimeChecks::unchecked(),
        };
        // SAFETY: a kernel's indices follow from sizes that the plan fixed and from a batch that it has checked,
        // and every loop counts up to such a size.
        let module = unsafe {
            device.create_shader_module_trusted(wgpu::ShaderModuleDescriptor { label, source: text }, checks)
        };
        let entry = |(binding, &writable): (u32, &bool)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !writable },
                has_dynamic_offset: false,
                // Stating it spares wgpu a check at every dispatch.
                min_binding_size: NonZero::new(16),
            },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(&source.writable).map(entry).collect();
        let layout =
            device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            label,
            bind_group_layouts: &[Some(&layout)],
            immediate_size: source.arg_bytes as u32,
        });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&pipeline_layout),
            module: &module,
            entry_point: Some("main"),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Ok(Self { pipeline, layout })
    }
}

/// A dispatch that is ready to encode.
pub(crate) struct Command {
    pub(crate) label: String,
    rows: Rows,
    grid: Grid,
    pipeline: wgpu::ComputePipeline,
    bindings: wgpu::BindGroup,
    args: Vec<u32>,
}

impl Command {
    /// Compiles whatever the device has not seen yet.
    pub(crate) fn all(gpu: &Gpu, buffers: &Buffers, dispatches: Vec<Dispatch>) -> Result<Vec<Self>> {
        let sources: Vec<_> = dispatches.iter().map(|dispatch| dispatch.kernel.source()).collect();
        let new: HashSet<_> = sources.iter().filter(|source| !gpu.pipelines.contains_key(source)).collect();
        in_parallel(gpu, &Vec::from_iter(new), |&source| {
            gpu.pipelines.insert(source.clone(), gpu.guarded(|| Pipeline::new(gpu, source))?);
            Ok(())
        })?;
        let commands = dispatches.into_iter().zip(&sources).map(|(dispatch, source)| {
            let pipeline = gpu.pipelines.get(source).context("a kernel was not compiled")?.clone();
            Ok(Self::new(gpu, buffers, dispatch, pipeline))
        });
        commands.collect()
    }

    fn new(
        gpu: &Gpu,
        buffers: &Buffers,
        dispatch: Dispatch,
        Pipeline { pipeline, layout }: Pipeline,
    ) -> Self {
        let Dispatch { label, rows, kernel, grid } = dispatch;
        let entries = (0..).zip(&kernel.bindings).map(|(binding, place)| {
            let (buffer, offset) = (&buffers[place.buffer], place.offset as u64);
            let size = NonZero::new((buffer.size() - offset).min(gpu.hardware.binding_bytes as u64));
            wgpu::BindGroupEntry {
                binding,
                resource: wgpu::BindingResource::Buffer(wgpu::BufferBinding { buffer, offset, size }),
            }
        });
        let entries: Vec<_> = entries.collect();
        let bindings = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: Some(&label),
            layout: &layout,
            entries: &entries,
        });
        Self { label, rows, grid, pipeline, bindings, args: kernel.args }
    }

    /// Its part in a step, if it has one.
    pub(crate) fn in_step(&self, shape: StepShape, longest: usize) -> Option<Work<'_>> {
        let step =
            Step { shape, longest, rows: if self.rows == Rows::Tokens { shape.rows } else { shape.outputs } };
        let grid = (step.rows > 0).then(|| (self.grid)(&step)).filter(|grid| !grid.contains(&0))?;
        Some(Work { command: self, step, grid })
    }
}

/// A command, sized for one step.
pub(crate) struct Work<'a> {
    pub(crate) command: &'a Command,
    step: Step,
    grid: [usize; 3],
}

impl Work<'_> {
    pub(crate) fn encode(&self, pass: &mut wgpu::ComputePass) {
        pass.set_pipeline(&self.command.pipeline);
        pass.set_bind_group(0, &self.command.bindings, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(&[&self.step.args()[..], &self.command.args].concat()));
        let [x, y, z] = self.grid.map(|groups| groups as u32);
        pass.dispatch_workgroups(x, y, z);
    }
}

/// Does every job on a few threads, and stops at the first failure.
fn in_parallel<T: Sync>(gpu: &Gpu, jobs: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let next = AtomicUsize::new(0);
    let worker = || {
        let mut claimed = std::iter::from_fn(|| jobs.get(next.fetch_add(1, Ordering::Relaxed)));
        claimed
            .try_for_each(|job| gpu.guarded(|| work(job)))
            .inspect_err(|_| next.store(jobs.len(), Ordering::Relaxed))
    };
    let threads = thread::available_parallelism().map_or(1, NonZero::get).min(LOADERS).min(jobs.len());
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().map_err(|_| anyhow!("a loading thread panicked"))?)
    })
}
