//! The loop: plan a step, submit it, and hand out the results of the one before.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use celer_core::{Limits, Program, States, StepResult};

use crate::memory::Memory;
use crate::scheduler::{Scheduler, Step};
use crate::sequence::Sequence;
use crate::{Drafter, Event, FinishReason, Request, RequestId, Stats, Update};

/// What an engine must know of its program, and how to run it.
#[derive(Clone, Debug)]
pub struct Options {
    pub states: States,
    /// Those that the program was planned with.
    pub limits: Limits,
    /// Token ids are below this.
    pub vocab: usize,
    /// Lets a request start from state that an earlier one computed.
    pub prefix_cache: bool,
    /// Whether the device is [asynchronous](celer_core::Abilities::asynchronous).
    pub asynchronous: bool,
    /// Host memory that the KV cache has reserved, and will take only as it fills.
    pub uncommitted_bytes: u64,
}

/// Runs requests through a program, many in each step.
pub struct EngineCore {
    uncommitted_bytes: u64,
    pub(crate) program: Box<dyn Program>,
    pub(crate) scheduler: Scheduler,
    /// Running ahead of a program that computes on the host would only delay its tokens.
    runs_ahead: bool,
    next_id: u64,
    /// Oldest first.
    submitted: VecDeque<Step>,
    /// A collected step, kept for its allocations.
    spare: Step,
    /// Events that arose outside a step.
    early: Vec<Event>,
    scratch: Vec<f32>,
}

impl EngineCore {
    pub fn new(program: Box<dyn Program>, options: Options) -> Result<Self> {
        let Options { states, mut limits, vocab, prefix_cache, uncommitted_bytes, asynchronous } = options;
        ensure!(limits.rows.min(limits.outputs).min(limits.spans) > 0, "a step must have room for one token");
        let memory = Memory::new(&states, &limits, prefix_cache)?;
        limits.context = limits.context.min(memory.longest());
        let scheduler = Scheduler::new(limits, memory, vocab);
        let (submitted, spare, early, scratch) = Default::default();
        Ok(Self {
            uncommitted_bytes,
            runs_ahead: asynchronous,
            program,
            scheduler,
            next_id: 0,
            submitted,
            spare,
            early,
            scratch,
        })
    }

    /// Lets replies be guessed ahead. The limits should allow [`DRAFT_ROWS`](crate::DRAFT_ROWS) outputs, and
    /// a recurrent model needs a spare slot for each sequence that drafts.
    pub fn with_drafter(mut self, drafter: Drafter) -> Self {
        self.scheduler.drafter = Some(drafter);
        self
    }

    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.scheduler.limits.context
    }

    pub fn vocab(&self) -> usize {
        self.scheduler.vocab
    }

    /// See [`Options::uncommitted_bytes`].
    pub fn uncommitted_bytes(&self) -> u64 {
        self.uncommitted_bytes
    }

    /// For profiling and memory figures. Submitting a step through it confuses the engine.
    pub fn program(&mut self) -> &mut dyn Program {
        &mut *self.program
    }

    /// Queues a request, or says what is wrong with it.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        request.check(self.context(), self.vocab())?;
        let id = RequestId(self.next_id);
        self.next_id += 1;
        let lease =
            self.scheduler.memory.empty_lease(request.reuse_prefix.then_some(request.cache_salt.as_str()));
        let sequence = Sequence::new(id, request, lease, self.context())?;
        if sequence.len() == sequence.limit {
            self.early.push(Event {
                id,
                update: Update::Finished(FinishReason::Length),
                usage: sequence.usage,
            });
        } else {
            self.scheduler.enqueue(sequence);
        }
        Ok(id)
    }

    /// Frees a request's place at once; it gives no further event. False means that it had already ended.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.early.retain(|event| event.id != id);
        self.scheduler.remove(id).is_some()
    }

    /// While this is on, each request stops after its first token, so that prompts can be timed apart.
    pub fn hold_replies(&mut self, hold: bool) {
        self.scheduler.hold_replies = hold;
    }

    /// Whether [`step`](Self::step) has nothing left to do.
    pub fn is_idle(&self) -> bool {
        let Scheduler { running, waiting, .. } = &self.scheduler;
        running.is_empty() && waiting.is_empty() && self.submitted.is_empty() && self.early.is_empty()
    }

    pub fn stats(&self) -> Stats {
        let Scheduler { running, waiting, memory, totals, .. } = &self.scheduler;
        let (blocks_used, blocks_total, slots_used) = memory.usage();
        Stats {
            running: running.len(),
            waiting: waiting.len(),
            blocks_used,
            blocks_total,
            slots_used,
            ..*totals
        }
    }

    /// Completes one step and appends its events. Where the device chooses every token, the next step is
    /// submitted first, so that the device never waits for the host.
    ///
    /// An error is the program's, and the engine is of no further use.
    pub fn step(&mut self, events: &mut Vec<Event>) -> Result<()> {
        events.append(&mut self.early);
        if self.submitted.is_empty() {
            self.submit()?;
        }
        if self.runs_ahead && self.submitted.back().is_some_and(|step| !step.blocking) {
            self.submit()?;
        }
        let Some(step) = self.submitted.pop_front() else { return Ok(()) };
        let mut results = self.program.collect()?.into_iter();
        let outputs = step.owners.len() + step.guesses.len();
        ensure!(results.len() == outputs, "the backend did not answer each output of a step");
        let mut guesses = &step.guesses[..];
        for &(id, guessed) in &step.owners {
            let (own_guesses, rest) = guesses.split_at(guessed);
            let mut own_results = results.by_ref().take(1 + guessed);
            self.deliver(id, &mut own_results, own_guesses, events);
            own_results.for_each(drop);
            guesses = rest;
        }
        self.spare = step;
        Ok(())
    }

    fn submit(&mut self) -> Result<()> {
        if self.scheduler.plan(&*self.program, &mut self.spare)? {
            self.program.submit(&self.scheduler.batch)?;
            self.scheduler.totals.steps += 1;
            self.scheduler.totals.pipelined_steps += self.submitted.len() as u64;
            self.submitted.push_back(std::mem::take(&mut self.spare));
        }
        Ok(())
    }

    fn deliver(
        &mut self,
        id: RequestId,
        results: impl Iterator<Item = StepResult>,
        guesses: &[u32],
        events: &mut Vec<Event>,
    ) {
        // It may have ended or been cancelled since the step was submitted.
        let Some((sequence, memory)) = self.scheduler.find(id) else { return };
        let before = sequence.usage;
        let outcome = sequence.deliver(results, guesses, &mut self.scratch, events);
        if !guesses.is_empty() {
            memory.rewind(&mut sequence.lease, sequence.tokens.len() - 1);
        }
        let usage = sequence.usage;
        let totals = &mut self.scheduler.totals;
        totals.generated_tokens += (usage.generated_tokens - before.generated_tokens) as u64;
        totals.accepted_tokens += (usage.accepted_tokens - before.accepted_tokens) as u64;
        totals.drafted_tokens += guesses.len() as u64;
        let update = match outcome {
            Ok(None) => return,
            Ok(Some(reason)) => Update::Finished(reason),
            Err(error) => Update::Failed(error),
        };
        events.push(Event { id, update, usage });
        self.scheduler.remove(id);
    }

    /// Collects what is left of requests that have ended, and says whether the engine is then idle.
    pub(crate) fn drain(&mut self) -> Result<bool> {
        if self.scheduler.running.is_empty() && self.scheduler.waiting.is_empty() {
            while self.submitted.pop_front().is_some() {
                self.program.collect()?;
            }
        }
        Ok(self.is_idle())
    }
}
