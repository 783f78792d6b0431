//! A started adapter, with its compiled kernels and its errors.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, bail, ensure};
use celer_core::{Abilities, DType, Device, DeviceOptions, Plan, Precision, Program};
use dashmap::DashMap;
use wgpu::{ErrorFilter, Features};

use crate::adapter::{Hardware, NEEDED};
use crate::program::GpuProgram;
use crate::providers::{MATRICES, SET};
use crate::resources::Pipeline;
use crate::source::Source;

const LOST: &str = "the GPU was lost; start again, or try another backend";
pub(crate) const OUT_OF_MEMORY: &str =
    "the GPU is out of memory; lower --ctx-size or --kv-memory, or use --quantize";

/// Clones share the device.
#[derive(Clone)]
pub(crate) struct Gpu {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) hardware: Hardware,
    pub(crate) abilities: Abilities,
    pub(crate) pipelines: Arc<DashMap<Source, Pipeline>>,
    adapter: wgpu::Adapter,
    /// Why the device stopped working, once it has.
    lost: Arc<OnceLock<String>>,
}

pub(crate) fn abilities(hardware: &Hardware, options: &DeviceOptions) -> Abilities {
    /// A row of logits, in the largest vocabularies. A step's logits must fit one binding.
    const WIDEST_ROW: usize = 1 << 20;
    let fast = options.precision == Precision::Fast;
    Abilities {
        kernel_sets: &[SET],
        features: if fast && hardware.matrix_side.is_some() { vec![MATRICES] } else { Vec::new() },
        precision: options.precision,
        activation: DType::F32,
        cache: if fast { DType::F16 } else { DType::F32 },
        default_switches: &[],
        bit_identical_switches: false,
        batch_invariant_rows: celer_core::BATCH_INVARIANT_ROWS,
        asynchronous: true,
        step_rows: (hardware.binding_bytes / WIDEST_ROW).clamp(1, 512),
        lazy_state: false,
        settings: options.settings.clone(),
    }
}

impl Gpu {
    pub(crate) fn open(adapter: wgpu::Adapter, hardware: Hardware, options: &DeviceOptions) -> Result<Self> {
        let wanted = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::TIMESTAMP_QUERY;
        let request = adapter.request_device(&wgpu::DeviceDescriptor {
            required_features: NEEDED | (adapter.features() & wanted),
            required_limits: adapter.limits(),
            // SAFETY: the one experimental feature is cooperative matrices, used at a size that the adapter lists.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        });
        let name = adapter.get_info().name;
        let (device, queue) = pollster::block_on(request).with_context(|| format!("{name} did not start"))?;
        let lost = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (lost.clone(), lost.clone());
        device.set_device_lost_callback(move |reason, message| {
            drop(on_loss.set(format!("{reason:?} {message}")))
        });
        // wgpu's own handler would panic.
        device.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        let abilities = abilities(&hardware, options);
        Ok(Self { device, queue, hardware, abilities, pipelines: Arc::default(), adapter, lost })
    }

    /// Does `work`, and fails if wgpu objected to any of it on this thread, or if the device is gone.
    pub(crate) fn guarded<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let result = work();
        // A failed allocation comes first, since it causes the others.
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        if let Some(reason) = self.lost.get() {
            // wgpu gives up the device if it can't allocate for an upload.
            ensure!(!reason.contains(&wgpu::hal::DeviceError::OutOfMemory.to_string()), OUT_OF_MEMORY);
            bail!("{LOST} ({})", reason.trim());
        }
        match errors.first() {
            Some(wgpu::Error::OutOfMemory { .. }) => bail!(OUT_OF_MEMORY),
            Some(error) => bail!("the GPU refused a command: {error}"),
            None => result,
        }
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
        // A binding must hold at least one element of any type.
        let size = bytes.max(1).next_multiple_of(16) as u64;
        self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage,
            mapped_at_creation: false,
        })
    }
}

impl Device for Gpu {
    fn describe(&self) -> String {
        let info = self.adapter.get_info();
        let matrices = self.hardware.matrix_side.map_or("no".into(), |side| format!("{side}x{side}"));
        let software = if info.device_type == wgpu::DeviceType::Cpu { "software, " } else { "" };
        format!("{} ({software}{matrices} matrix instructions)", info.name)
    }

    fn fingerprint(&self) -> String {
        format!("{:?} {:?}", self.adapter.get_info(), self.hardware)
    }

    fn abilities(&self) -> &Abilities {
        &self.abilities
    }

    fn free_memory(&self) -> Result<u64> {
        crate::memory::free(&self.adapter, &self.device)
    }

    fn load(&self, plan: Plan) -> Result<Box<dyn Program>> {
        Ok(Box::new(self.guarded(|| GpuProgram::new(self.clone(), plan))?))
    }
}
