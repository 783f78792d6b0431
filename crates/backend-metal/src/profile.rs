//! Times each dispatch, in a pass of its own, since Apple's GPUs take timestamps only between passes.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use celer_core::KernelTime;
use wgpu::{BufferUsages, CommandEncoder};

use crate::device::Gpu;
use crate::program::Download;
use crate::resources::Work;

/// Passes that one set of queries times.
const PASSES: usize = 512;

/// Launches and time, by label.
#[derive(Default)]
pub(crate) struct Profile(BTreeMap<String, (u64, Duration)>);

impl Profile {
    /// Runs what is in `encoder` and then the work, and gives an encoder for the rest of the step.
    pub(crate) fn run(
        &mut self,
        gpu: &Gpu,
        mut encoder: CommandEncoder,
        work: &[Work],
    ) -> Result<CommandEncoder> {
        ensure!(
            gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY),
            "this GPU can't time its kernels"
        );
        for work in work.chunks(PASSES) {
            let (count, bytes) = (2 * work.len() as u32, 16 * work.len());
            let queries = gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
                label: None,
                ty: wgpu::QueryType::Timestamp,
                count,
            });
            for (index, work) in (0..).zip(work) {
                let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
                    query_set: &queries,
                    beginning_of_pass_write_index: Some(2 * index),
                    end_of_pass_write_index: Some(2 * index + 1),
                });
                work.encode(
                    &mut encoder
                        .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes }),
                );
            }
            let resolved = gpu.buffer(bytes, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
            let readable = gpu.buffer(bytes, Download::USAGE);
            encoder.resolve_query_set(&queries, 0..count, &resolved, 0);
            encoder.copy_buffer_to_buffer(&resolved, 0, &readable, 0, bytes as u64);
            let download = gpu.guarded(|| Ok(Download::start(gpu, encoder, readable)))?;
            let (times, _) = download.finish(gpu, bytemuck::pod_collect_to_vec::<u32, [u64; 2]>)?;
            for (work, [start, end]) in work.iter().zip(times) {
                let (launches, time) = self.0.entry(work.command.label.clone()).or_default();
                *launches += 1;
                *time += Duration::from_nanos(
                    (end.saturating_sub(start) as f32 * gpu.queue.get_timestamp_period()) as u64,
                );
            }
            encoder = gpu.device.create_command_encoder(&Default::default());
        }
        Ok(encoder)
    }

    pub(crate) fn totals(self) -> Vec<KernelTime> {
        self.0.into_iter().map(|(name, (launches, time))| KernelTime { name, launches, time }).collect()
    }
}
