//! Creates a program's buffers, and uploads its tables and weights.

use std::ops::{Index, Range};

use anyhow::{Result, ensure};
use wgpu::BufferUsages;

use crate::buffer::BufferId;
use crate::builder::BufferPlan;
use crate::gpu::{Gpu, OUT_OF_MEMORY};
use crate::matrix::PanelMatrix;

pub(crate) struct Buffers(Vec<wgpu::Buffer>);

/// A part of a weight that is small enough to hold on the host.
struct Upload<'a> {
    matrix: &'a PanelMatrix,
    panels: Range<usize>,
}

impl Index<BufferId> for Buffers {
    type Output = wgpu::Buffer;

    fn index(&self, id: BufferId) -> &wgpu::Buffer {
        &self.0[id.0]
    }
}

impl Buffers {
    pub(crate) fn new(gpu: &Gpu, plan: &BufferPlan) -> Result<Self> {
        let buffers = Self::allocate(gpu, &plan.sizes.0)?;
        for (words, &table) in plan.weights.constants() {
            gpu.queue.write_buffer(&buffers[table], 0, bytemuck::cast_slice(words));
        }
        let mut uploads = Vec::new();
        for matrix in plan.weights.matrices() {
            for panels in matrix.upload_ranges() {
                uploads.push(Upload { matrix, panels });
            }
        }
        gpu.in_parallel(&uploads, |upload| buffers.upload(gpu, upload))?;
        Ok(buffers)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.0.iter().map(wgpu::Buffer::size).sum()
    }

    fn allocate(gpu: &Gpu, sizes: &[usize]) -> Result<Self> {
        let limit = gpu.device.limits().max_buffer_size;
        ensure!(sizes.iter().all(|&bytes| bytes as u64 <= limit), OUT_OF_MEMORY);
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        gpu.catch_errors(|| Ok(Self(sizes.iter().map(|&bytes| gpu.buffer(bytes, usage)).collect())))
    }

    fn upload(&self, gpu: &Gpu, upload: &Upload) -> Result<()> {
        let target = upload.matrix.memory.locate(upload.panels.start);
        let packed = upload.matrix.pack(upload.panels.clone())?;
        gpu.queue.write_buffer(&self[target.buffer], target.offset, bytemuck::cast_slice(&packed));
        drop(packed);
        // The wait frees the staging copy, so that weights are never held twice.
        gpu.wait(gpu.queue.submit([]))
    }
}
