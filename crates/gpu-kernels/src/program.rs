//! A loaded model: uploads each batch, runs its launches and brings back the results.

use std::collections::VecDeque;
use std::mem;

use anyhow::{Context, Result, ensure};
use celer_core::{
    Batch, Call, GraphPlan, KernelTime, MAX_PENDING_STEPS, Plan, Program, Sampling, StepResult, Transfer,
};
use celer_gpu_runtime::{DownloadSource, ResultLayout, UnitCopy, step};

use crate::builder::Built;
use crate::context::GpuContext;
use crate::memory::{Allocations, Pinned};
use crate::recording::Recordings;
use crate::{
    Address, Build, BuildLinker, Builder, DeviceStep, Handle, Launch, Launcher, Linker, StepShape, Stream,
    buckets, sampler,
};

/// The host's side of one step.
struct StepBuffers {
    step_table: Pinned,
    download: Pinned,
    results: ResultLayout,
    /// The event that follows the step's last download.
    done: Handle,
}

/// What launches the kernels of one graph.
struct GraphLaunchers {
    /// One for each of its calls.
    calls: Vec<Launcher>,
    /// Absent if the graph gives no logits.
    sampler: Option<Launcher>,
}

pub(crate) struct GpuProgram {
    gpu: GpuContext,
    plan: Plan,
    stream: Box<dyn Stream>,
    /// One for each of the plan's graphs.
    graphs: Vec<GraphLaunchers>,
    linker: Linker,
    recordings: Recordings,
    built: Built,
    step_table: Address,
    /// The token that each output of the last step chose.
    chosen: Address,
    /// The first `pending` belong to submitted steps, oldest first.
    buffers: VecDeque<StepBuffers>,
    pending: usize,
    previous_outputs: usize,
    memory: Allocations,
}

impl GpuProgram {
    pub(crate) fn new(gpu: GpuContext, build_linker: BuildLinker, plan: Plan) -> Result<Self> {
        let mut memory = Allocations::new(gpu.driver.clone());
        let mut stream = gpu.driver.stream()?;
        let mut builder = Builder::new(&gpu, &plan, &mut *stream, &mut memory)?;
        let graphs = plan
            .graphs
            .iter()
            .map(|graph| GraphLaunchers::new(&mut builder, graph))
            .collect::<Result<_>>()?;
        let linker = build_linker(&mut builder)?;
        let step_table = builder.zeroed(step::max_words(&plan) * size_of::<u32>())?;
        let chosen = builder.zeroed(plan.limits.outputs * size_of::<u32>())?;
        let built = builder.finish()?;

        let mut buffers = VecDeque::new();
        for _ in 0..MAX_PENDING_STEPS {
            buffers.push_back(StepBuffers {
                step_table: Pinned::new(gpu.driver.clone(), step::max_words(&plan))?,
                download: Pinned::new(gpu.driver.clone(), plan.limits.outputs)?,
                results: ResultLayout::default(),
                done: stream.new_event(false)?,
            });
        }
        Ok(Self {
            gpu,
            plan,
            stream,
            graphs,
            linker,
            recordings: Recordings::default(),
            built,
            step_table,
            chosen,
            buffers,
            pending: 0,
            previous_outputs: 0,
            memory,
        })
    }

    fn queue(&mut self, batch: &Batch, transfers: &[Transfer]) -> Result<()> {
        let shape = StepShape::of(batch);
        self.queue_state_copies(batch)?;
        self.queue_transfers(transfers)?;
        self.queue_step_table(batch, shape)?;
        self.queue_kernels(shape)?;
        self.queue_downloads(batch)
    }

    fn queue_state_copies(&mut self, batch: &Batch) -> Result<()> {
        for UnitCopy { memory, from, to } in self.built.states.unit_copies(&batch.copies) {
            self.stream.copy(memory.unit(to), memory.unit(from), memory.unit_bytes)?;
        }
        Ok(())
    }

    fn queue_transfers(&mut self, transfers: &[Transfer]) -> Result<()> {
        let scratch = self.built.scratch;
        for transfer in transfers {
            match *transfer {
                Transfer::Upload { to, ref values } => {
                    self.stream.upload(scratch.plus(to), bytemuck::cast_slice(values))?;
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

    fn queue_downloads(&mut self, batch: &Batch) -> Result<()> {
        let buffers = &mut self.buffers[self.pending];
        buffers.results = ResultLayout::new(&self.plan.graphs[batch.graph.0], batch);
        buffers.download.reserve(buffers.results.words())?;
        for download in buffers.results.downloads() {
            let from = match download.from {
                DownloadSource::ChosenTokens => self.chosen,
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
        let sampler = graph.logits.map(|logits| sampler::build(builder, &logits)).transpose()?;
        Ok(Self { calls, sampler })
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
        for (call, launcher) in graph.calls.iter().zip(&self.calls) {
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
        if let Some(sampler) = &self.sampler {
            sampler(step, &mut launches);
        }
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
        ensure!(self.pending < MAX_PENDING_STEPS, "collect a step before submitting another");
        self.plan.check(batch, self.previous_outputs)?;
        let transfers = self.plan.transfers(batch)?;
        if let Err(error) = self.queue(batch, &transfers) {
            // The step's buffers must be at rest before they are used again. The first error says more.
            let _ = self.stream.finish();
            return Err(error);
        }
        self.pending += 1;
        self.previous_outputs = batch.outputs.len();
        Ok(())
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

    fn can_sample(&self, _: &Sampling) -> bool {
        true
    }

    fn start_profile(&mut self) {
        self.recordings.start_profile();
    }

    fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        Ok(self.recordings.finish_profile())
    }

    fn device_bytes(&self) -> u64 {
        self.memory.bytes
    }
}

impl Drop for GpuProgram {
    fn drop(&mut self) {
        // Copies may still be writing the pinned buffers. A stream that has failed writes nothing more.
        let _ = self.stream.finish();
    }
}
