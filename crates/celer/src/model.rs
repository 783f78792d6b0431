//! A loaded model that any number of threads and tasks can share.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use celer_chat::Chat;
use celer_engine::{EngineCore, VisionOptions};
use celer_tokenizer::StopStrings;
use celer_tools::Grammars;

use crate::bans::Censor;
use crate::worker::Worker;
use crate::{Engine, LoadOptions, Loader, Prompter, Reply, Request, Stats, Task};

/// A running model. Cloning shares it, and it unloads when its last clone and reply are dropped.
#[derive(Clone)]
pub struct Model {
    prompter: Arc<Prompter>,
    worker: Arc<Worker>,
    /// These two are built on first use, because they take time and memory that many programs never need.
    chat_adapter: Arc<OnceLock<Result<Chat>>>,
    grammars: Arc<OnceLock<Result<Grammars>>>,
    vision: Option<Arc<VisionOptions>>,
    context: usize,
    vocab: usize,
    uncommitted_bytes: u64,
}

impl Model {
    /// Loads a model by any name that [`Loader::open`] takes, on the best backend.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model, LoadOptions::default())
    }

    /// Like [`load`](Self::load), with options.
    pub fn load_with(model: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        let loader = Loader::open(model, options)?;
        Self::start(loader.prompter()?, loader.engine()?)
    }

    /// Moves an engine to a thread of its own.
    pub fn start(prompter: Prompter, engine: Engine) -> Result<Self> {
        let engine = EngineCore::from(engine);
        let context = engine.context();
        let vocab = engine.vocab();
        let uncommitted_bytes = engine.uncommitted_bytes();
        Ok(Self {
            prompter: prompter.into(),
            vision: engine.vision().cloned().map(Arc::new),
            worker: Worker::spawn(engine)?.into(),
            chat_adapter: Arc::default(),
            grammars: Arc::default(),
            context,
            vocab,
            uncommitted_bytes,
        })
    }

    /// The tokenizer, the chat template and the sampling defaults.
    pub fn prompter(&self) -> &Prompter {
        &self.prompter
    }

    /// The most tokens in a prompt and its reply together, or in a text to embed or rerank.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Token ids are below this.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// Host memory that the KV cache has reserved, and will take only as it fills. A program that sizes its own memory
    /// by what is free should subtract this.
    pub fn uncommitted_bytes(&self) -> u64 {
        self.uncommitted_bytes
    }

    /// Queues a request, without blocking. An error here is the request's fault; any other comes in the reply.
    pub fn generate(&self, request: Request) -> Result<Reply> {
        self.prompter.require(Task::Generate)?;
        let mut end_tokens = request.stop_tokens;
        if !request.ignore_eos {
            end_tokens.extend(&self.prompter.end_tokens);
        }
        let bans = self.prompter.bans.clone();
        let censor = Censor::new(bans, &request.prompt, request.min_tokens, end_tokens.clone(), self.vocab);
        let loop_guard = request.stop_loops.then(|| self.prompter.loop_guard(&request.prompt));
        let job = celer_engine::Request {
            prompt: request.prompt,
            tiles: request.tiles,
            max_tokens: request.max_tokens,
            sampling: request.sampling,
            end_tokens: end_tokens.clone(),
            logprobs: request.logprobs,
            prompt_logprobs: request.prompt_logprobs,
            constraint: censor.around(request.constraint),
            reuse_prefix: request.reuse_prefix,
            cache_salt: request.cache_salt,
            group: request.group,
        };
        job.check(self.context, self.vocab)?;
        job.check_tiles(self.vision.as_deref())?;
        let reply = Reply::new(
            self.worker.submit(job),
            request.detokenizer,
            StopStrings::new(request.stop),
            end_tokens,
            request.min_tokens,
        );
        Ok(reply.guarded_by(loop_guard, &self.prompter.tokenizer))
    }

    /// The load and the totals, as of the last step.
    pub fn stats(&self) -> Stats {
        self.worker.stats()
    }

    /// False once the device has failed. Every request then fails.
    pub fn is_alive(&self) -> bool {
        self.worker.is_alive()
    }

    pub(crate) fn worker(&self) -> &Arc<Worker> {
        &self.worker
    }

    /// The chat template, with what trying it out has shown about its roles, its reasoning and its tool calls.
    pub(crate) fn chat_adapter(&self) -> Result<&Chat> {
        get_or_build(&self.chat_adapter, || self.prompter.chat_adapter())
    }

    /// The vocabulary, indexed for grammars.
    pub(crate) fn grammars(&self) -> Result<&Grammars> {
        let Prompter { tokenizer, end_tokens, .. } = &*self.prompter;
        get_or_build(&self.grammars, || Grammars::new(tokenizer, self.vocab, end_tokens))
    }
}

/// A failure is kept too, since building again would only repeat it.
fn get_or_build<T>(cell: &OnceLock<Result<T>>, build: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get_or_init(build).as_ref().map_err(|error| anyhow!("{error:#}"))
}
