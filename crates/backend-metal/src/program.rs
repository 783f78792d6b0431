//! A loaded model: encodes each step as one command buffer, and reads back its results.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use celer_core::{Batch, KernelTime, MAX_PENDING_STEPS, Plan, Program, Sampling, StepResult, Transfer};
use celer_gpu_runtime::{DownloadSource, ResultLayout, StateMemory, StepShape, UnitCopy, draws, step};
use wgpu::{BufferUsages, CommandEncoder};

use crate::buffer::{
    CHOSEN_TOKENS, LOGPROBS, Location, PASS_COUNT, SCRATCH, STEP_TABLE, SlicedBuffer, WORD_BYTES,
};
use crate::command::Command;
use crate::download::Download;
use crate::gpu::Gpu;
use crate::lower::lower;
use crate::profile::Profile;
use crate::upload::Buffers;

/// wgpu gives each pass a Metal command buffer of its own, and macOS ends one that holds the GPU for long. So a
/// step of more rows than this is cut into passes of about a layer.
const MAX_SINGLE_PASS_ROWS: usize = 16;
const PASS_DISPATCHES: usize = 16;
/// Copies between graphs go at least this many bytes at a time.
const MIN_STAGING_BYTES: usize = 1 << 20;

const ABANDONED: &str = "the GPU abandoned a step, which took too long or too much memory; start again with a \
                         lower --ctx-size, or use --quantize";

/// A step that was submitted. Its download is one word with the count of passes, and then its results.
struct PendingStep {
    download: Download,
    passes: u32,
    results: ResultLayout,
}

/// Which of a step's kernels go in one submission.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Whole,
    UpToDraws,
    Draws,
}

/// What runs one graph.
struct GraphCommands {
    calls: Vec<Command>,
    sampler: Vec<Command>,
}

pub(crate) struct GpuProgram {
    gpu: Gpu,
    plan: Plan,
    buffers: Buffers,
    states: StateMemory<SlicedBuffer>,
    /// One for each of the plan's graphs.
    graphs: Vec<GraphCommands>,
    pass_counter: Vec<Command>,
    /// Passes submitted so far. The device counts them too, because wgpu takes one that Metal gave up on as done.
    pub(crate) passes: u32,
    /// wgpu can't copy within a buffer, so such copies go by way of this one.
    staging: wgpu::Buffer,
    step_table: Vec<u32>,
    /// Oldest first.
    pending: VecDeque<PendingStep>,
    /// The shape of the step whose graph has been submitted ahead of its masks, if there is one.
    started: Option<StepShape>,
    spare_downloads: Vec<wgpu::Buffer>,
    profile: Option<Profile>,
}

impl GpuProgram {
    pub(crate) fn new(gpu: Gpu, plan: Plan) -> Result<Self> {
        let lowered = lower(&plan, gpu.hardware, &gpu.abilities)?;
        let buffers = Buffers::new(&gpu, &lowered.buffers)?;
        let mut graphs = Vec::new();
        for graph in lowered.graphs {
            graphs.push(GraphCommands {
                calls: Command::prepare_all(&gpu, &buffers, graph.calls)?,
                sampler: Command::prepare_all(&gpu, &buffers, graph.sampler)?,
            });
        }
        let states = lowered.buffers.states;
        let staging_bytes = states.all().map(|state| state.unit_bytes).fold(MIN_STAGING_BYTES, usize::max);
        Ok(Self {
            graphs,
            pass_counter: Command::prepare_all(&gpu, &buffers, lowered.pass_counter)?,
            passes: 0,
            staging: gpu.buffer(staging_bytes, BufferUsages::COPY_SRC | BufferUsages::COPY_DST),
            step_table: vec![0; step::max_words(&plan)],
            pending: VecDeque::new(),
            started: None,
            spare_downloads: Vec::new(),
            profile: None,
            gpu,
            plan,
            buffers,
            states,
        })
    }

    fn check(&self, batch: &Batch) -> Result<()> {
        ensure!(self.pending.len() < MAX_PENDING_STEPS, "collect a step before submitting another");
        draws::check(batch)?;
        self.plan.check(batch)
    }

    /// Submits all of a step that has not been submitted yet.
    fn queue_rest(&mut self, batch: &Batch) -> Result<PendingStep> {
        let started = self.started.take();
        ensure!(
            started.is_none_or(|shape| shape == StepShape::of(batch)),
            "the step is not the one that was started"
        );
        let (mut encoder, passes) =
            self.encode(batch, if started.is_some() { Part::Draws } else { Part::Whole })?;
        let results = ResultLayout::new(&self.plan.graphs[batch.graph.0], batch);
        let buffer = self.encode_downloads(&mut encoder, &results);
        Ok(PendingStep { download: Download::start(&self.gpu, encoder, buffer), passes, results })
    }

    /// Submits a step up to its draws, and gives what the count of passes will be after that.
    fn queue_start(&mut self, batch: &Batch) -> Result<u32> {
        let (encoder, passes) = self.encode(batch, Part::UpToDraws)?;
        self.gpu.queue.submit([encoder.finish()]);
        Ok(passes)
    }

    /// Writes the step table and encodes a part of the step. It also gives what the count of passes will be after
    /// that.
    fn encode(&mut self, batch: &Batch, part: Part) -> Result<(CommandEncoder, u32)> {
        let transfers = self.plan.transfers(batch)?;
        let shape = StepShape::of(batch);
        let words = step::encode(&self.plan, batch, shape, &mut self.step_table);
        self.gpu.queue.write_buffer(
            &self.buffers[STEP_TABLE],
            0,
            bytemuck::cast_slice(&self.step_table[..words]),
        );

        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        if part != Part::Draws {
            for UnitCopy { memory, from, to } in self.states.unit_copies(&batch.copies) {
                self.encode_copy(&mut encoder, memory.locate(from), memory.locate(to), memory.unit_bytes);
            }
            for transfer in &transfers {
                self.encode_transfer(&mut encoder, transfer);
            }
        }
        self.encode_passes(encoder, batch, shape, part)
    }

    fn encode_copy(&self, encoder: &mut CommandEncoder, from: Location, to: Location, bytes: usize) {
        let (source, target) = (&self.buffers[from.buffer], &self.buffers[to.buffer]);
        let mut done = 0;
        while done < bytes as u64 {
            let piece = self.staging.size().min(bytes as u64 - done);
            encoder.copy_buffer_to_buffer(source, from.offset + done, &self.staging, 0, piece);
            encoder.copy_buffer_to_buffer(&self.staging, 0, target, to.offset + done, piece);
            done += piece;
        }
    }

    fn encode_transfer(&self, encoder: &mut CommandEncoder, transfer: &Transfer) {
        let in_scratch = |offset: usize| Location { buffer: SCRATCH, offset: offset as u64 };
        match *transfer {
            // The queue writes after the steps that are already submitted, and before this one.
            Transfer::Upload { to, ref words } => {
                self.gpu.queue.write_buffer(&self.buffers[SCRATCH], to as u64, bytemuck::cast_slice(words));
            }
            Transfer::Copy { from, to, bytes } => {
                self.encode_copy(encoder, in_scratch(from), in_scratch(to), bytes)
            }
        }
    }

    /// Encodes the step's kernels, and gives what the count of passes will be after them.
    fn encode_passes(
        &mut self,
        mut encoder: CommandEncoder,
        batch: &Batch,
        shape: StepShape,
        part: Part,
    ) -> Result<(CommandEncoder, u32)> {
        let graph = &self.graphs[batch.graph.0];
        let calls = if part == Part::Draws { &[] } else { batch.part.of(&graph.calls) };
        let has_draws = part != Part::UpToDraws && batch.draws().next().is_some();
        let sampler = if has_draws { &graph.sampler[..] } else { &[] };
        let max_context = batch.spans.iter().map(|span| span.position + span.rows.len()).max().unwrap_or(0);
        let sized = |command| Command::sized_for(command, shape, max_context);
        let commands: Vec<_> = calls.iter().chain(sampler).filter_map(sized).collect();
        if let Some(profile) = &mut self.profile {
            return Ok((profile.run(&self.gpu, encoder, &commands)?, self.passes));
        }

        let pass_size = if shape.rows > MAX_SINGLE_PASS_ROWS { PASS_DISPATCHES } else { usize::MAX };
        let mut passes = self.passes;
        for commands in commands.chunks(pass_size) {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for command in commands {
                command.encode(&mut pass);
            }
            for command in self.pass_counter.iter().filter_map(sized) {
                command.encode(&mut pass);
            }
            passes = passes.wrapping_add(1);
        }
        Ok((encoder, passes))
    }

    /// Copies the count of passes and the step's results into a buffer that the host can map.
    fn encode_downloads(&mut self, encoder: &mut CommandEncoder, results: &ResultLayout) -> wgpu::Buffer {
        let bytes = |words: usize| (words * WORD_BYTES) as u64;
        let words = 1 + results.words();
        let target = match self.spare_downloads.pop() {
            Some(spare) if spare.size() >= bytes(words) => spare,
            _ => self.gpu.buffer(words * WORD_BYTES, Download::USAGE),
        };
        encoder.copy_buffer_to_buffer(&self.buffers[PASS_COUNT], 0, &target, 0, bytes(1));
        for download in results.downloads() {
            let (source, offset) = match download.from {
                DownloadSource::ChosenTokens(offset) => (CHOSEN_TOKENS, offset as u64),
                DownloadSource::Logprobs => (LOGPROBS, 0),
                DownloadSource::Scratch(offset) => (SCRATCH, offset as u64),
            };
            let to = bytes(1 + download.first_word);
            encoder.copy_buffer_to_buffer(&self.buffers[source], offset, &target, to, bytes(download.words));
        }
        target
    }
}

impl Program for GpuProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.check(batch)?;
        let step = self.gpu.clone().catch_errors(|| self.queue_rest(batch))?;
        self.passes = step.passes;
        self.pending.push_back(step);
        Ok(())
    }

    fn start_without_masks(&mut self, batch: &Batch) -> Result<()> {
        self.check(batch)?;
        ensure!(self.started.is_none(), "submit the step that was started before starting another");
        self.passes = self.gpu.clone().catch_errors(|| self.queue_start(batch))?;
        self.started = Some(StepShape::of(batch));
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        let step = self.pending.pop_front().context("no step is waiting to be collected")?;
        let (results, buffer) = step.download.read(&self.gpu, |words| {
            ensure!(words[0] == step.passes, ABANDONED);
            Ok(step.results.decode(&words[1..]))
        })?;
        self.spare_downloads.push(buffer);
        results
    }

    fn can_sample(&self, sampling: &Sampling) -> bool {
        draws::can_encode(sampling)
    }

    fn start_profile(&mut self) {
        self.profile = Some(Profile::default());
    }

    fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        Ok(self.profile.take().map_or(Vec::new(), Profile::totals))
    }

    fn device_bytes(&self) -> u64 {
        self.buffers.bytes() + self.staging.size()
    }
}
