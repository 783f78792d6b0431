//! Drives an engine on the fake program, and gathers what each request reports.

use std::collections::HashMap;

use celer_core::Limits;
use celer_engine::{
    Drafter, EngineCore, FinishReason, Logprobs, Options, Request, RequestId, ScoreRequest, Stats, Update,
    Usage,
};

use crate::fake_model::{FakeModel, VOCAB};
use crate::fake_program::{FakeProgram, StepLog};

/// An engine that needs more steps than this is taken to be stuck.
const MAX_STEPS: usize = 100_000;

/// All that one request has reported.
#[derive(Clone, Debug, Default)]
pub(crate) struct Outcome {
    pub(crate) tokens: Vec<u32>,
    pub(crate) logprobs: Vec<Logprobs>,
    pub(crate) prompt_logprobs: Vec<Logprobs>,
    pub(crate) logits: Vec<Vec<f32>>,
    pub(crate) end: Option<Result<FinishReason, String>>,
    pub(crate) usage: Usage,
}

pub(crate) struct Harness {
    pub(crate) engine: EngineCore,
    pub(crate) log: StepLog,
    outcomes: HashMap<RequestId, Outcome>,
}

impl Harness {
    /// An engine with the prefix cache on.
    pub(crate) fn new(model: &FakeModel, limits: Limits) -> Self {
        Self::with_prefix_cache(model, limits, true)
    }

    pub(crate) fn uncached(model: &FakeModel, limits: Limits) -> Self {
        Self::with_prefix_cache(model, limits, false)
    }

    pub(crate) fn with_prefix_cache(model: &FakeModel, limits: Limits, prefix_cache: bool) -> Self {
        let log = StepLog::default();
        let program = FakeProgram::new(model.clone(), limits.clone(), log.clone());
        let options = Options {
            states: model.states(),
            limits,
            vocab: VOCAB,
            adapters: 0,
            prefix_cache,
            asynchronous: model.asynchronous,
            uncommitted_bytes: 0,
            pooled: None,
            vision: model.vision.clone(),
            repeatability: model.repeatability,
        };
        let mut engine = EngineCore::new(Box::new(program), options).unwrap();
        if let Some(head) = model.head {
            engine = engine.with_drafter(Drafter::head(head.graphs()));
        }
        Self { engine, log, outcomes: HashMap::new() }
    }

    /// An engine for the plain model, with the prefix cache on.
    pub(crate) fn plain(rows: usize, sequences: usize, blocks: usize) -> Self {
        let model = FakeModel::plain();
        Self::new(&model, model.limits(rows, sequences, blocks))
    }

    pub(crate) fn with_drafter(self, drafter: Drafter) -> Self {
        Self { engine: self.engine.with_drafter(drafter), ..self }
    }

    pub(crate) fn into_drafter(self) -> Drafter {
        Drafter::model(self.engine)
    }

    pub(crate) fn add(&mut self, request: Request) -> RequestId {
        let id = self.engine.add(request).unwrap();
        self.outcomes.insert(id, Outcome::default());
        id
    }

    pub(crate) fn add_scoring(&mut self, request: ScoreRequest) -> RequestId {
        let id = self.engine.add_scoring(request).unwrap();
        self.outcomes.insert(id, Outcome::default());
        id
    }

    pub(crate) fn outcome(&self, id: RequestId) -> &Outcome {
        &self.outcomes[&id]
    }

    pub(crate) fn tokens(&self, id: RequestId) -> &[u32] {
        &self.outcome(id).tokens
    }

    pub(crate) fn stats(&self) -> Stats {
        self.engine.stats()
    }

    pub(crate) fn step(&mut self) {
        let mut events = Vec::new();
        self.engine.step(&mut events).unwrap();
        for event in events {
            let outcome = self.outcomes.get_mut(&event.id).unwrap();
            assert_eq!(outcome.end, None, "an event came after the end");
            outcome.usage = event.usage;
            match event.update {
                Update::Token { token, logprobs } => {
                    outcome.tokens.push(token);
                    outcome.logprobs.extend(logprobs);
                }
                Update::Logits { position, logits } => {
                    assert_eq!(position, outcome.logits.len(), "each position must come once, in order");
                    outcome.logits.push(logits);
                }
                Update::PromptLogprobs(logprobs) => {
                    assert!(
                        outcome.tokens.is_empty() && outcome.prompt_logprobs.is_empty(),
                        "they come once, first"
                    );
                    outcome.prompt_logprobs = logprobs;
                }
                Update::Vector(_) => panic!("nothing was to be pooled"),
                Update::Finished(reason) => outcome.end = Some(Ok(reason)),
                Update::Failed(error) => outcome.end = Some(Err(error.to_string())),
            }
        }
    }

    pub(crate) fn steps(&mut self, count: usize) {
        for _ in 0..count {
            self.step();
        }
    }

    /// Steps until a request has its first token, and returns how many steps that took.
    pub(crate) fn wait_for(&mut self, id: RequestId) -> usize {
        self.step_until(|harness| !harness.tokens(id).is_empty())
    }

    /// Steps until the engine is idle.
    pub(crate) fn finish(&mut self) {
        self.step_until(|harness| harness.engine.is_idle());
    }

    fn step_until(&mut self, is_done: impl Fn(&Self) -> bool) -> usize {
        for steps in 0..MAX_STEPS {
            if is_done(self) {
                return steps;
            }
            self.step();
        }
        panic!("the engine makes no progress: {:?}", self.stats());
    }

    /// Adds a request, steps until the engine is idle, and returns what the request reported.
    pub(crate) fn run(&mut self, request: Request) -> Outcome {
        let id = self.add(request);
        self.finish();
        self.outcomes.remove(&id).unwrap()
    }
}

/// What a request reports when it runs alone, with plenty of memory and every draw on the host.
pub(crate) fn run_alone(model: &FakeModel, request: Request) -> Outcome {
    run_alone_in_context(model, request, 512)
}

pub(crate) fn run_alone_in_context(model: &FakeModel, request: Request, context: usize) -> Outcome {
    let model = FakeModel { samples_on_device: false, head: None, ..model.clone() };
    Harness::uncached(&model, Limits { context, ..model.limits(512, 1, 16) }).run(request)
}
