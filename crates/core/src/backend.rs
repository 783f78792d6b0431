//! What a backend registers, and what it gives the engine.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use celer_env_config::Settings;

use crate::{Batch, DType, Format, Plan, Quantized, Sampling, StepResult};

/// Every backend gives bit-identical results for a row in all steps of up to this many rows.
///
/// Speculation relies on it: checking draft tokens in such a step gives exactly the logits that decoding them one at
/// a time would. So a GPU takes the same kernel for all these row counts, and its faster ones only above them.
pub const BATCH_INVARIANT_ROWS: usize = 8;

/// A program lets this many steps wait for collection, so that the host can queue one while another runs, along with
/// a draft head's steps before and after each.
pub const MAX_PENDING_STEPS: usize = 16;

/// A way to run models. Register one with `inventory::submit!`.
pub struct Backend {
    /// What `--backend` calls it.
    pub name: &'static str,
    /// Automatic choice tries the highest first.
    pub priority: i32,
    /// Starts the best device, or says why there is none.
    pub open: fn(&DeviceOptions) -> Result<Box<dyn Device>>,
}

inventory::collect!(Backend);

/// Why a backend can't start on a machine that has no such GPU at all. Automatic choice passes over it in silence.
#[derive(Debug)]
pub struct NoSuchGpu(pub &'static str);

impl fmt::Display for NoSuchGpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl std::error::Error for NoSuchGpu {}

impl Backend {
    /// Every linked backend, in the order that automatic choice tries them.
    pub fn all() -> Vec<&'static Self> {
        let mut all: Vec<_> = inventory::iter::<Self>().collect();
        all.sort_by_key(|backend| (std::cmp::Reverse(backend.priority), backend.name));
        all
    }
}

#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    pub settings: Settings,
    pub precision: Precision,
    /// Host threads; all that the process may use, if unset.
    pub threads: Option<usize>,
    /// The user asked for this backend, so a device that only imitates a GPU will do.
    pub by_name: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Precision {
    /// The tuned path, with activations and the cache in whatever type suits the device.
    #[default]
    Fast,
    /// Activations and the cache in f32, for proof.
    F32,
}

/// What a device can do and prefers, as data: nothing else may tell one backend from another.
#[derive(Clone, Debug)]
pub struct Abilities {
    /// The [sets](crate::Provider::set) of providers that it can run.
    pub kernel_sets: &'static [&'static str],
    /// Whatever its providers ask about, such as `avx2` or `sm_90`.
    pub features: Vec<&'static str>,
    pub precision: Precision,
    /// The type of [activations](crate::Kind::Activation).
    pub activation: DType,
    /// The type of paged state that is not [int8](crate::Storage::Int8).
    pub cache: DType,
    /// The fusion rules with a [switch](crate::Switch) that are on unless the user turns them off, by name.
    pub default_switches: &'static [&'static str],
    /// It promises that no switch changes a bit of the logits, even while the other fusion rules are on. Its
    /// providers must then decline any fusion that would round differently from a switched one.
    pub bit_identical_switches: bool,
    /// In steps of up to this many rows, a row's results are bit-identical whatever else is in the step. It is at
    /// least [`BATCH_INVARIANT_ROWS`].
    pub batch_invariant_rows: usize,
    /// A row's results are bit-identical in all steps that have the same [`KernelChoice`](crate::KernelChoice),
    /// other than `BySize`, whatever their size and whatever else is in them.
    pub deterministic: bool,
    /// Whether [`Program::submit`] returns before the step has run, so that the host gains by preparing the next.
    pub asynchronous: bool,
    /// The most rows in a step that are worth the scratch memory.
    pub step_rows: usize,
    /// The most rows that a step of a vision tower can have, whatever memory there is.
    pub max_patches: usize,
    /// In its memory, a dense matrix is padded to a multiple of this many rows and of this many columns.
    pub matrix_alignment: [usize; 2],
    /// Whether state takes up memory only once it is written.
    pub lazy_state: bool,
    /// What it was opened with, for providers that a variable steers.
    pub settings: Settings,
}

impl Abilities {
    /// The feature of the device whose plain kernels define every op. Any other is held against it before it is
    /// trusted with a model.
    pub const REFERENCE: &str = "reference";

    /// The feature of a device that rounds inputs to FP8 for the weights that ask for it. Any other device treats
    /// those weights like the rest.
    pub const FP8_INPUTS: &str = "fp8-inputs";

    pub fn has(&self, feature: &str) -> bool {
        self.features.contains(&feature)
    }

    /// Whether it may round to FP8 the inputs that meet a weight of this format.
    pub fn rounds_to_fp8(&self, format: Format) -> bool {
        self.has(Self::FP8_INPUTS) && matches!(format, Format::Quantized(Quantized { fp8_inputs: true, .. }))
    }
}

/// One started device.
pub trait Device: Send + Sync {
    /// The hardware, in words.
    fn describe(&self) -> String;

    /// All that decides what its kernels compute, beside its abilities and celer itself: the hardware, the
    /// driver, the kernel compiler and the settings that steer them. A check holds for as long as this does.
    fn fingerprint(&self) -> String;

    fn abilities(&self) -> &Abilities;

    /// Bytes that weights, state and scratch could still take.
    fn free_memory(&self) -> Result<u64>;

    /// Packs the plan's weights and prepares its kernels.
    fn load(&self, plan: Plan) -> Result<Box<dyn Program>>;
}

/// A loaded model, which can run any of its graphs. Steps run in the order of submission, and at most [`MAX_PENDING_STEPS`] may wait for collection.
pub trait Program: Send {
    /// Starts a step. It may return before the step is done.
    fn submit(&mut self, batch: &Batch) -> Result<()>;

    /// Lets a step run up to its draws before their settings are known. The next step to be submitted must be this
    /// batch, changed in nothing but those settings. A program may leave all the work until then.
    fn start_without_masks(&mut self, _batch: &Batch) -> Result<()> {
        Ok(())
    }

    /// Waits for the oldest step, and gives its results.
    fn collect(&mut self) -> Result<Vec<StepResult>>;

    /// Prepares now whatever steps of any shape would otherwise have to wait for, such as compiling kernels.
    fn warm_up(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether it can make this draw itself. If not, the caller asks for logits.
    fn can_sample(&self, sampling: &Sampling) -> bool;

    /// Times the kernels of later steps, which may slow them.
    fn start_profile(&mut self) {}

    /// Stops timing, and gives the totals by kernel name.
    fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        Ok(Vec::new())
    }

    /// Memory that it holds outside the host's, for reports.
    fn device_bytes(&self) -> u64 {
        0
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelTime {
    pub name: String,
    pub launches: u64,
    pub time: Duration,
}
