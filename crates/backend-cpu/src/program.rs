//! A loaded model: each graph's kernels in order, and the memory that they work on.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use celer_core::{
    Abilities, Batch, Call, KernelTime, MAX_PENDING_STEPS, Plan, Program, Sampling, StepResult, Token,
    Transfer, View, Want,
};

use crate::kernel::Row;
use crate::memory::Region;
use crate::shared::Shared;
use crate::simd::Level;
use crate::state::{Segment, State};
use crate::thread_pool::ThreadPool;
use crate::{Build, Input, Kernel, Loader, Output, Step, greedy};

pub(crate) struct CpuProgram {
    plan: Plan,
    /// For each of the plan's graphs, one for each call.
    kernels: Vec<Vec<Kernel>>,
    pool: ThreadPool,
    scratch: Region,
    state: State,
    shared: Shared,
    rows: Vec<Row>,
    segments: Vec<Segment>,
    /// The list of chosen tokens, with 0 for a draw that found none.
    chosen: Vec<u32>,
    finished: VecDeque<Vec<StepResult>>,
    profile: Option<Profile>,
}

/// Totals by op and provider.
#[derive(Default)]
struct Profile(BTreeMap<String, KernelTime>);

impl Profile {
    fn add(&mut self, call: &Call, start: Instant) {
        let time = start.elapsed();
        let name = format!("{}/{}", call.node.label(), call.provider.name);
        let total =
            self.0.entry(name.clone()).or_insert(KernelTime { name, launches: 0, time: Default::default() });
        total.launches += 1;
        total.time += time;
    }
}

impl CpuProgram {
    pub(crate) fn load(plan: Plan, abilities: &Abilities, level: Level, threads: usize) -> Result<Self> {
        let pool = ThreadPool::new(threads)?;
        let mut loader = Loader::new(&plan.module, abilities, level, &pool);
        let mut kernels = Vec::new();
        for graph in &plan.graphs {
            let built = graph.calls.iter().map(|call| call.provider.builder::<Build>()?(&mut loader, call));
            kernels.push(built.collect::<Result<_>>()?);
        }
        Ok(Self {
            kernels,
            scratch: Region::new(plan.scratch_bytes)?,
            state: State::new(&plan.module.states, &plan.limits, abilities.cache)?,
            chosen: vec![0; plan.limits.chosen_tokens()],
            plan,
            pool,
            shared: Shared::default(),
            rows: Vec::new(),
            segments: Vec::new(),
            finished: VecDeque::new(),
            profile: None,
        })
    }

    fn carry_out(&mut self, transfer: &Transfer) {
        let scratch = self.scratch.bytes_mut();
        match *transfer {
            Transfer::Upload { to, ref words } => {
                let bytes: &[u8] = bytemuck::cast_slice(words);
                scratch[to..to + bytes.len()].copy_from_slice(bytes);
            }
            Transfer::Copy { from, to, bytes } => scratch.copy_within(from..from + bytes, to),
        }
    }

    fn list_rows(&mut self, batch: &Batch) {
        self.rows.clear();
        self.segments.clear();
        self.segments.extend(batch.spans.iter().flat_map(Segment::all_of));
        for (span_index, span) in batch.spans.iter().enumerate() {
            for (row, position) in span.rows.clone().zip(span.position..) {
                let token = match batch.tokens.get(row) {
                    Some(&Token::Id(id)) => id,
                    Some(&Token::Chosen(place)) => self.chosen[place],
                    None => 0,
                };
                self.rows.push(Row { token, span: span_index, position, place: span.place(position) });
            }
        }
    }

    fn run_kernels(&mut self, batch: &Batch) {
        let scratch = self.scratch.as_ptr();
        let rows = |view: &View| batch.count(view.rows);
        self.shared.start_step();
        // SAFETY: the feature store has that many rows, and overlaps no value.
        let stored = |level| unsafe { Output::new(scratch, level, self.plan.feature_rows()) };
        let mut step = Step {
            batch,
            rows: &self.rows,
            segments: &self.segments,
            pool: &self.pool,
            state: &mut self.state,
            shared: &mut self.shared,
            features: self.plan.features.iter().map(stored).collect(),
        };
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        let calls = &self.plan.graphs[batch.graph.0].calls;
        let kernels = &mut self.kernels[batch.graph.0][batch.part.range(calls.len())];
        for (call, kernel) in batch.part.of(calls).iter().zip(kernels) {
            if call.outputs.first().is_some_and(|view| rows(view) == 0) {
                continue;
            }
            inputs.clear();
            outputs.clear();
            // SAFETY: the batch is within the plan's limits, and a call's outputs overlap nothing else of it.
            unsafe {
                inputs.extend(call.inputs.iter().map(|view| Input::new(scratch, view, rows(view))));
                outputs.extend(call.outputs.iter().map(|view| Output::new(scratch, view, rows(view))));
            }
            match &mut self.profile {
                None => kernel(&mut step, &inputs, &mut outputs),
                Some(profile) => {
                    let start = Instant::now();
                    kernel(&mut step, &inputs, &mut outputs);
                    profile.add(call, start);
                }
            }
        }
    }

    /// Gives a finished step's results, and notes the tokens that it chose.
    fn take_results(&mut self, batch: &Batch) -> Vec<StepResult> {
        let graph = &self.plan.graphs[batch.graph.0];
        // SAFETY: the batch is within the plan's limits, and no kernel is running.
        let read = |view: &View| unsafe { Input::new(self.scratch.as_ptr(), view, batch.count(view.rows)) };
        let mut results = Vec::new();
        if let Some(logits) = graph.logits.as_ref().map(read) {
            for (index, output) in batch.outputs.iter().enumerate() {
                match &output.want {
                    Want::Nothing => {}
                    Want::Logits => results.push(StepResult::Logits(logits.row(index).to_vec())),
                    Want::Token(sampling) => {
                        let token = greedy::choose(logits.row(index), sampling);
                        self.chosen[batch.first_chosen + index] = token.unwrap_or(0);
                        results.push(token.map_or(StepResult::NoToken, StepResult::Token));
                    }
                }
            }
        }
        for id in &batch.reads {
            let output = read(&graph.outputs[id.index]);
            results.push(StepResult::Rows(
                (0..output.rows()).flat_map(|row| output.row(row)).copied().collect(),
            ));
        }
        results
    }
}

impl Program for CpuProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        ensure!(self.finished.len() < MAX_PENDING_STEPS, "collect a step before submitting another");
        self.plan.check(batch)?;
        let transfers = self.plan.transfers(batch)?;
        for output in &batch.outputs {
            if let Want::Token(sampling) = &output.want {
                ensure!(self.can_sample(sampling), "the CPU backend only draws greedily; ask for logits");
            }
        }
        for &copy in &batch.copies {
            self.state.copy(copy);
        }
        for transfer in &transfers {
            self.carry_out(transfer);
        }
        self.list_rows(batch);
        self.run_kernels(batch);
        let results = self.take_results(batch);
        self.finished.push_back(results);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        self.finished.pop_front().context("no step is waiting for collection")
    }

    fn can_sample(&self, sampling: &Sampling) -> bool {
        sampling.is_argmax()
    }

    fn start_profile(&mut self) {
        self.profile = Some(Profile::default());
    }

    fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        let Profile(totals) = self.profile.take().context("no profile was started")?;
        Ok(totals.into_values().collect())
    }
}
