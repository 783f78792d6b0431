//! An open wgpu device, with its compiled kernels and its errors.

use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread;

use anyhow::{Context, Result, anyhow, bail, ensure};
use celer_core::Abilities;
use dashmap::DashMap;
use wgpu::{ErrorFilter, Features};

use crate::adapter::{Hardware, REQUIRED_FEATURES};
use crate::buffer::{MIN_BINDING_BYTES, VEC4_BYTES};
use crate::pipeline::Pipeline;
use crate::source::Variant;

const LOST: &str = "the GPU was lost; start again, or try another backend";
pub(crate) const OUT_OF_MEMORY: &str =
    "the GPU is out of memory; lower --ctx-size or --kv-memory, or use --quantize";

/// Each loading thread holds a piece of a weight, and more threads than this gain nothing.
const MAX_LOADING_THREADS: usize = 8;

/// Clones share the device.
#[derive(Clone)]
pub(crate) struct Gpu {
    pub(crate) adapter: wgpu::Adapter,
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) hardware: Hardware,
    pub(crate) abilities: Abilities,
    pub(crate) pipelines: Arc<DashMap<Variant, Pipeline>>,
    /// Why the device stopped working, once it has.
    lost: Arc<OnceLock<String>>,
}

impl Gpu {
    pub(crate) fn open(adapter: wgpu::Adapter, hardware: Hardware, abilities: Abilities) -> Result<Self> {
        let optional_features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::TIMESTAMP_QUERY;
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: REQUIRED_FEATURES | (adapter.features() & optional_features),
            required_limits: adapter.limits(),
            // SAFETY: the one experimental feature is cooperative matrices, used at a size that the adapter lists.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let name = adapter.get_info().name;
        let (device, queue) = pollster::block_on(request).with_context(|| format!("{name} did not start"))?;
        let lost = watch_for_loss(&device);
        Ok(Self { adapter, device, queue, hardware, abilities, pipelines: Arc::default(), lost })
    }

    /// Does `work`, and fails if wgpu objected to any of it on this thread, or if the device is gone.
    pub(crate) fn catch_errors<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let validation_scope = self.device.push_error_scope(ErrorFilter::Validation);
        let internal_scope = self.device.push_error_scope(ErrorFilter::Internal);
        let memory_scope = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let result = work();
        let memory_error = pollster::block_on(memory_scope.pop());
        let internal_error = pollster::block_on(internal_scope.pop());
        let validation_error = pollster::block_on(validation_scope.pop());

        if let Some(reason) = self.lost.get() {
            // wgpu gives up the device if it cannot allocate for an upload.
            ensure!(!reason.contains(&wgpu::hal::DeviceError::OutOfMemory.to_string()), OUT_OF_MEMORY);
            bail!("{LOST} ({})", reason.trim());
        }
        // A failed allocation is reported first, since it causes the other errors.
        ensure!(memory_error.is_none(), OUT_OF_MEMORY);
        let Some(error) = internal_error.or(validation_error) else { return result };
        let refusal = format!("the GPU refused a command: {}", error.to_string().trim());
        match result {
            Ok(_) => Err(anyhow!(refusal)),
            // The work's own error may say more, as a compiler's message does.
            Err(own_error) => Err(own_error.context(refusal)),
        }
    }

    /// Does every job on a few threads, and stops at the first failure.
    pub(crate) fn in_parallel<T: Sync>(
        &self,
        jobs: &[T],
        work: impl Fn(&T) -> Result<()> + Sync,
    ) -> Result<()> {
        let next_job = AtomicUsize::new(0);
        let worker = || {
            while let Some(job) = jobs.get(next_job.fetch_add(1, Ordering::Relaxed)) {
                if let Err(error) = self.catch_errors(|| work(job)) {
                    next_job.store(jobs.len(), Ordering::Relaxed);
                    return Err(error);
                }
            }
            Ok(())
        };
        let cores = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = cores.min(MAX_LOADING_THREADS).min(jobs.len());
        thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(worker)).collect();
            for worker in workers {
                worker.join().map_err(|_| anyhow!("a loading thread panicked"))??;
            }
            Ok(())
        })
    }

    /// Blocks until a submission is done, and runs the callbacks that were waiting for it.
    pub(crate) fn wait(&self, submission: Option<wgpu::SubmissionIndex>) -> Result<()> {
        let submission = submission.context(LOST)?;
        let wait = wgpu::PollType::Wait { submission_index: Some(submission), timeout: None };
        // wgpu panics if the device is lost during the wait.
        let status = catch_unwind(AssertUnwindSafe(|| self.device.poll(wait)));
        status.map_err(|_| anyhow!(LOST))??;
        Ok(())
    }

    pub(crate) fn buffer(&self, bytes: usize, usage: wgpu::BufferUsages) -> wgpu::Buffer {
        let size = bytes.max(MIN_BINDING_BYTES).next_multiple_of(VEC4_BYTES) as u64;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    }
}

/// Returns a cell that receives the first reason for which the device can no longer be used.
fn watch_for_loss(device: &wgpu::Device) -> Arc<OnceLock<String>> {
    let lost = Arc::new(OnceLock::new());
    let on_loss = lost.clone();
    device.set_device_lost_callback(move |reason, message| {
        on_loss.get_or_init(|| format!("{reason:?} {message}"));
    });
    // wgpu's own handler for an error outside every scope would panic.
    let on_error = lost.clone();
    device.on_uncaptured_error(Arc::new(move |error| {
        on_error.get_or_init(|| error.to_string());
    }));
    lost
}
