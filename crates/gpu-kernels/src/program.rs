//! A loaded model: uploads each batch, runs its launches and brings back the results.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use celer_core::{Batch, KernelTime, Plan, Program, Sampling, StateCopy, StepResult, Want};
use celer_gpu_runtime::step::{self, NO_TOKEN};

use crate::builder::StateMemory;
use crate::context::GpuContext;
use crate::memory::{Allocations, Pinned};
use crate::recording::Recordings;
use crate::{
    Address, Build, BuildLinker, Builder, DeviceStep, Handle, Launch, Launcher, Linker, StepShape, Stream,
    Tensor, sampler,
};

/// Steps that may wait for collection.
const FLIGHTS: usize = 2;

/// The host's side of one step.
struct Flight {
    upload: Pinned,
    /// A token for each output, then the logits of those that want them.
    download: Pinned,
    wants_logits: Vec<bool>,
    done: Handle,
}

pub(crate) struct GpuProgram {
    gpu: GpuContext,
    plan: Plan,
    stream: Box<dyn Stream>,
    /// One for each of the plan's calls.
    launchers: Vec<Launcher>,
    sampler: Launcher,
    linker: Linker,
    recordings: Recordings,
    states: StateMemory,
    words: Address,
    workspace: Address,
    chosen: Address,
    logits: Tensor,
    /// The first `waiting` are submitted, oldest first.
    flights: VecDeque<Flight>,
    waiting: usize,
    previous_outputs: usize,
    memory: Allocations,
}

impl GpuProgram {
    pub(crate) fn new(gpu: GpuContext, build_linker: BuildLinker, plan: Plan) -> Result<Self> {
        let mut memory = Allocations::new(gpu.driver.clone());
        let mut stream = gpu.driver.stream()?;
        let mut builder = Builder::new(&gpu, &plan, &mut *stream, &mut memory)?;
        let launchers = plan.calls.iter().map(|call| call.provider.builder::<Build>()?(&mut builder, call));
        let launchers = launchers.collect::<Result<_>>()?;
        let sampler = sampler::build(&mut builder)?;
        let linker = build_linker(&mut builder)?;
        let logits = builder.tensor(&plan.logits);
        let words = builder.zeroed(4 * step::most_words(&plan))?;
        let chosen = builder.zeroed(4 * plan.limits.outputs)?;
        let (states, workspace) = builder.finish()?;
        let flights = (0..FLIGHTS).map(|_| {
            let upload = Pinned::new(gpu.driver.clone(), step::most_words(&plan))?;
            let download = Pinned::new(gpu.driver.clone(), plan.limits.outputs)?;
            Ok(Flight { upload, download, wants_logits: Vec::new(), done: stream.new_event(false)? })
        });
        let flights = flights.collect::<Result<_>>()?;
        let (recordings, waiting, previous_outputs) = Default::default();
        Ok(Self {
            gpu,
            plan,
            stream,
            launchers,
            sampler,
            linker,
            recordings,
            states,
            words,
            workspace,
            chosen,
            logits,
            flights,
            waiting,
            previous_outputs,
            memory,
        })
    }

    fn copy_state(&mut self, copy: StateCopy) -> Result<()> {
        let mut copy_one = |&(start, bytes): &(Address, usize), from: u32, to: u32| {
            let at = |index: u32| start.plus(index as usize * bytes);
            if from == to { Ok(()) } else { self.stream.copy(at(to), at(from), bytes) }
        };
        match copy {
            StateCopy::Block { pool, from, to } => (self.plan.graph.states.paged.iter())
                .filter(|state| state.pool == pool)
                .try_for_each(|state| copy_one(&self.states.paged[state.index], from, to)),
            StateCopy::Slot { from, to } => {
                self.states.recurrent.iter().try_for_each(|state| copy_one(state, from, to))
            }
        }
    }

    fn queue(&mut self, batch: &Batch) -> Result<()> {
        batch.copies.iter().try_for_each(|&copy| self.copy_state(copy))?;
        let (shape, vocab) = (StepShape::of(batch), self.logits.width);
        let flight = &mut self.flights[self.waiting];
        let words = step::encode(batch, shape, vocab, flight.upload.words());
        // SAFETY: a flight's buffers are touched again only after its `done` event, or after the stream has
        // finished.
        unsafe { self.stream.start_upload(self.words, flight.upload.raw(0, words))? };

        self.recordings.run(&mut *self.stream, shape, |profiled| {
            let step = DeviceStep::new(shape, self.words, self.workspace, self.chosen);
            let mut launches = launches(&self.plan, &self.launchers, &self.linker, &step, profiled)?;
            (self.sampler)(&step, &mut launches);
            self.gpu.resolve(launches)
        })?;

        flight.wants_logits.clear();
        flight.wants_logits.extend(batch.outputs.iter().map(|output| matches!(output.want, Want::Logits)));
        let rows = || (0..shape.outputs).filter(|&row| flight.wants_logits[row]);
        flight.download.reserve(shape.outputs + rows().count() * vocab)?;
        let tokens = shape.sampling.token.then_some((0, shape.outputs, self.chosen));
        let logits = rows().enumerate().map(|(index, row)| {
            (shape.outputs + index * vocab, vocab, self.logits.data.plus(4 * row * self.logits.stride))
        });
        for (first, words, from) in tokens.into_iter().chain(logits) {
            // SAFETY: as for the upload.
            unsafe { self.stream.start_download(flight.download.raw(first, words), from)? };
        }
        self.stream.mark(flight.done)
    }
}

/// The launches of the plan's calls. For a profile each is linked alone, so that it can be timed, and labelled.
fn launches(
    plan: &Plan,
    launchers: &[Launcher],
    linker: &Linker,
    step: &DeviceStep,
    profiled: bool,
) -> Result<Vec<Launch>> {
    let mut launches = Vec::new();
    for (call, launcher) in plan.calls.iter().zip(launchers) {
        if call.outputs.iter().chain(&call.inputs).any(|view| step.count(view.rows) == 0) {
            continue;
        }
        let first = launches.len();
        launcher(step, &mut launches);
        for launch in if profiled { launches.split_off(first) } else { Vec::new() } {
            let [from, to] =
                [&call.inputs, &call.outputs].map(|views| views.first().map_or(0, |view| view.width));
            let label = format!("{} {from}->{to} ({})", call.node.label(), launch.kernel.entry);
            let linked = linker(vec![launch])?.into_iter();
            launches.extend(linked.map(|launch| Launch { label: Some(label.clone()), ..launch }));
        }
    }
    if profiled { Ok(launches) } else { linker(launches) }
}

impl Program for GpuProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        ensure!(self.waiting < FLIGHTS, "collect a step before submitting another");
        self.plan.check(batch, self.previous_outputs)?;
        if let Err(error) = self.queue(batch) {
            // The flight's buffers must be at rest before they are used again. The first error says more.
            let _ = self.stream.finish();
            return Err(error);
        }
        self.waiting += 1;
        self.previous_outputs = batch.outputs.len();
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        ensure!(self.waiting > 0, "no step is waiting to be collected");
        let flight = &mut self.flights[0];
        self.stream.wait(flight.done).context("the GPU failed during a step")?;
        let (tokens, logits) = flight.download.words().split_at(flight.wants_logits.len());
        let mut logits = bytemuck::cast_slice(logits).chunks(self.logits.width);
        let results = tokens.iter().zip(&flight.wants_logits).map(|(&token, &wants_logits)| match token {
            _ if wants_logits => StepResult::Logits(logits.next().unwrap_or_default().to_vec()),
            NO_TOKEN => StepResult::NoToken,
            token => StepResult::Token(token),
        });
        let results = results.collect();
        self.flights.rotate_left(1);
        self.waiting -= 1;
        Ok(results)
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
