//! The stages from a model's name to an engine.

mod adapters;
mod drafting;
mod finding;
mod memory;
mod vision;

use std::path::Path;

use anyhow::{Context, Result, ensure};
use celer_checkpoint::{BindOptions, Checkpoint, VisionPart};
use celer_conformance::SpotCheck;
use celer_core::{GraphId, Module, NamedGraph, OwnHead, Plan, PlanOptions, Precision, ops};
use celer_engine::{Engine, EngineCore, Pooled, Repeatability, VisionOptions};
use tracing::subscriber::{NoSubscriber, with_default};

pub use self::finding::open_checkpoint;
pub(crate) use self::memory::{MemoryNeeds, MemoryUse};
use self::vision::Seeing;
use crate::limits::Sizing;
use crate::{Device, KvCache, LoadOptions, Prompter};

/// A model that has been found and checked against its files, with a device to run on. No weight is read yet.
pub struct Loader {
    checkpoint: Checkpoint,
    module: Module,
    seeing: Seeing,
    vocab: usize,
    device: Device,
    options: LoadOptions,
    longest: Option<usize>,
    /// The device has passed the check of this model's kernels.
    checked: bool,
}

impl Loader {
    /// Opens a folder, a GGUF file, `ollama:NAME` in Ollama's store, or a Hugging Face `owner/name[:TYPE][@revision]`,
    /// which is downloaded unless it is cached.
    ///
    /// If the options name no backend, it takes the best one that starts and gives correct results for this model's kernels.
    pub fn open(model: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        if options.backend.is_some() {
            return Self::open_with(model.as_ref(), options, Device::choose);
        }
        let mut loader =
            Self::open_with(model.as_ref(), options, |options| Device::best_below(None, options))?;
        while let Err(reason) = loader.check_candidate() {
            tracing::warn!("passing over {}: {reason:#}", loader.device.backend_name());
            loader.device = Device::best_below(Some(&loader.device), &loader.options)?;
            loader.fit_tower()?;
        }
        loader.device.announce();
        Ok(loader)
    }

    /// Like [`open`](Self::open), on a device that has already started.
    pub fn open_on(device: &Device, model: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        Self::open_with(model.as_ref(), options, |_| Ok(device.clone()))
    }

    fn open_with(
        model: &Path,
        options: LoadOptions,
        device: impl FnOnce(&LoadOptions) -> Result<Device>,
    ) -> Result<Self> {
        adapters::check_names(&options)?;
        let checkpoint = open_checkpoint(model, &options)?;
        let (module, seeing) = vision::bind_with_tower(&checkpoint, &options)?;
        if let Some(asked) = options.context.filter(|&asked| asked > checkpoint.context()) {
            let most = module.max_length.unwrap_or(usize::MAX);
            ensure!(asked <= most, "the model can read at most {most} tokens, not {asked}; lower --ctx-size");
            tracing::warn!(
                "the model was made for a context of {} tokens, not {asked}",
                checkpoint.context()
            );
        }
        let mut loader = Self {
            checkpoint,
            vocab: module.vocab()?,
            module,
            seeing,
            device: device(&options)?,
            options,
            longest: None,
            checked: false,
        };
        loader.fit_tower()?;
        Ok(loader)
    }

    /// Promises that no prompt and its reply will be longer than this, so that no more memory is taken.
    pub fn for_length(mut self, tokens: usize) -> Self {
        if let Some(vision) = &mut self.module.vision {
            vision.tile_tokens = vision.tile_tokens.min(tokens.max(1));
            vision.feature_rows =
                vision.feature_rows.min(tokens.saturating_mul(self.options.sequences).max(1));
        }
        Self { longest: Some(tokens), ..self }
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(crate) fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// The most tokens in a sequence, if memory allows.
    pub fn context(&self) -> usize {
        self.options.context.unwrap_or(self.checkpoint.context())
    }

    /// Token ids are below this.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// Whether the model can generate text. If not, it embeds or reranks.
    pub fn generates(&self) -> bool {
        self.checkpoint.generates()
    }

    /// Whether the device will round some of the model's activations to FP8.
    pub fn has_fp8_inputs(&self) -> bool {
        self.module.has_fp8_inputs(self.device.abilities())
    }

    /// Reads the tokenizer and the chat template.
    pub fn prompter(&self) -> Result<Prompter> {
        let width = self.module.shape(self.module.main().outputs[0].value).width;
        let prompter = Prompter::load(&self.checkpoint, &self.options, width)?;
        let adapters = self.adapter_prompters(&prompter)?;
        Ok(Prompter { sight: self.sight(&prompter.tokenizer), adapters, ..prompter })
    }

    /// The bytes of matmul weights that a step of this many tokens reads, assuming that the tokens choose experts
    /// evenly. Divided by the time of a step, it is the memory bandwidth that decoding achieves.
    pub fn bytes_per_step(&self, tokens: usize) -> Result<f64> {
        let mut bytes = 0.0;
        for node in &self.module.main().nodes {
            let Some(matmul) = node.attrs(ops::MATMUL) else { continue };
            let mut share_read = 1.0;
            if let Some(ids) = matmul.inputs(&node.inputs)?.expert_ids {
                let share_chosen = self.module.shape(ids).width as f64 / matmul.stack.matrices() as f64;
                share_read -= (1.0 - share_chosen).powf(tokens as f64);
            }
            bytes += self.module.weight(matmul.weight)?.bytes() as f64 * share_read;
        }
        Ok(bytes)
    }

    /// Chooses a kernel for each op. The model need not fit in memory.
    ///
    /// The plan displays as the table that `celer inspect --plan` prints. Its fields are the planner's own, and may
    /// change between releases.
    pub fn plan(&self) -> Result<Plan> {
        let options = self.plan_options();
        Plan::new(self.module.clone(), self.device.abilities(), self.sizing().wanted()?, &options)
    }

    /// Reads the weights into the device, unless they would not fit or a GPU fails the check of their kernels.
    pub fn engine(self) -> Result<Engine> {
        self.measured_engine().map(|(engine, _)| engine)
    }

    pub(crate) fn measured_engine(mut self) -> Result<(Engine, MemoryUse)> {
        if self.has_optional_head() && with_default(NoSubscriber::new(), || self.fitted_plan()).is_err() {
            let sized_vision = self.module.vision.take();
            self.module = bind(&self.checkpoint, self.seeing.as_ref().ok(), OwnHead::Unused, &self.options)?;
            self.module.vision = sized_vision;
            choose_cache(&mut self.module, &self.options)?;
            tracing::info!("there is no room for the checkpoint's draft head, so it is left out");
        }
        let drafter = self.drafter()?;
        let plan = self.fitted_plan()?;
        let backend = self.device.backend_name();
        self.check_kernels(&plan).with_context(|| format!("the {backend} backend can't run this model"))?;
        let lazy_state = self.device.abilities().lazy_state;
        let options = celer_engine::Options {
            states: self.module.states.clone(),
            limits: plan.limits.clone(),
            vocab: self.vocab(),
            adapters: self.module.adapters,
            prefix_cache: self.options.prefix_cache,
            asynchronous: self.device.abilities().asynchronous,
            uncommitted_bytes: if lazy_state { self.sizing().bytes(&plan.limits) } else { 0 },
            repeatability: self.repeatability(),
            pooled: self.pooled(),
            vision: VisionOptions::of(&self.module),
        };
        let memory = self.memory_use(&plan)?;
        let mut program = self.device.as_ref().load(plan)?;
        if self.options.warm_up {
            program.warm_up()?;
        }
        let mut engine = EngineCore::new(program, options)?;
        if let Some(drafter) = drafter {
            engine = engine.with_drafter(drafter);
        }
        Ok((engine.into(), memory))
    }

    /// The plan with a cache that fits the device's free memory.
    fn fitted_plan(&self) -> Result<Plan> {
        let mut plan = self.plan()?;
        let weights = self.weight_bytes()? + self.adapter_bytes(&plan)?;
        let scratch = plan.scratch_bytes as u64;
        // Scratch depends only on the sizes of a step, which fitting leaves as they are.
        plan.limits = self.sizing().fit(&plan.limits, weights, scratch, self.device.free_memory()?)?;
        Ok(plan)
    }

    fn pooled(&self) -> Option<Pooled> {
        /// An encoder is narrow, so it takes more rows than a decoder does to keep a device busy.
        const ENCODER_STEP_FACTOR: usize = 4;
        let output = self.module.find_output(GraphId::MAIN, NamedGraph::POOLED).ok()?;
        let abilities = self.device.abilities();
        let is_wide = self.module.states.paged.is_empty() && abilities.asynchronous;
        let step_rows = abilities.step_rows * if is_wide { ENCODER_STEP_FACTOR } else { 1 };
        Some(Pooled { output, needs_whole_texts: self.module.main().needs_whole_texts(), step_rows })
    }

    fn repeatability(&self) -> Repeatability {
        if self.device.abilities().batch_invariant_rows == usize::MAX {
            Repeatability::Inherent
        } else if self.options.deterministic {
            Repeatability::Deterministic
        } else {
            Repeatability::WhenAlone
        }
    }

    fn plan_options(&self) -> PlanOptions {
        PlanOptions {
            settings: self.options.settings.clone(),
            no_fuse: self.options.no_fuse,
            prefer: None,
            deterministic: self.options.deterministic,
        }
    }

    /// Checks a device that automatic choice has come to.
    fn check_candidate(&mut self) -> Result<()> {
        if !self.device.needs_check() {
            return Ok(());
        }
        // `engine` plans again, with the final sizes. It gives the planner's notes, and any error: an op with no
        // kernel is no reason to move to a slower backend unasked.
        match with_default(NoSubscriber::new(), || self.plan()) {
            Ok(plan) => self.check_kernels(&plan),
            Err(_) => Ok(()),
        }
    }

    fn check_kernels(&mut self, plan: &Plan) -> Result<()> {
        if !self.checked && self.device.needs_check() {
            let options = self.plan_options();
            self.device.pass(&SpotCheck::new(&self.module, plan, &options)?, &self.options)?;
            self.checked = true;
        }
        Ok(())
    }

    fn weight_bytes(&self) -> Result<u64> {
        self.module.declared().iter().map(|&(param, _)| Ok(self.module.weight(param)?.bytes() as u64)).sum()
    }

    fn sizing(&self) -> Sizing<'_> {
        Sizing {
            options: &self.options,
            states: &self.module.states,
            abilities: self.device.abilities(),
            trained_context: self.checkpoint.context(),
            longest: self.longest,
            drafts: self.drafts(),
            pooled: self.pooled(),
            vision: self.module.vision.as_ref(),
        }
    }
}

/// The model as the options ask for it, with its draft head and its kind of cache.
fn bind_module(
    checkpoint: &Checkpoint,
    vision: Option<&VisionPart>,
    options: &LoadOptions,
) -> Result<Module> {
    let mut module = drafting::bind_with_head(checkpoint, vision, options)?;
    choose_cache(&mut module, options)?;
    Ok(module)
}

/// The checkpoint's graphs, with their weights.
fn bind(
    checkpoint: &Checkpoint,
    vision: Option<&VisionPart>,
    own_head: OwnHead,
    options: &LoadOptions,
) -> Result<Module> {
    let LoadOptions { synthetic, quantize, .. } = *options;
    let mut module = checkpoint.describe_with(own_head, vision)?;
    // Most encoders are published in f32, which a processor multiplies at half the rate of bf16.
    let to_bf16 = options.precision == Precision::Fast && !checkpoint.generates();
    let adapter = options.adapter.clone();
    let adapters = options.adapters.iter().map(|(_, folder)| folder.clone()).collect();
    checkpoint.bind(&mut module, &BindOptions { synthetic, quantize, to_bf16, adapter, adapters })?;
    Ok(module)
}

fn choose_cache(module: &mut Module, options: &LoadOptions) -> Result<()> {
    if options.kv_cache == KvCache::Int8 {
        module.use_int8_cache()?;
        let all = module.states.paged.len();
        let int8 = module.states.int8.len();
        if int8 < all {
            tracing::info!(
                "{} of {all} layers keep their cache in floats: their keys have outliers too large for int8",
                all - int8
            );
        }
    }
    Ok(())
}
