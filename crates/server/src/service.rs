//! What every route shares: the model, and the way from a job to running replies.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use celer::{ChatRequest, Detokenizer, Model, Request, Tokenizer};
use celer_chat::{Chat, Grammar, GrammarMatcher, Grammars, Prompt, ReasoningMarks, ReplyParser, ReplyRules};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::constraint::{Budget, Restraints};
use crate::error::{Error, Result};
use crate::generation::{Choice, Generation, Reading};
use crate::job::{Conversation, Input, Job};
use crate::metrics::Metrics;
use crate::store::Store;
use crate::{Options, id, limits};

pub(crate) struct Service {
    pub(crate) model: Model,
    pub(crate) options: Options,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) started: u64,
    /// Recent replies of `/v1/responses`.
    pub(crate) store: Arc<Store>,
    chat: Option<Chat>,
    /// Built on first use, since it takes time and memory that many servers never need.
    grammars: OnceLock<anyhow::Result<Grammars>>,
    /// Places for requests that are being parsed and tokenized.
    preparing: Arc<Semaphore>,
}

/// A job that has passed every check, and lacks only a place in the queue.
pub(crate) struct Prepared {
    requests: Vec<Request>,
    reading: Reading,
}

/// A job's prompts as tokens, with the means to hold and to read their replies.
struct Encoded {
    prompts: Vec<Vec<u32>>,
    detokenizer: Detokenizer,
    parser: Option<ReplyParser>,
    grammar: Option<Grammar>,
    reasoning: Option<ReasoningMarks>,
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
        Ok(Self {
            chat,
            model,
            options,
            metrics: Arc::default(),
            started: id::now(),
            store: Store::new(limits::STORED_BYTES).into(),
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
        self.metrics.refused();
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

    /// Checks and encodes a job, which can be slow.
    pub(crate) fn prepare(&self, mut job: Job) -> Result<Prepared> {
        self.check_alive()?;
        let Encoded { prompts, detokenizer, parser, grammar, reasoning } = self.encode(&mut job.input)?;
        let count = self.check_fit(&prompts, job.replies)?;
        let room = job.max_tokens.min(self.model.context() - prompts[0].len());
        let budget = job.reasoning_budget.filter(|&tokens| tokens < room).zip(reasoning);
        let budget = budget.map(|(tokens, marks)| Budget::new(tokens, marks, &self.model));
        let check = grammar.as_ref().map(|grammar| Arc::new(grammar.check().clone()));
        let detokenizer = if job.keeps_special { detokenizer.keep_special() } else { detokenizer };
        let restraints = Restraints {
            grammar: grammar.map(|grammar| self.matcher(&grammar, &job)).transpose()?,
            budget: budget.transpose().map_err(Error::invalid)?,
        };
        let requests = (0..count).map(|index| {
            let mut request = self.request(&job, prompts[index / job.replies].clone(), index % job.replies);
            (request.detokenizer, request.constraint) = (detokenizer.clone(), restraints.boxed());
            request
        });
        Ok(Prepared {
            requests: requests.collect(),
            reading: Reading { parser, check, keeps_stop: job.keeps_stop },
        })
    }

    /// Queues a job's replies, or gives the last refusal that can come before a response begins.
    ///
    /// Only the thread that serves the connections calls it. So a connection owns its replies from the start,
    /// and cancels them as it closes, and nobody else adds to the load between counting it and joining it.
    pub(crate) fn admit(&self, Prepared { requests, reading }: Prepared) -> Result<Generation> {
        // The load is the engine's own count, so a finished reply that is read slowly holds no place.
        let (stats, prompt_tokens) = (self.model.stats(), requests[0].prompt.len());
        if stats.running + stats.waiting + requests.len() > self.capacity() {
            return Err(self.busy());
        }
        let choice = |(index, request)| {
            let reply = self.model.generate(request).map_err(Error::invalid)?;
            Ok(Choice::new(index, reply, reading.clone(), self.metrics.clone()))
        };
        let choices = requests.into_iter().enumerate().map(choice).collect::<Result<Vec<_>>>()?;
        Ok(Generation::new(choices.into_iter(), prompt_tokens))
    }

    pub(crate) fn token_ids(&self, mut input: Input) -> Result<Vec<Vec<u32>>> {
        Ok(self.encode(&mut input)?.prompts)
    }

    fn encode(&self, input: &mut Input) -> Result<Encoded> {
        match input {
            Input::Chat(conversation) => {
                self.check_size(conversation.texts().into_iter())?;
                let Prompt { ids, detokenizer, parser, grammar, reasoning, .. } =
                    self.prompt(std::mem::take(conversation))?;
                Ok(Encoded { prompts: vec![ids], detokenizer, parser: Some(parser), grammar, reasoning })
            }
            Input::Raw { prompts, format } => Ok(Encoded {
                prompts: std::mem::take(prompts),
                detokenizer: Detokenizer::new(self.tokenizer()).continuing(),
                parser: None,
                grammar: format
                    .as_ref()
                    .map(|format| self.grammars().map(|all| all.raw(format)))
                    .transpose()?,
                reasoning: None,
            }),
        }
    }

    /// Gives the number of replies.
    fn check_fit(&self, prompts: &[Vec<u32>], replies: usize) -> Result<usize> {
        let (count, context) = (prompts.len() * replies, self.model.context());
        let limit = limits::CHOICES.min(self.capacity());
        if !(1..=limit).contains(&count) {
            return Err(Error::in_field(
                "n",
                format!("times the prompts must be from 1 to {limit}, not {count}"),
            ));
        }
        match prompts.iter().find(|prompt| prompt.len() >= context) {
            Some(prompt) => Err(Error::too_long(prompt.len(), true, context)),
            None => Ok(count),
        }
    }

    fn request(&self, job: &Job, prompt: Vec<u32>, reply: usize) -> Request {
        let mut request = self.model.prompter().tokens(prompt);
        request.max_tokens = job.max_tokens.min(self.options.max_tokens);
        request.sampling = job.sampling.clone();
        request.sampling.seed = job.sampling.seed.map(|seed| seed.wrapping_add(reply as u64));
        request.min_tokens = job.min_tokens;
        request.stop = job.stop.clone();
        request.stop_tokens = job.stop_tokens.clone();
        request.ignore_eos = job.ignore_eos;
        request.logprobs = job.logprobs;
        request.reuse_prefix = job.reuse_prefix;
        request
    }

    fn capacity(&self) -> usize {
        self.options.parallel.saturating_add(self.options.queue)
    }

    fn grammars(&self) -> Result<&Grammars> {
        let build = || Grammars::new(self.tokenizer(), self.model.vocab(), &self.model.prompter().end_tokens);
        self.grammars.get_or_init(build).as_ref().map_err(Error::invalid)
    }

    fn matcher(&self, grammar: &Grammar, job: &Job) -> Result<GrammarMatcher> {
        if job.ignore_eos {
            return Err(Error::in_field(
                "ignore_eos",
                "can't go with a schema or a forced call, which must end",
            ));
        }
        self.grammars()?.start(grammar).map_err(Error::invalid)
    }
}
