//! A model that says what a test tells it to, and that the test can pause or break.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};

use anyhow::{Result, ensure};
use celer::{ChatTemplate, Model, Prompter, Tokenizer};
use celer_core::{Batch, Limits, Paged, Program, Sampling, States, StepResult, Token, Values};
use celer_engine::{EngineCore, Options};

use crate::client::PATIENCE;
use crate::fixture::tiny;

const END: u32 = 2;
const VOCAB: usize = 320;
pub(crate) const CONTEXT: usize = 2048;

/// It reasons, and has no place for tools, so the server describes them and expects Hermes calls.
const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n\
    {% if enable_thinking is boolean %}<think>{% if not enable_thinking %}</think>{% endif %}{% endif %}{% endif %}";

#[derive(Clone)]
pub(crate) struct Script {
    shared: Arc<(Mutex<State>, Condvar)>,
    tokenizer: Tokenizer,
}

#[derive(Default)]
pub(crate) struct State {
    /// After these, it gives the end token.
    lines: VecDeque<u32>,
    /// The latest sequence, as far as it has been fed.
    fed: Vec<u32>,
    prompt_length: Option<usize>,
    outputs: usize,
    /// Steps that have begun.
    pub(crate) steps: usize,
    /// The step with this number does not end.
    pub(crate) stuck_at: Option<usize>,
    pub(crate) broken: bool,
}

impl Script {
    pub(crate) fn new() -> Self {
        Self::with_tokenizer(Tokenizer::load(tiny("llama")).unwrap())
    }

    pub(crate) fn with_tokenizer(tokenizer: Tokenizer) -> Self {
        Self { shared: Arc::default(), tokenizer }
    }

    /// It runs `parallel` sequences at once, and 64 tokens in a step.
    pub(crate) fn model(&self, parallel: usize) -> Model {
        let mut states = States::default();
        states.add_paged(Paged { heads: 1, key_dim: 1, values: Values::Own(1), window: None });
        let limits = Limits {
            rows: 64,
            outputs: parallel,
            spans: parallel,
            context: CONTEXT,
            blocks: vec![1024],
            slots: 0,
        };
        let engine = EngineCore::new(
            Box::new(self.clone()),
            Options {
                adapters: 0,
                states,
                limits,
                vocab: VOCAB,
                prefix_cache: false,
                uncommitted_bytes: 0,
                pooled: None,
                vision: None,
                asynchronous: false,
                repeatability: celer_engine::Repeatability::Inherent,
            },
        );
        let mut prompter = Prompter::new(self.tokenizer.clone());
        prompter.template = Some(ChatTemplate::new(TEMPLATE));
        prompter.end_tokens = vec![END];
        Model::start(prompter, engine.unwrap().into()).unwrap()
    }

    /// Sets the next reply.
    pub(crate) fn say(&self, text: &str) {
        self.edit(|state| state.lines = self.tokenizer.encode(text).unwrap().into());
    }

    /// The latest prompt, as ids and spelled out.
    pub(crate) fn heard(&self) -> (Vec<u32>, String) {
        let ids = self.edit(|state| state.fed[..state.prompt_length.unwrap()].to_vec());
        let bytes = ids.iter().flat_map(|&id| self.tokenizer.token_bytes(id)).copied().collect();
        (ids, String::from_utf8(bytes).unwrap())
    }

    pub(crate) fn edit<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.shared.0.lock().unwrap());
        self.shared.1.notify_all();
        result
    }

    pub(crate) fn wait_until(&self, is_ready: impl Fn(&State) -> bool) {
        let (state, changed) = &*self.shared;
        let timeout =
            changed.wait_timeout_while(state.lock().unwrap(), PATIENCE, |state| !is_ready(state)).unwrap().1;
        assert!(!timeout.timed_out());
    }
}

impl Program for Script {
    fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.edit(|state| {
            if batch.spans[0].position == 0 {
                state.fed = Vec::new();
                state.prompt_length = None;
            }
            let id = |token: &Token| if let Token::Id(id) = *token { id } else { unreachable!() };
            state.fed.extend(batch.tokens.iter().map(id));
            state.outputs = batch.outputs.len();
            state.prompt_length = state.prompt_length.or((state.outputs > 0).then_some(state.fed.len()));
            state.steps += 1;
        });
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<StepResult>> {
        self.wait_until(|state| state.stuck_at != Some(state.steps));
        self.edit(|state| {
            ensure!(!state.broken, "the device fell over");
            let logits = |_| {
                let next = state.lines.pop_front().unwrap_or(END) as usize;
                StepResult::Logits((0..VOCAB).map(|id| if id == next { 10.0 } else { 0.0 }).collect())
            };
            Ok((0..state.outputs).map(logits).collect())
        })
    }

    fn can_sample(&self, _: &Sampling) -> bool {
        false
    }
}
