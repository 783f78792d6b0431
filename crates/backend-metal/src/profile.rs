//! Times each dispatch. Apple's GPUs take timestamps only between compute passes, so each gets a pass of its own.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use celer_core::KernelTime;
use wgpu::{BufferUsages, CommandEncoder};

use crate::command::SizedCommand;
use crate::download::Download;
use crate::gpu::Gpu;

/// The passes that one query set times.
const PASSES_PER_QUERY_SET: usize = 512;

/// The totals so far, by label.
#[derive(Default)]
pub(crate) struct Profile(BTreeMap<String, KernelTime>);

impl Profile {
    /// Runs what is in `encoder` and then the commands. It returns an encoder for the rest of the step.
    pub(crate) fn run(
        &mut self,
        gpu: &Gpu,
        mut encoder: CommandEncoder,
        commands: &[SizedCommand],
    ) -> Result<CommandEncoder> {
        ensure!(
            gpu.device.features().contains(wgpu::Features::TIMESTAMP_QUERY),
            "this GPU can't time its kernels"
        );
        for commands in commands.chunks(PASSES_PER_QUERY_SET) {
            let times = time_each(gpu, encoder, commands)?;
            for (command, time) in commands.iter().zip(times) {
                self.add(command.label(), time);
            }
            encoder = gpu.device.create_command_encoder(&Default::default());
        }
        Ok(encoder)
    }

    pub(crate) fn totals(self) -> Vec<KernelTime> {
        self.0.into_values().collect()
    }

    fn add(&mut self, label: &str, time: Duration) {
        let total = self.0.entry(label.into()).or_insert_with(|| KernelTime {
            name: label.into(),
            launches: 0,
            time: Duration::ZERO,
        });
        total.launches += 1;
        total.time += time;
    }
}

/// Submits `encoder` with a timed pass for each command, and waits for the times.
fn time_each(gpu: &Gpu, mut encoder: CommandEncoder, commands: &[SizedCommand]) -> Result<Vec<Duration>> {
    let count = 2 * commands.len() as u32;
    let queries = gpu.device.create_query_set(&wgpu::QuerySetDescriptor {
        label: None,
        ty: wgpu::QueryType::Timestamp,
        count,
    });
    for (index, command) in (0..).zip(commands) {
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set: &queries,
            beginning_of_pass_write_index: Some(2 * index),
            end_of_pass_write_index: Some(2 * index + 1),
        });
        let mut pass =
            encoder.begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        command.encode(&mut pass);
    }

    let bytes = count as usize * size_of::<u64>();
    let resolved = gpu.buffer(bytes, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC);
    let readable = gpu.buffer(bytes, Download::USAGE);
    encoder.resolve_query_set(&queries, 0..count, &resolved, 0);
    encoder.copy_buffer_to_buffer(&resolved, 0, &readable, 0, bytes as u64);
    let download = gpu.catch_errors(|| Ok(Download::start(gpu, encoder, readable)))?;
    let (timestamps, _) = download.read(gpu, bytemuck::pod_collect_to_vec::<u32, [u64; 2]>)?;

    let nanos_per_tick = gpu.queue.get_timestamp_period();
    let mut times = Vec::new();
    for [start, end] in timestamps {
        let ticks = end.saturating_sub(start);
        times.push(Duration::from_nanos((ticks as f32 * nanos_per_tick) as u64));
    }
    Ok(times)
}
