//! Reads a buffer back from the device.

use std::sync::mpsc;

use anyhow::{Context, Result};
use wgpu::BufferUsages;

use crate::gpu::Gpu;

/// Words on their way from the device to the host.
pub(crate) struct Download {
    buffer: wgpu::Buffer,
    submission: Option<wgpu::SubmissionIndex>,
    mapped: mpsc::Receiver<Result<(), wgpu::BufferAsyncError>>,
}

impl Download {
    /// What a buffer needs in order to be downloaded.
    pub(crate) const USAGE: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);

    /// Submits commands that fill `buffer`.
    pub(crate) fn start(gpu: &Gpu, encoder: wgpu::CommandEncoder, buffer: wgpu::Buffer) -> Self {
        let (sender, mapped) = mpsc::channel();
        encoder.map_buffer_on_submit(&buffer, wgpu::MapMode::Read, .., move |result| {
            // Nobody is listening if the program was dropped first.
            _ = sender.send(result);
        });
        let submission = gpu.queue.submit([encoder.finish()]);
        Self { buffer, submission, mapped }
    }

    /// Waits for the words and decodes them. It also returns the buffer, which can then be used again.
    pub(crate) fn read<T>(self, gpu: &Gpu, decode: impl FnOnce(&[u32]) -> T) -> Result<(T, wgpu::Buffer)> {
        gpu.catch_errors(|| gpu.wait(self.submission))?;
        self.mapped.recv()?.context("the GPU failed during a step")?;
        let result = decode(bytemuck::cast_slice(&self.buffer.get_mapped_range(..)?));
        self.buffer.unmap();
        Ok((result, self.buffer))
    }
}
