//! A loaded model: uploads each batch, runs its launches and brings back the results.

use std::collections::VecDeque;
use std::mem;

use anyhow::{Context, Result, ensure};
use celer_core::{
    Batch, Call, GraphId, GraphPlan, KernelTime, MAX_PENDING_STEPS, Plan, Program, Sampling, StepResult,
    Transfer,
};
use celer_gpu_runtime::draws::{self, DrawLogprobs};
use celer_gpu_runtime::{DownloadSource, ResultLayout, UnitCopy, step};

use crate::builder::Built;
use crate::context::GpuContext;
use crate::memory::{Allocations, Pinned};
use crate::recording::Recordings;
use crate::sampler::Sampler;
use crate::{
    Address, Build, BuildLinker, Builder, DeviceStep, Handle, Launch, Launcher, Linker, StepShape, Stream,
    buckets,
};

/// A step table starts with room for a long chunk of a prompt, and grows if masks or penalties need more.
const FIRST_TABLE_WORDS: usize = 48 << 10;

/// The host's side of one step.
struct StepBuffers {
    step_table: Pinned,
    /// The rows of its inputs. A copy from ordinary memory could wait for the step before.
    uploads: Pinned,
    download: Pinned,
    results: ResultLayout,
    /// The event that follows the step's last copy so far.
    done: Handle,
}

/// What launches the kernels of one graph.
struct GraphLaunchers {
    /// One for each of its calls.
    calls: Vec<Launcher>,
}

pub(crate) struct GpuProgram {
    gpu: GpuContext,
    plan: Plan,
    stream: Box<dyn Stream>,
    /// One for each of the plan's graphs.
    graphs: Vec<GraphLaunchers>,
    /// One for each graph too, unless it gives no logits.
    samplers: Vec<Option<Sampler>>,
    linker: Linker,
    recordings: Recordings,
    built: Built,
    step_table: Address,
    /// The list of chosen tokens.
    chosen: Address,
    /// A `DrawLogprobs` for each output.
    logprobs: Address,
    /// The first `pending` belong to submitted steps, oldest first. More are made when all are in use.
    buffers: VecDeque<StepBuffers>,
    pending: usize,
    /// The shape of the step whose graph has been queued ahead of its masks, if there is one.
    started: Option<StepShape>,
    memory: Allocations,
}

impl GpuProgram {
    pub(crate) fn new(gpu: GpuContext, build_linker: BuildLinker, plan: Plan) -> Result<Self> {
        let mut memory = Allocations::new(gpu.driver.clone());
        let mut stream = gpu.driver.stream()?;
        let mut builder = Builder::new(&gpu, &plan, &mut *stream, &mut memory)?;
        let mut graphs = Vec::new();
        for (index, graph) in plan.graphs.iter().enumerate() {
            builder.graph = GraphId(index);
            graphs.push(GraphLaunchers::new(&mut builder, graph)?);
        }
        let mut samplers = Vec::new();
        for graph in &plan.graphs {
            samplers.push(graph.logits.map(|logits| Sampler::new(&gpu, &mut builder, &logits)).transpose()?);
        }
        let linker = build_linker(&mut builder)?;
        let step_table = builder.zeroed(step::max_words(&plan) * size_of::<u32>())?;
        let chosen = builder.zeroed(plan.limits.chosen_tokens() * size_of::<u32>())?;
        let logprobs = builder.zeroed(plan.limits.outputs * size_of::<DrawLogprobs>())?;
        let built = builder.finish()?;

        let recordings = Recordings::new(gpu.driver.clone());
        Ok(Self {
            gpu,
            plan,
            stream,
            graphs,
            samplers,
            linker,
            recordings,
            built,
            step_table,
            chosen,
            logprobs,
            buffers: VecDeque::new(),
            pending: 0,
            started: None,
            memory,
        })
    }

    /// Checks a batch, and then lets `queue` put its work on the stream.
    fn check_and_queue(
        &mut self,
        batch: &Batch,
        queue: fn(&mut Self, &Batch, StepShape) -> Result<()>,
    ) -> Result<()> {
        ensure!(self.pending < MAX_PENDING_STEPS, "collect a step before submitting another");
        self.plan.check(batch)?;
        draws::check(batch)?;
        if self.buffers.len() == self.pending {
            self.add_buffers()?;
        }
        queue(self, batch, StepShape::of(batch)).inspect_err(|_| {
            // The step's buffers must be at rest before they are used again. The first error says more.
            let _ = self.stream.finish();
        })
    }

    fn add_buffers(&mut self) -> Result<()> {
        let driver = &self.gpu.driver;
        self.buffers.push_back(StepBuffers {
            step_table: Pinned::new(driver.clone(), FIRST_TABLE_WORDS)?,
            uploads: Pinned::new(driver.clone(), 0)?,
            download: Pinned::new(driver.clone(), ResultLayout::max_draw_words(self.plan.limits.outputs))?,
            results: ResultLayout::default(),
            done: self.stream.new_event(false)?,
        });
        Ok(())
    }

    /// Queues all of a step that has not been queued yet.
    fn queue_rest(&mut self, batch: &Batch, shape: StepShape) -> Result<()> {
        if let Some(started) = self.started.take() {
            ensure!(started == shape, "the step is not the one that was started");
            // The table is written again, with the masks, once its first upload is over.
            self.stream.wait(self.buffers[self.pending].done).context("the GPU failed during a step")?;
            self.queue_step_table(batch, shape)?;
        } else {
            self.queue_inputs(batch, shape)?;
            self.queue_kernels(shape)?;
        }
        self.queue_draws(batch, shape)?;
        self.queue_downloads(batch)
    }

    /// Queues a step up to its draws.
    fn queue_start(&mut self, batch: &Batch, shape: StepShape) -> Result<()> {
        ensure!(self.started.is_none(), "submit the step that was started before starting another");
        self.queue_inputs(batch, shape)?;
        self.stream.mark(self.buffers[self.pending].done)?;
        self.queue_kernels(shape)?;
        self.started = Some(shape);
        Ok(())
    }

    fn queue_inputs(&mut self, batch: &Batch, shape: StepShape) -> Result<()> {
        let transfers = self.plan.transfers(batch)?;
        self.queue_state_copies(batch)?;
        self.queue_transfers(&transfers)?;
        self.queue_step_table(batch, shape)
    }

    fn queue_state_copies(&mut self, batch: &Batch) -> Result<()> {
        for UnitCopy { memory, from, to } in self.built.states.unit_copies(&batch.copies) {
            self.stream.copy(memory.unit(to), memory.unit(from), memory.unit_bytes)?;
        }
        Ok(())
    }

    fn queue_transfers(&mut self, transfers: &[Transfer]) -> Result<()> {
        let scratch = self.built.scratch;
        let uploads = &mut self.buffers[self.pending].uploads;
        uploads.reserve(transfers.iter().map(Transfer::uploaded_words).sum())?;
        let mut staged = 0;
        for transfer in transfers {
            match *transfer {
                Transfer::Upload { to, ref words } => {
                    uploads.words()[staged..][..words.len()].copy_from_slice(words);
                    // SAFETY: a step's buffers are touched again only after its `done` event, or after the stream has
                    // finished.
                    unsafe { self.stream.start_upload(scratch.plus(to), uploads.raw(staged, words.len()))? };
                    staged += words.len();
                }
                Transfer::Copy { from, to, bytes } => {
                    self.stream.copy(scratch.plus(to), scratch.plus(from), bytes)?;
                }
            }
        }
        Ok(())
    }

    fn queue_step_table(&mut self, batch: &Batch, shape: StepShape) -> Result<()> {
        let table = &mut self.buffers[self.pending].step_table;
        table.reserve(step::words_for(batch, shape))?;
        let words = step::encode(&self.plan, batch, shape, table.words());
        // SAFETY: a step's buffers are touched again only after its `done` event, or after the stream has finished.
        unsafe { self.stream.start_upload(self.step_table, table.raw(0, words)) }
    }

    fn queue_kernels(&mut self, shape: StepShape) -> Result<()> {
        let (graph, launchers) = (&self.plan.graphs[shape.graph.0], &self.graphs[shape.graph.0]);
        self.recordings.run(&mut *self.stream, shape, |profiled| {
            let step = DeviceStep::new(shape, self.step_table, self.built.workspace, self.chosen);
            self.gpu.resolve(launchers.launches(graph, &step, &self.linker, profiled)?)
        })
    }

    fn queue_draws(&mut self, batch: &Batch, shape: StepShape) -> Result<()> {
        let sampler = self.samplers[shape.graph.0].as_mut();
        let Some(sampler) = sampler.filter(|_| batch.draws().next().is_some()) else { return Ok(()) };
        let step = DeviceStep::new(shape, self.step_table, self.built.workspace, self.chosen);
        let launches = sampler.launches(&step, batch.outputs.len(), self.logprobs);
        self.recordings.run_unrecorded(&mut *self.stream, launches)
    }

    fn queue_downloads(&mut self, batch: &Batch) -> Result<()> {
        let buffers = &mut self.buffers[self.pending];
        buffers.results = ResultLayout::new(&self.plan.graphs[batch.graph.0], batch);
        buffers.download.reserve(buffers.results.words())?;
        for download in buffers.results.downloads() {
            let from = match download.from {
                DownloadSource::ChosenTokens(offset) => self.chosen.plus(offset),
                DownloadSource::Logprobs => self.logprobs,
                DownloadSource::Scratch(offset) => self.built.scratch.plus(offset),
            };
            let to = buffers.download.raw(download.first_word, download.words);
            // SAFETY: a step's buffers are touched again only after its `done` event, or after the stream has
            // finished.
            unsafe { self.stream.start_download(to, from)? };
        }
        self.stream.mark(buffers.done)
    }
}

impl GraphLaunchers {
    fn new(builder: &mut Builder, graph: &GraphPlan) -> Result<Self> {
        let mut calls = Vec::new();
        for call in &graph.calls {
            let build = call.provider.builder::<Build>()?;
            calls.push(build(builder, call)?);
        }
        Ok(Self { calls })
    }

    /// A step's launches, linked. For a profile each is linked alone, so that it can be timed.
    ///
    /// Calls are linked together only if they have the same number of rows. Otherwise each pair of sizes would
    /// need a merged kernel of its own, and those are the slowest to compile.
    fn launches(
        &self,
        graph: &GraphPlan,
        step: &DeviceStep,
        linker: &Linker,
        profiled: bool,
    ) -> Result<Vec<Launch>> {
        let mut launches = Vec::new();
        let mut unlinked = Vec::new();
        let mut unlinked_rows = None;
        for (call, launcher) in step.shape.part.of(&graph.calls).iter().zip(step.shape.part.of(&self.calls)) {
            let mut row_counts = call.outputs.iter().chain(&call.inputs).map(|view| step.count(view.rows));
            if row_counts.clone().any(|rows| rows == 0) {
                continue;
            }
            let rows = row_counts.next();
            if rows != unlinked_rows {
                launches.extend(linker(mem::take(&mut unlinked))?);
                unlinked_rows = rows;
            }
            launcher(step, &mut unlinked);
            if profiled {
                for launch in unlinked.drain(..) {
                    launches.extend(link_with_label(call, launch, linker)?);
                }
            }
        }
        launches.extend(linker(unlinked)?);
        Ok(launches)
    }
}

/// Links one launch alone, and names the result after its call.
fn link_with_label(call: &Call, launch: Launch, linker: &Linker) -> Result<Vec<Launch>> {
    let label = format!("{} ({})", call.label(), launch.kernel.entry);
    let mut linked = linker(vec![launch])?;
    for launch in &mut linked {
        launch.label = Some(label.clone());
    }
    Ok(linked)
}

impl Program for GpuProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.check_and_queue(batch, Self::queue_rest)?;
        self.pending += 1;
        Ok(())
    }

    fn start_without_masks(&mut self, batch: &Batch) -> Result<()> {
        self.check_and_queue(batch, Self::queue_start)
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        ensure!(self.pending > 0, "no step is waiting to be collected");
        let oldest = &mut self.buffers[0];
        self.stream.wait(oldest.done).context("the GPU failed during a step")?;
        let results = oldest.results.decode(oldest.download.words());
        self.buffers.rotate_left(1);
        self.pending -= 1;
        Ok(results)
    }

    fn warm_up(&mut self) -> Result<()> {
        let Self { plan, graphs, linker, step_table, chosen, .. } = &*self;
        let workspace = self.built.workspace;
        let kernels = buckets::all_kernels(plan, |shape| {
            let step = DeviceStep::new(shape, *step_table, workspace, *chosen);
            let launches =
                graphs[shape.graph.0].launches(&plan.graphs[shape.graph.0], &step, linker, false)?;
            Ok(launches.into_iter().map(|launch| launch.kernel).collect())
        })?;
        self.gpu.compile(&kernels)
    }

    fn can_sample(&self, sampling: &Sampling) -> bool {
        draws::can_encode(sampling)
    }

    fn start_profile(&mut self) {
        self.recordings.start_profile();
    }

    fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        Ok(self.recordings.finish_profile())
    }

    fn device_bytes(&self) -> u64 {
        self.memory.bytes + self.recordings.device_bytes()
    }
}

impl Drop for GpuProgram {
    fn drop(&mut self) {
        // Copies may still be writing the pinned buffers. A stream that has failed writes nothing more.
        let _ = self.stream.finish();
    }
}
