//! The engine's loop: take requests, submit a step, and hand out the results of the step before it.

use std::collections::VecDeque;

use anyhow::{Result, ensure};
use celer_core::Program;

use crate::draft::{ASSUMED_RATE, Acceptance, Drafter};
use crate::event::{Event, FinishReason, RequestId, Stats, Update};
use crate::options::{Options, Repeatability, VisionOptions};
use crate::request::{PoolRequest, Request, ScoreRequest};
use crate::runner::{PromptTiles, Runner};
use crate::sampling::{MaskThreads, Masks, Sampler};
use crate::scheduler::{ScheduledStep, Scheduler};
use crate::sequence::Sequence;
use crate::task::{GenerationTask, PoolingTask, ScoringTask, Task, TaskKind};

/// Runs requests through a program, many in each step. Its owner adds requests and calls
/// [`step`](Self::step).
pub struct EngineCore {
    scheduler: Scheduler,
    adapters: usize,
    uncommitted_bytes: u64,
    imposed_acceptance: Option<f32>,
    next_id: u64,
    /// The steps that have been submitted and not yet collected, oldest first.
    in_flight: VecDeque<ScheduledStep>,
    /// A collected step, which is kept so that the next needs no new allocation.
    spare_step: ScheduledStep,
    /// The events of requests that finished without needing a step.
    early_events: Vec<Event>,
    mask_threads: MaskThreads,
}

impl EngineCore {
    pub fn new(program: Box<dyn Program>, options: Options) -> Result<Self> {
        Ok(Self {
            scheduler: Scheduler::new(Runner::new(program, &options)?, options.repeatability),
            adapters: options.adapters,
            uncommitted_bytes: options.uncommitted_bytes,
            imposed_acceptance: None,
            next_id: 0,
            in_flight: VecDeque::new(),
            spare_step: ScheduledStep::default(),
            early_events: Vec::new(),
            mask_threads: MaskThreads::default(),
        })
    }

    /// Turns on speculative decoding. The limits should allow [`DRAFT_ROWS`](crate::DRAFT_ROWS) outputs, and
    /// a recurrent model needs a spare slot for each draft token in a step.
    pub fn with_drafter(mut self, drafter: Drafter) -> Self {
        self.scheduler.drafter = Some(drafter);
        self
    }

    /// For benchmarks with random weights: the requests that are added from now on take each draft token to be right
    /// with this chance, whatever it is. Their tokens then mean nothing.
    pub fn impose_acceptance(&mut self, rate: f32) {
        self.imposed_acceptance = Some(rate);
    }

    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.runner().limits().context
    }

    /// The size of the vocabulary. Every token id is below it.
    pub fn vocab(&self) -> usize {
        self.runner().vocab()
    }

    /// See [`Options::adapters`].
    pub fn adapters(&self) -> usize {
        self.adapters
    }

    /// See [`Options::uncommitted_bytes`].
    pub fn uncommitted_bytes(&self) -> u64 {
        self.uncommitted_bytes
    }

    /// The program, for profiling and memory figures. Only the engine may submit steps to it.
    pub fn program(&mut self) -> &mut dyn Program {
        self.scheduler.runner.steps.program_mut()
    }

    pub(crate) fn runner(&self) -> &Runner {
        &self.scheduler.runner
    }

    pub fn stats(&self) -> Stats {
        self.scheduler.stats()
    }

    /// What its vision tower takes, if it has one.
    pub fn vision(&self) -> Option<&VisionOptions> {
        self.runner().vision()
    }

    /// Queues a request to continue a prompt, or says what is wrong with it.
    pub fn add(&mut self, request: Request) -> Result<RequestId> {
        self.expect_logits()?;
        request.check(self.context(), self.vocab())?;
        self.check_adapter(request.adapter)?;
        let has_fixed_draws = request.has_fixed_draws();
        let tiles = request.placed_tiles(self.vision())?;
        let masks = Masks::new(request.constraint, &mut self.mask_threads)?;
        let sampler = Sampler::new(&request.sampling, masks, request.logprobs, &request.prompt);
        let max_length = request.prompt.len().saturating_add(request.max_tokens).min(self.context());
        let rate = self.scheduler.drafter.as_ref().map_or(ASSUMED_RATE, |drafter| drafter.usual_rate);
        let generation =
            GenerationTask::new(sampler, request.end_tokens, max_length, Acceptance::assuming(rate));
        let generation = generation.with_imposed_acceptance(self.imposed_acceptance);
        let (kind, salt) = match request.prompt_logprobs.filter(|_| request.prompt.len() > 1) {
            Some(top) => (TaskKind::Scoring(ScoringTask::before_reply(top, generation)), None),
            None => (
                TaskKind::Generation(generation),
                request.reuse_prefix.then_some(request.cache_salt.as_str()),
            ),
        };
        let sequence =
            Sequence { has_fixed_draws, ..self.new_sequence(request.prompt, tiles, salt, request.adapter) };
        Ok(self.add_task(Task::new(sequence, kind, request.group)))
    }

    /// Queues a request to score tokens, or says what is wrong with it.
    pub fn add_scoring(&mut self, request: ScoreRequest) -> Result<RequestId> {
        self.expect_logits()?;
        request.check(self.context(), self.vocab())?;
        let kind = TaskKind::Scoring(ScoringTask::new(request.chunk_size));
        // The prefix cache holds no logits, so it could not spare this request any position.
        let sequence = self.new_sequence(request.tokens, PromptTiles::default(), None, None);
        Ok(self.add_task(Task::new(sequence, kind, request.group)))
    }

    /// Queues a request for a vector for each of some texts, or says what is wrong with it.
    pub fn add_pooling(&mut self, request: PoolRequest) -> Result<RequestId> {
        let has_answers = !request.answers.is_empty();
        ensure!(has_answers == self.gives_logits(), "a model needs answer tokens exactly if it gives logits");
        request.check(self.context(), self.vocab())?;
        self.check_adapter(request.adapter)?;
        let id = self.new_id();
        if let Some(task) = PoolingTask::first(id, request, self.runner()) {
            self.add_task(task);
        }
        Ok(id)
    }

    /// Whether the model can generate and score. If not, it can only pool.
    pub fn gives_logits(&self) -> bool {
        self.runner().gives_logits()
    }

    fn expect_logits(&self) -> Result<()> {
        ensure!(
            self.gives_logits(),
            "the model embeds or reranks, and gives no logits to generate or score with"
        );
        Ok(())
    }

    fn check_adapter(&self, adapter: Option<usize>) -> Result<()> {
        let count = self.adapters;
        ensure!(adapter.is_none_or(|place| place < count), "the model has only {count} named adapters");
        Ok(())
    }

    fn new_id(&mut self) -> RequestId {
        self.next_id += 1;
        RequestId { number: self.next_id, part: 0 }
    }

    fn new_sequence(
        &mut self,
        prompt: Vec<u32>,
        tiles: PromptTiles,
        salt: Option<&str>,
        adapter: Option<usize>,
    ) -> Sequence {
        let id = self.new_id();
        // Decode's kernels leave other bits than prefill's, so in deterministic mode a reply can't stand for a
        // part of a later prompt.
        let is_deterministic = self.scheduler.repeatability == Repeatability::Deterministic;
        let shareable_tokens = if is_deterministic { prompt.len() } else { usize::MAX };
        Sequence::new(id, prompt, self.runner().new_lease(adapter, salt, shareable_tokens).with_tiles(tiles))
    }

    fn add_task(&mut self, task: Task) -> RequestId {
        let id = task.sequence.id;
        if task.needs_steps() {
            self.scheduler.enqueue(task);
        } else {
            self.early_events.push(task.sequence.event(Update::Finished(FinishReason::Length)));
        }
        id
    }

    /// Frees a request's place at once, and it gives no further event. Returns false if it had already ended.
    pub fn cancel(&mut self, id: RequestId) -> bool {
        self.early_events.retain(|event| event.id != id);
        self.scheduler.cancel(id)
    }

    /// While this is on, each request pauses after its first token, so that prefill can be timed by itself.
    pub fn hold_replies(&mut self, hold: bool) {
        self.scheduler.hold_replies = hold;
    }

    /// Whether any request has yet to give its last event.
    pub(crate) fn has_requests(&self) -> bool {
        self.scheduler.has_tasks() || !self.early_events.is_empty()
    }

    /// Whether [`step`](Self::step) has nothing left to do.
    pub fn is_idle(&self) -> bool {
        !self.has_requests() && self.in_flight.is_empty()
    }

    /// Completes one step and appends its events. If the device chooses every token of that step, the next
    /// step is submitted first, so that the device never waits for the host. If that next step's draws lack their settings,
    /// it is only started. They are found while it runs, and the next call submits it with them.
    ///
    /// An error is the program's, and after one the engine is of no further use.
    pub fn step(&mut self, events: &mut Vec<Event>) -> Result<()> {
        events.append(&mut self.early_events);
        if self.in_flight.is_empty() {
            self.submit()?;
        }
        self.supply_draws(events)?;
        // With a program that computes on the host, running ahead would only delay its tokens.
        if self.runner().is_asynchronous() && self.in_flight.back().is_some_and(|step| !step.is_blocking) {
            self.submit()?;
        }
        if let Some(mut step) = self.in_flight.pop_front() {
            let results = self.scheduler.runner.collect()?;
            self.scheduler.deliver(&mut step, results, events)?;
            self.spare_step = step;
        } else {
            // Only the vision tower has run. If its steps piled up, a new request would have to wait behind them all.
            self.scheduler.runner.steps.collect_all()?;
        }
        Ok(())
    }

    /// Plans a step and submits it, or starts it if its draws lack their settings, unless there is nothing to run.
    fn submit(&mut self) -> Result<()> {
        let (scheduler, step) = (&mut self.scheduler, &mut self.spare_step);
        if !scheduler.plan(step)? {
            return Ok(());
        }
        if step.has_late_draws() {
            scheduler.runner.start_without_masks()?;
        } else {
            scheduler.runner.submit()?;
            scheduler.follow_submitted(step)?;
        }
        scheduler.totals.steps += 1;
        scheduler.totals.pipelined_steps += self.in_flight.len() as u64;
        self.in_flight.push_back(std::mem::take(step));
        Ok(())
    }

    /// Submits the one step that is in flight, if it has only been started.
    fn supply_draws(&mut self, events: &mut Vec<Event>) -> Result<()> {
        if let Some(step) = self.in_flight.front_mut().filter(|step| step.has_late_draws()) {
            self.scheduler.supply_draws(step, events)?;
            self.scheduler.runner.submit_started()?;
            self.scheduler.follow_submitted(step)?;
        }
        Ok(())
    }
}

impl Drafter {
    /// Drafts with a smaller model that has the same tokenizer. Its engine must be idle.
    pub fn model(engine: EngineCore) -> Self {
        Self::from_runner(engine.scheduler.runner)
    }
}
