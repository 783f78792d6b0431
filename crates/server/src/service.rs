//! What every route shares: the model, the queue and the budget.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use celer::{ChatRequest, Model, Tokenizer};
use celer_chat::{Chat, Prompt, ReplyRules};
use celer_tools::Grammars;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::budget::Budget;
use crate::error::{Error, Result};
use crate::generation::{Choice, Generation};
use crate::job::Conversation;
use crate::metrics::Metrics;
use crate::prepare::Prepared;
use crate::store::Store;
use crate::{Options, id};

pub(crate) struct Service {
    pub(crate) model: Model,
    pub(crate) options: Options,
    pub(crate) budget: Budget,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) started: u64,
    /// Recent replies of `/v1/responses`.
    pub(crate) store: Arc<Store>,
    chat: Option<Chat>,
    /// Built on first use, since it takes time and memory that many servers never need.
    grammars: OnceLock<anyhow::Result<Grammars>>,
    /// Places for requests that are being parsed and tokenized.
    preparing: Arc<Semaphore>,
    groups: AtomicU64,
}

impl Service {
    pub(crate) fn new(model: Model, options: Options) -> anyhow::Result<Self> {
        let prompter = model.prompter();
        let chat = prompter.template.clone().map(|template| Chat::new(prompter.tokenizer.clone(), template));
        let chat = chat.transpose()?;
        let greet = |chat: &Chat| chat.prepare(ChatRequest::user("Hi"), &ReplyRules::default()).err();
        if let Some(error) = chat.as_ref().and_then(greet) {
            tracing::warn!("chat requests may fail, as a plain greeting does: {error:#}");
        }
        for note in chat.iter().flat_map(Chat::notes) {
            tracing::warn!("{note}");
        }
        let places = options.parallel.saturating_add(options.queue).min(Semaphore::MAX_PERMITS);
        let budget = Budget::new(&model, &options)?;
        Ok(Self {
            chat,
            model,
            options,
            metrics: Arc::default(),
            started: id::now(),
            store: Store::new(budget.store_bytes).into(),
            budget,
            groups: AtomicU64::new(0),
            grammars: OnceLock::new(),
            preparing: Semaphore::new(places).into(),
        })
    }

    pub(crate) fn tokenizer(&self) -> &Tokenizer {
        &self.model.prompter().tokenizer
    }

    pub(crate) fn check_alive(&self) -> Result<()> {
        let dead =
            || Error::new(StatusCode::SERVICE_UNAVAILABLE, "the engine has failed; restart the server");
        self.model.is_alive().then_some(()).ok_or_else(dead)
    }

    /// A place in which to prepare a request.
    pub(crate) fn enter(&self) -> Result<OwnedSemaphorePermit> {
        self.preparing.clone().try_acquire_owned().map_err(|_| self.busy())
    }

    fn busy(&self) -> Error {
        let message =
            format!("the queue is at its limit of {} requests; try again shortly", self.options.queue);
        Error::new(StatusCode::TOO_MANY_REQUESTS, message)
    }

    /// Renders and encodes a conversation, however long.
    pub(crate) fn prompt(&self, Conversation { request, rules }: Conversation) -> Result<Prompt> {
        let missing = || Error::invalid("the model has no chat template; send plain text to /v1/completions");
        self.chat.as_ref().ok_or_else(missing)?.prepare(request, &rules).map_err(Error::invalid)
    }

    /// Refuses megabytes of text that can't fit, from as small a part of it as shows that.
    pub(crate) fn check_size<'a>(&self, texts: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
        /// Less than this is quick to count exactly.
        const QUICK_BYTES: usize = 512 << 10;
        const PART_BYTES: usize = 32 << 10;
        let (total, context) = (texts.clone().map(str::len).sum::<usize>(), self.model.context());
        // Likewise, text of an ordinary size for the context is not worth counting twice.
        if total < QUICK_BYTES.max(context * 6) {
            return Ok(());
        }
        let (mut tokens, mut bytes) = (0, 0);
        for mut rest in texts {
            while !rest.is_empty() {
                let part;
                (part, rest) = rest.split_at(rest.floor_char_boundary(PART_BYTES));
                tokens += self.tokenizer().encode(part).map_err(Error::invalid)?.len();
                bytes += part.len();
                // The margin covers the tokens that cutting adds.
                if tokens > context + context / 8 {
                    return Err(Error::too_long(tokens * total / bytes, false, context));
                }
            }
        }
        Ok(())
    }

    /// Queues a job's replies, or gives the last refusal that can come before a response begins.
    ///
    /// Only the thread that serves the connections calls it. So a connection owns its replies from the start,
    /// and cancels them as it closes, and nobody else adds to the load between counting it and joining it.
    pub(crate) fn admit(&self, Prepared { requests, reading, account, .. }: Prepared) -> Result<Generation> {
        // The load is the engine's own count, so a finished reply that is read slowly holds no place.
        let (stats, prompt_tokens) = (self.model.stats(), requests[0].prompt.len());
        if stats.running + stats.waiting + requests.len() > self.capacity() {
            return Err(self.busy());
        }
        let choice = |(index, request)| {
            let reply = self.model.generate(request).map_err(Error::invalid)?;
            Ok(Choice::new(index, reply, reading.clone(), self))
        };
        let choices = requests.into_iter().enumerate().map(choice).collect::<Result<Vec<_>>>()?;
        Ok(Generation::new(choices.into_iter(), account, prompt_tokens))
    }

    /// A number for the replies to one request, which the engine treats as one caller's.
    pub(crate) fn fresh_group(&self) -> u64 {
        self.groups.fetch_add(1, Ordering::Relaxed)
    }

    pub(crate) fn capacity(&self) -> usize {
        self.options.parallel.saturating_add(self.options.queue)
    }

    pub(crate) fn grammars(&self) -> Result<&Grammars> {
        let build = || Grammars::new(self.tokenizer(), self.model.vocab(), &self.model.prompter().end_tokens);
        self.grammars.get_or_init(build).as_ref().map_err(Error::invalid)
    }
}
