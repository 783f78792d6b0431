//! A loaded model: encodes each step as one command buffer, and reads back its results.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use celer_core::{Batch, KernelTime, Plan, Program, Sampling, StateCopy, StepResult, Want};
use celer_gpu_runtime::{StepShape, step};
use wgpu::BufferUsages;

use crate::buffer::{CHOSEN_TOKENS, PASS_COUNT, SCRATCH, STEP_TABLE, SlicedBuffer};
use crate::builder::BufferPlan;
use crate::command::Command;
use crate::download::Download;
use crate::gpu::Gpu;
use crate::lower::{LoweredPlan, lower};
use crate::profile::Profile;
use crate::upload::Buffers;

/// Steps that may wait for collection.
const FLIGHTS: usize = 2;
/// wgpu gives each pass a Metal command buffer of its own, and macOS ends one that holds the GPU for long. So a
/// step of more rows than this is cut into passes of about a layer.
const BRIEF_ROWS: usize = 16;
const PASS_DISPATCHES: usize = 16;

const ABANDONED: &str = "the GPU abandoned a step, which took too long or too much memory; start again with a \
                         lower --ctx-size, or use --quantize";

/// A step that was submitted. Its download is the count of passes, a token for each output, and then the logits of
/// those that want them.
struct Flight {
    download: Download,
    passes: u32,
    wants_logits: Vec<bool>,
}

pub(crate) struct GpuProgram {
    gpu: Gpu,
    plan: Plan,
    buffers: Buffers,
    paged: Vec<SlicedBuffer>,
    recurrent: Vec<SlicedBuffer>,
    commands: Vec<Command>,
    sampler: Vec<Command>,
    pass_counter: Vec<Command>,
    /// Passes submitted so far. The device counts them too, because wgpu takes one that Metal gave up on as done.
    pub(crate) passes: u32,
    /// wgpu can't copy within a buffer, so state goes by way of this one.
    bounce: wgpu::Buffer,
    words: Vec<u32>,
    /// Oldest first.
    flights: VecDeque<Flight>,
    spare_downloads: Vec<wgpu::Buffer>,
    previous_outputs: usize,
    profile: Option<Profile>,
}

impl GpuProgram {
    pub(crate) fn new(gpu: Gpu, plan: Plan) -> Result<Self> {
        let LoweredPlan { buffers: buffer_plan, calls, sampler, pass_counter } =
            lower(&plan, gpu.hardware, &gpu.abilities)?;
        let buffers = Buffers::new(&gpu, &buffer_plan)?;
        let BufferPlan { paged, recurrent, .. } = buffer_plan;
        let largest_unit = paged.iter().chain(&recurrent).map(|state| state.unit_bytes).max().unwrap_or(0);
        Ok(Self {
            commands: Command::prepare_all(&gpu, &buffers, calls)?,
            sampler: Command::prepare_all(&gpu, &buffers, sampler)?,
            pass_counter: Command::prepare_all(&gpu, &buffers, pass_counter)?,
            passes: 0,
            bounce: gpu.buffer(largest_unit, BufferUsages::COPY_SRC | BufferUsages::COPY_DST),
            words: vec![0; step::most_words(&plan)],
            flights: VecDeque::new(),
            spare_downloads: Vec::new(),
            previous_outputs: 0,
            profile: None,
            gpu,
            plan,
            buffers,
            paged,
            recurrent,
        })
    }

    fn copy_state(&self, encoder: &mut wgpu::CommandEncoder, copy: StateCopy) {
        let mut copy_one = |state: &SlicedBuffer, from: u32, to: u32| {
            let source = state.locate(from as usize);
            let target = state.locate(to as usize);
            let bytes = state.unit_bytes as u64;
            encoder.copy_buffer_to_buffer(
                &self.buffers[source.buffer],
                source.offset,
                &self.bounce,
                0,
                bytes,
            );
            encoder.copy_buffer_to_buffer(
                &self.bounce,
                0,
                &self.buffers[target.buffer],
                target.offset,
                bytes,
            );
        };
        match copy {
            StateCopy::Block { pool, from, to } => (self.plan.graph.states.paged.iter())
                .filter(|state| state.pool == pool)
                .for_each(|state| copy_one(&self.paged[state.index], from, to)),
            StateCopy::Slot { from, to } => self.recurrent.iter().for_each(|state| copy_one(state, from, to)),
        }
    }

    fn queue(&mut self, batch: &Batch) -> Result<Flight> {
        let shape = StepShape::of(batch);
        let len = step::encode(batch, shape, self.plan.logits.width, &mut self.words);
        self.gpu.queue.write_buffer(&self.buffers[STEP_TABLE], 0, bytemuck::cast_slice(&self.words[..len]));
        let mut encoder = self.gpu.device.create_command_encoder(&Default::default());
        batch.copies.iter().for_each(|&copy| self.copy_state(&mut encoder, copy));

        let wants_logits: Vec<_> =
            batch.outputs.iter().map(|output| matches!(output.want, Want::Logits)).collect();
        let max_context = batch.spans.iter().map(|span| span.position + span.rows.len()).max().unwrap_or(0);
        let sampler = if wants_logits.contains(&false) { &self.sampler[..] } else { &[] };
        let in_step = |command| Command::sized_for(command, shape, max_context);
        let mut work: Vec<_> = self.commands.iter().chain(sampler).filter_map(in_step).collect();
        if let Some(profile) = &mut self.profile {
            encoder = profile.run(&self.gpu, encoder, &std::mem::take(&mut work))?;
        }
        let mut passes = self.passes;
        for work in work.chunks(if shape.rows > BRIEF_ROWS { PASS_DISPATCHES } else { usize::MAX }) {
            let mut pass = encoder.begin_compute_pass(&Default::default());
            work.iter().for_each(|work| work.encode(&mut pass));
            self.pass_counter.iter().filter_map(in_step).for_each(|work| work.encode(&mut pass));
            passes = passes.wrapping_add(1);
        }
        let results = self.copy_results(&mut encoder, &wants_logits);
        Ok(Flight { download: Download::start(&self.gpu, encoder, results), passes, wants_logits })
    }

    fn copy_results(&mut self, encoder: &mut wgpu::CommandEncoder, wants_logits: &[bool]) -> wgpu::Buffer {
        let (logits, tokens) = (self.plan.logits, 4 * wants_logits.len());
        let rows = || (0..wants_logits.len()).filter(|&row| wants_logits[row]);
        let bytes = 4 + tokens + 4 * logits.width * rows().count();
        let spare = self.spare_downloads.pop().filter(|buffer| buffer.size() >= bytes as u64);
        let results = spare.unwrap_or_else(|| self.gpu.buffer(bytes, Download::USAGE));
        encoder.copy_buffer_to_buffer(&self.buffers[PASS_COUNT], 0, &results, 0, 4);
        encoder.copy_buffer_to_buffer(&self.buffers[CHOSEN_TOKENS], 0, &results, 4, tokens as u64);
        for (index, row) in rows().enumerate() {
            let [from, to, bytes] = [
                logits.offset + 4 * row * logits.stride,
                4 + tokens + 4 * index * logits.width,
                4 * logits.width,
            ]
            .map(|n| n as u64);
            encoder.copy_buffer_to_buffer(&self.buffers[SCRATCH], from, &results, to, bytes);
        }
        results
    }
}

impl Program for GpuProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        ensure!(self.flights.len() < FLIGHTS, "collect a step before submitting another");
        self.plan.check(batch, self.previous_outputs)?;
        let drawn = batch
            .outputs
            .iter()
            .any(|output| matches!(&output.want, Want::Token(sampling) if !self.can_sample(sampling)));
        ensure!(!drawn, "this backend makes only greedy choices; ask for logits");
        let flight = self.gpu.clone().catch_errors(|| self.queue(batch))?;
        self.passes = flight.passes;
        self.flights.push_back(flight);
        self.previous_outputs = batch.outputs.len();
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        let Flight { download, passes, wants_logits } =
            self.flights.pop_front().context("no step is waiting to be collected")?;
        let (results, buffer) = download.read(&self.gpu, |words| {
            ensure!(words[0] == passes, ABANDONED);
            let (tokens, logits) = words[1..].split_at(wants_logits.len());
            let mut logits = bytemuck::cast_slice(logits).chunks(self.plan.logits.width);
            let results = tokens.iter().zip(wants_logits).map(|(&token, wants_logits)| match token {
                _ if wants_logits => StepResult::Logits(logits.next().unwrap_or_default().to_vec()),
                step::NO_TOKEN => StepResult::NoToken,
                token => StepResult::Token(token),
            });
            Ok(results.collect())
        })?;
        self.spare_downloads.push(buffer);
        results
    }

    fn can_sample(&self, sampling: &Sampling) -> bool {
        sampling.temperature == 0.0
    }

    fn start_profile(&mut self) {
        self.profile = Some(Profile::default());
    }

    fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        Ok(self.profile.take().map_or(Vec::new(), Profile::totals))
    }

    fn device_bytes(&self) -> u64 {
        self.buffers.bytes() + self.bounce.size()
    }
}
