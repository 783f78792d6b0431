//! A loaded model that any number of threads and tasks can share.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use celer_engine::EngineCore;
use celer_tokenizer::StopStrings;

use crate::bans::Censor;
use crate::worker::Worker;
use crate::{Engine, LoadOptions, Loader, Prompter, Reply, Request, Stats};

/// A running model. Cloning shares it, and it unloads when its last clone and reply are dropped.
#[derive(Clone)]
pub struct Model {
    prompter: Arc<Prompter>,
    worker: Arc<Worker>,
    context: usize,
    vocab: usize,
    uncommitted_bytes: u64,
}

impl Model {
    /// Loads a folder or a Hugging Face `owner/name[@revision]`, on the best backend.
    pub fn load(model: impl AsRef<Path>) -> Result<Self> {
        Self::load_with(model, LoadOptions::default())
    }

    pub fn load_with(model: impl AsRef<Path>, options: LoadOptions) -> Result<Self> {
        let loader = Loader::open(model, options)?;
        Self::start(loader.prompter()?, loader.engine()?)
    }

    /// Moves an engine to a thread of its own.
    pub fn start(prompter: Prompter, engine: Engine) -> Result<Self> {
        let engine = EngineCore::from(engine);
        let (context, vocab, uncommitted_bytes) =
            (engine.context(), engine.vocab(), engine.uncommitted_bytes());
        Ok(Self {
            prompter: prompter.into(),
            worker: Worker::spawn(engine)?.into(),
            context,
            vocab,
            uncommitted_bytes,
        })
    }

    pub fn prompter(&self) -> &Prompter {
        &self.prompter
    }

    /// The most tokens in a prompt and its reply together.
    pub fn context(&self) -> usize {
        self.context
    }

    /// Token ids are below this.
    pub fn vocab(&self) -> usize {
        self.vocab
    }

    /// Host memory that the cache has reserved, and will take only as it fills.
    #[doc(hidden)]
    pub fn uncommitted_bytes(&self) -> u64 {
        self.uncommitted_bytes
    }

    /// Queues a request, without blocking. An error here is the request's fault; any other comes in the reply.
    pub fn generate(&self, request: Request) -> Result<Reply> {
        let Request {
            prompt,
            max_tokens,
            sampling,
            logprobs,
            constraint,
            reuse_prefix,
            cache_salt,
            group,
            ..
        } = request;
        let mut end_tokens = request.stop_tokens;
        end_tokens.extend(self.prompter.end_tokens.iter().filter(|_| !request.ignore_eos));
        let censor = Censor {
            inner: constraint,
            bans: self.prompter.bans.clone(),
            min_tokens: request.min_tokens,
            end_tokens: end_tokens.clone(),
            vocab: self.vocab,
            recent: Vec::new(),
            generated: 0,
        };
        let constraint = censor.after(&prompt);
        let job = celer_engine::Request {
            prompt,
            max_tokens,
            sampling,
            end_tokens: end_tokens.clone(),
            logprobs,
            constraint,
            reuse_prefix,
            cache_salt,
            group,
        };
        job.check(self.context, self.vocab)?;
        Ok(Reply::new(
            self.worker.submit(job),
            request.detokenizer,
            StopStrings::new(request.stop),
            end_tokens,
            request.min_tokens,
        ))
    }

    /// The load and the totals, as of the last step.
    pub fn stats(&self) -> Stats {
        self.worker.stats()
    }

    /// False once the device has failed. Every request then fails.
    pub fn is_alive(&self) -> bool {
        self.worker.is_alive()
    }
}
