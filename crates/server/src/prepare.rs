//! Turns a job into requests for the engine, once it is known to fit the context and the memory.

use std::sync::Arc;

use celer::{Bytes, Detokenizer, Request};
use celer_chat::{Prompt, ReasoningMarks};
use celer_tools::{Grammar, ReplyParser};

use crate::access::Client;
use crate::budget::{Account, Footprint};
use crate::constraint::{ReasoningBudget, Restraints};
use crate::error::{Error, Result};
use crate::generation::Reading;
use crate::job::{Input, Job};
use crate::limits;
use crate::service::Service;

/// A reply's channel, readers and places in tables.
const REPLY_BYTES: usize = 4 << 10;
/// A token of its prompt, with its share of the block tables and their keys.
const PROMPT_TOKEN_BYTES: usize = 6;
/// An entry in the table of the tokens that a penalty has seen.
const SEEN_TOKEN_BYTES: usize = 16;

/// A job that has passed every check but its grammar's, and has its memory.
pub(crate) struct Prepared {
    pub(crate) requests: Vec<Request>,
    pub(crate) reading: Reading,
    pub(crate) account: Account,
    grammar: Option<Grammar>,
    reasoning: Option<ReasoningBudget>,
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
    /// Checks and encodes a job, which can be slow. `footprint` is that of the writer of its replies.
    pub(crate) fn prepare(&self, mut job: Job, client: Client, footprint: Footprint) -> Result<Prepared> {
        self.check_alive()?;
        let rules_bytes = job.input.rules_bytes();
        let Encoded { prompts, detokenizer, parser, grammar, reasoning } = self.encode(&mut job.input)?;
        let count = self.check_fit(&prompts, job.replies)?;
        if job.ignore_eos && grammar.is_some() {
            return Err(Error::in_field(
                "ignore_eos",
                "can't go with a schema or a forced call, which must end",
            ));
        }

        let opening_bytes = parser.as_ref().map_or(0, ReplyParser::held_bytes);
        let each = prompts.iter().map(|prompt| self.reply_bytes(&job, prompt) + opening_bytes);
        let held = job.replies * each.sum::<usize>()
            + rules_bytes
            + grammar.as_ref().map_or(0, Grammar::source_bytes);
        let mut account = Account::new(&self.budget.replies, footprint.plus(held), job.logprobs);
        let room = self.model.context() - prompts.iter().map(Vec::len).min().unwrap_or(0);
        job.max_tokens = self.token_limit(&job, room, count, &account)?;
        account.open(count, job.max_tokens, job.ignore_eos)?;

        let budget = job.reasoning_budget.filter(|&tokens| tokens < job.max_tokens).zip(reasoning);
        let budget = budget.map(|(tokens, marks)| ReasoningBudget::new(tokens, marks, &self.model));
        let check = grammar.as_ref().map(|grammar| Arc::new(grammar.check().clone()));
        let detokenizer = if job.keeps_special { detokenizer.keep_special() } else { detokenizer };
        let group = (count > 1).then(|| self.fresh_group());
        let requests = (0..count).map(|index| {
            let mut request = self.request(&job, prompts[index / job.replies].clone(), index % job.replies);
            request.cache_salt = format!("{client:?} {}", job.cache_salt);
            (request.detokenizer, request.group) = (detokenizer.clone(), group);
            request
        });
        Ok(Prepared {
            requests: requests.collect(),
            reading: Reading { parser, check, keeps_stop: job.keeps_stop },
            account,
            grammar,
            reasoning: budget.transpose().map_err(Error::invalid)?,
        })
    }

    /// Gives each request its constraint. A grammar is compiled in a lane of its own, since that can take seconds.
    pub(crate) async fn constrain(self: &Arc<Self>, prepared: &mut Prepared) -> Result<()> {
        let mut matcher = None;
        if let Some(grammar) = prepared.grammar.take() {
            let service = self.clone();
            let compile = move || service.grammars()?.start(&grammar).map_err(Error::invalid);
            let compiled = self.budget.workers.schemas.run(compile).await?;
            prepared.account.add_grammar(compiled.bytes())?;
            matcher = Some(compiled);
        }
        let grammar_bytes = prepared.account.grammar_bytes.clone();
        let restraints = Restraints { grammar: matcher, grammar_bytes, budget: prepared.reasoning.take() };
        prepared.requests.iter_mut().for_each(|request| request.constraint = restraints.boxed());
        Ok(())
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

    /// What one reply to this prompt holds before it has any token.
    fn reply_bytes(&self, job: &Job, prompt: &[u32]) -> usize {
        let (sampling, vocab) = (&job.sampling, self.model.vocab());
        let seen = if sampling.has_penalties() { prompt.len().min(vocab) } else { 0 };
        let stops = job.stop.iter().map(String::len).sum::<usize>();
        let masks = 2 * vocab / 8;
        REPLY_BYTES
            + prompt.len() * PROMPT_TOKEN_BYTES
            + seen * SEEN_TOKEN_BYTES
            + size_of_val(&sampling.logit_bias[..])
            + stops
            + masks
    }

    /// The most tokens in each reply. A request that leaves that open gets as many as there could be memory for.
    fn token_limit(&self, job: &Job, room: usize, replies: usize, account: &Account) -> Result<usize> {
        let (wanted, most) =
            (job.max_tokens.min(self.options.max_tokens).min(room), account.most_tokens(replies));
        let is_open = job.max_tokens >= room && !job.ignore_eos && job.min_tokens < most;
        if wanted <= most || is_open {
            return Ok(wanted.min(most));
        }
        Err(Error::invalid(format!(
            "replies of {wanted} tokens would take over the limit of {} of memory, which holds {most}; lower the token \
             limit, `n` or the number of log-probabilities, or ask for a stream",
            Bytes(account.limit() as u64)
        )))
    }

    fn request(&self, job: &Job, prompt: Vec<u32>, reply: usize) -> Request {
        let mut request = self.model.prompter().tokens(prompt);
        request.max_tokens = job.max_tokens;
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
}
