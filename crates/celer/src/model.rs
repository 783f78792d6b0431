//! A loaded model that any number of threads and tasks can share.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, bail, ensure};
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
    base: TextTools,
    /// The name and the tools of each named adapter.
    adapters: Arc<[(String, TextTools)]>,
    /// The place there of the one that this handle's requests use.
    adapter: Option<usize>,
    worker: Arc<Worker>,
    vision: Option<Arc<VisionOptions>>,
    context: usize,
    vocab: usize,
    uncommitted_bytes: u64,
}

/// What turns requests into tokens. An adapter has its own, since it may bring a chat template and an end token.
#[derive(Clone)]
struct TextTools {
    prompter: Arc<Prompter>,
    /// These two are built on first use, because they take time and memory that many programs never need.
    chat_adapter: Arc<OnceLock<Result<Chat>>>,
    grammars: Arc<OnceLock<Result<Grammars>>>,
}

impl TextTools {
    fn new(prompter: Arc<Prompter>) -> Self {
        Self { prompter, chat_adapter: Arc::default(), grammars: Arc::default() }
    }

    /// An adapter's. It takes the base's sampling defaults, which the caller may have changed, and shares the large index
    /// for grammars if it can.
    fn beside(&self, mut prompter: Prompter) -> Self {
        prompter.sampling = self.prompter.sampling.clone();
        let has_same_ends = prompter.end_tokens == self.prompter.end_tokens;
        let grammars = if has_same_ends { self.grammars.clone() } else { Arc::default() };
        Self { grammars, ..Self::new(prompter.into()) }
    }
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
    pub fn start(mut prompter: Prompter, engine: Engine) -> Result<Self> {
        let engine = EngineCore::from(engine);
        let context = engine.context();
        let vocab = engine.vocab();
        let uncommitted_bytes = engine.uncommitted_bytes();
        ensure!(
            prompter.adapters.len() == engine.adapters(),
            "the prompter and the engine have different named adapters; take both from one loader"
        );
        let adapters = std::mem::take(&mut prompter.adapters);
        let base = TextTools::new(prompter.into());
        Ok(Self {
            adapters: adapters.into_iter().map(|(name, prompter)| (name, base.beside(prompter))).collect(),
            adapter: None,
            base,
            vision: engine.vision().cloned().map(Arc::new),
            worker: Worker::spawn(engine)?.into(),
            context,
            vocab,
            uncommitted_bytes,
        })
    }

    /// The names of the [adapters](LoadOptions::adapters) that it was loaded with, in order.
    pub fn adapters(&self) -> impl Iterator<Item = &str> {
        self.adapters.iter().map(|(name, _)| name.as_str())
    }

    /// A handle on the same running model, whose every request uses this named adapter and no other.
    ///
    /// Requests for different adapters share their steps, and never a cached prefix.
    pub fn with_adapter(&self, name: &str) -> Result<Self> {
        let Some(place) = self.adapters().position(|other| other == name) else {
            let names = Vec::from_iter(self.adapters().map(|name| format!("`{name}`")));
            let known = if names.is_empty() { "none".into() } else { names.join(", ") };
            bail!("the model has no adapter named `{name}`; it was loaded with {known}");
        };
        Ok(Self { adapter: Some(place), ..self.clone() })
    }

    pub(crate) fn adapter_place(&self) -> Option<usize> {
        self.adapter
    }

    fn tools(&self) -> &TextTools {
        self.adapter.map_or(&self.base, |place| &self.adapters[place].1)
    }

    /// The tokenizer, the chat template and the sampling defaults.
    pub fn prompter(&self) -> &Prompter {
        &self.tools().prompter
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
        self.prompter().require(Task::Generate)?;
        let mut end_tokens = request.stop_tokens;
        if !request.ignore_eos {
            end_tokens.extend(&self.prompter().end_tokens);
        }
        let bans = self.prompter().bans.clone();
        let censor = Censor::new(bans, &request.prompt, request.min_tokens, end_tokens.clone(), self.vocab);
        let loop_guard = request.stop_loops.then(|| self.prompter().loop_guard(&request.prompt));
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
            adapter: self.adapter,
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
        Ok(reply.guarded_by(loop_guard, &self.prompter().tokenizer))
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
        get_or_build(&self.tools().chat_adapter, || self.prompter().chat_adapter())
    }

    /// The vocabulary, indexed for grammars.
    pub(crate) fn grammars(&self) -> Result<&Grammars> {
        let Prompter { tokenizer, end_tokens, .. } = self.prompter();
        get_or_build(&self.tools().grammars, || Grammars::new(tokenizer, self.vocab, end_tokens))
    }
}

/// A failure is kept too, since building again would only repeat it.
fn get_or_build<T>(cell: &OnceLock<Result<T>>, build: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get_or_init(build).as_ref().map_err(|error| anyhow!("{error:#}"))
}
