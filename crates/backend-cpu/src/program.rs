//! A loaded model: its kernels in order, and the memory that they work on.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use celer_core::{
    Abilities, Batch, KernelTime, Plan, Program, Rows, Sampling, StepResult, Token, View, Want,
};

use crate::kernel::Row;
use crate::memory::Region;
use crate::pool::Pool;
use crate::simd::Level;
use crate::state::State;
use crate::tuned::Shared;
use crate::{Build, Input, Kernel, Loader, Output, Step, greedy};

/// Launches and time, by op and provider.
type Profile = BTreeMap<(&'static str, &'static str), (u64, Duration)>;

pub(crate) struct CpuProgram {
    plan: Plan,
    /// One for each of the plan's calls.
    kernels: Vec<Kernel>,
    pool: Pool,
    scratch: Region,
    state: State,
    shared: Shared,
    rows: Vec<Row>,
    /// The token that each output of the last step chose, or 0.
    chosen: Vec<u32>,
    finished: VecDeque<Vec<StepResult>>,
    profile: Option<Profile>,
}

impl CpuProgram {
    pub(crate) fn load(plan: Plan, abilities: &Abilities, level: Level, threads: usize) -> Result<Self> {
        let pool = Pool::new(threads)?;
        let mut loader = Loader::new(&plan.graph, abilities, level, &pool);
        let kernels = plan.calls.iter().map(|call| call.provider.builder::<Build>()?(&mut loader, call));
        Ok(Self {
            kernels: kernels.collect::<Result<_>>()?,
            scratch: Region::new(plan.scratch_bytes)?,
            state: State::new(&plan.graph.states, &plan.limits, abilities.cache)?,
            plan,
            pool,
            shared: Shared::default(),
            rows: Vec::new(),
            chosen: Vec::new(),
            finished: VecDeque::new(),
            profile: None,
        })
    }

    fn list_rows(&mut self, batch: &Batch) {
        self.rows.clear();
        for (index, span) in batch.spans.iter().enumerate() {
            for (token, position) in batch.tokens[span.rows.clone()].iter().zip(span.position..) {
                let token = match *token {
                    Token::Id(id) => id,
                    Token::Chosen(output) => self.chosen[output],
                };
                self.rows.push(Row { token, span: index, position });
            }
        }
    }

    fn run_kernels(&mut self, batch: &Batch) {
        let scratch = self.scratch.as_ptr();
        let rows =
            |view: &View| if view.rows == Rows::Tokens { batch.tokens.len() } else { batch.outputs.len() };
        self.shared.start_step();
        let mut step = Step {
            batch,
            rows: &self.rows,
            pool: &self.pool,
            state: &mut self.state,
            shared: &mut self.shared,
        };
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for (call, kernel) in self.plan.calls.iter().zip(&mut self.kernels) {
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
            let timer = self.profile.as_mut().map(|profile| (profile, Instant::now()));
            kernel(&mut step, &inputs, &mut outputs);
            if let Some((profile, start)) = timer {
                let (launches, time) = profile.entry((call.node.op, call.provider.name)).or_default();
                *launches += 1;
                *time += start.elapsed();
            }
        }
    }

    fn answer(&self, batch: &Batch) -> Vec<StepResult> {
        // SAFETY: the batch is within the plan's limits, and no kernel is running.
        let logits = unsafe { Input::new(self.scratch.as_ptr(), &self.plan.logits, batch.outputs.len()) };
        let answers = batch.outputs.iter().enumerate().map(|(row, output)| match &output.want {
            Want::Logits => StepResult::Logits(logits.row(row).to_vec()),
            Want::Token(sampling) => {
                greedy::choose(logits.row(row), sampling).map_or(StepResult::NoToken, StepResult::Token)
            }
        });
        answers.collect()
    }
}

impl Program for CpuProgram {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        ensure!(self.finished.len() < 2, "two steps are already waiting for collection");
        self.plan.check(batch, self.chosen.len())?;
        for output in &batch.outputs {
            if let Want::Token(sampling) = &output.want {
                ensure!(self.can_sample(sampling), "the CPU backend only draws greedily; ask for logits");
            }
        }
        batch.copies.iter().for_each(|&copy| self.state.copy(copy));
        self.list_rows(batch);
        self.run_kernels(batch);
        let results = self.answer(batch);
        self.chosen.clear();
        self.chosen
            .extend(results.iter().map(|result| if let StepResult::Token(id) = result { *id } else { 0 }));
        self.finished.push_back(results);
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        self.finished.pop_front().context("no step is waiting for collection")
    }

    fn can_sample(&self, sampling: &Sampling) -> bool {
        sampling.temperature == 0.0
    }

    fn start_profile(&mut self) {
        self.profile = Some(Profile::new());
    }

    fn finish_profile(&mut self) -> Result<Vec<KernelTime>> {
        let totals = self.profile.take().context("no profile was started")?.into_iter();
        let named = totals.map(|((op, name), (launches, time))| KernelTime {
            name: format!("{op}/{name}"),
            launches,
            time,
        });
        Ok(named.collect())
    }
}
