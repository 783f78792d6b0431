//! Takes a job through the library's stages, checking at each that it fits the context, the memory and the queue.

use std::sync::Arc;

use celer::{Bytes, ReplyOptions, ReplySetup};

use crate::budget::{Account, Footprint};
use crate::error::{Error, Result};
use crate::generation::{Choice, Generation};
use crate::job::{Input, Job};
use crate::limits;
use crate::service::Service;

/// A reply's channel, readers and places in tables.
const REPLY_BYTES: usize = 4 << 10;
/// A token of its prompt, with its share of the block tables and their keys.
const PROMPT_TOKEN_BYTES: usize = 6;
/// An entry in the list of the tokens that have a bias, or that a penalty has seen.
const ADJUSTED_TOKEN_BYTES: usize = 16;

/// A job that has passed every check but its grammar's, and has its memory.
pub(crate) struct PreparedJob {
    prompts: Vec<Vec<u32>>,
    /// Replies to each prompt.
    replies: usize,
    setup: ReplySetup,
    options: ReplyOptions,
    account: Account,
}

impl PreparedJob {
    pub(crate) fn first_prompt(&self) -> &[u32] {
        &self.prompts[0]
    }
}

/// A job's prompts as tokens, and how their replies are constrained and parsed.
pub(crate) struct Encoded {
    pub(crate) prompts: Vec<Vec<u32>>,
    setup: ReplySetup,
}

impl Service {
    /// Checks and encodes a job, which can be slow. `footprint` is that of the writer of its replies.
    pub(crate) fn prepare(&self, job: Job, cache_salt: String, footprint: Footprint) -> Result<PreparedJob> {
        let Job { input, earlier, replies, mut options } = job;
        self.check_alive()?;
        let rules_bytes = input.rules_bytes();
        let Encoded { mut prompts, setup } = self.encode(input, &cache_salt)?;
        if !earlier.is_empty() {
            for prompt in &mut prompts {
                let start_tokens =
                    usize::from(prompt.first().copied() == self.tokenizer().bos() && !prompt.is_empty());
                prompt.splice(..start_tokens, earlier.iter().copied());
            }
        }
        let count = self.check_fit(&prompts, replies)?;
        if options.ignore_eos && setup.has_grammar() {
            return Err(Error::in_field(
                "ignore_eos",
                "can't go with a schema or a forced call, which must end",
            ));
        }

        let each = prompts.iter().map(|prompt| self.reply_bytes(&options, prompt) + setup.parser_bytes());
        let held =
            replies * each.sum::<usize>() + rules_bytes + setup.grammar_bytes() + setup.picture_bytes();
        let mut account = Account::new(&self.shared.budget.replies, footprint.plus(held), options.logprobs);
        let room = self.model.context() - prompts.iter().map(Vec::len).min().unwrap_or(0);
        options.stop_loops &= options.max_tokens.min(self.shared.options.max_tokens) == usize::MAX;
        options.max_tokens = self.token_limit(&options, room, count, &account)?;
        account.open(count, options.max_tokens, options.ignore_eos)?;

        options.cache_salt = cache_salt;
        if count > 1 {
            options.group = Some(self.shared.fresh_group());
        }
        Ok(PreparedJob { prompts, replies, setup, options, account })
    }

    /// Compiles the job's grammar in a lane of its own, since that can take seconds.
    pub(crate) async fn compile_grammar(self: &Arc<Self>, mut job: PreparedJob) -> Result<PreparedJob> {
        if job.setup.has_grammar() {
            let service = self.clone();
            let setup = job.setup;
            let compile = move || service.model.compile_grammar(setup).map_err(Error::invalid);
            job.setup = self.shared.budget.workers.schemas.run(compile).await?;
            job.account.add_grammar(job.setup.grammar_bytes())?;
        }
        Ok(job)
    }

    /// Queues a job's replies, or gives the last refusal that can come before a response begins.
    ///
    /// Only the thread that serves the connections calls it. So a connection owns its replies from the start,
    /// and cancels them as it closes, and nobody else adds to the load between counting it and joining it.
    pub(crate) fn admit(self: &Arc<Self>, job: PreparedJob) -> Result<Generation> {
        let PreparedJob { prompts, replies, setup, mut options, account } = job;
        // The load is the engine's own count, so a finished reply that is read slowly holds no place.
        let stats = self.model.stats();
        if stats.running + stats.waiting + prompts.len() * replies > self.shared.capacity() {
            return Err(self.shared.busy());
        }
        let prompt_tokens = prompts[0].len();
        let all_prompt_tokens = prompts.iter().map(Vec::len).sum();
        let first_seed = options.sampling.seed;
        let mut choices = Vec::new();
        for prompt in prompts {
            for (number, prompt) in (0..).zip(std::iter::repeat_n(prompt, replies)) {
                // With one seed, all the replies to a prompt would be the same.
                options.sampling.seed = first_seed.map(|seed| seed.wrapping_add(number));
                let reply = self.model.start_reply(prompt, &setup, &options).map_err(Error::invalid)?;
                choices.push(Choice::new(choices.len(), reply, self.clone()));
            }
        }
        self.record.note_start(choices.len(), all_prompt_tokens);
        Ok(Generation::new(choices, account, prompt_tokens, self.record.clone()))
    }

    pub(crate) fn encode(&self, input: Input, cache_salt: &str) -> Result<Encoded> {
        match input {
            Input::Chat(conversation) => {
                self.check_size(&conversation.visible_texts())?;
                let chat = self.prepare_chat(conversation, cache_salt)?;
                Ok(Encoded { prompts: vec![chat.ids], setup: chat.setup })
            }
            Input::Raw { prompts, format } => {
                let setup = self.model.prepare_completion(format.as_ref()).map_err(Error::invalid)?;
                Ok(Encoded { prompts, setup })
            }
        }
    }

    /// Gives the number of replies.
    fn check_fit(&self, prompts: &[Vec<u32>], replies: usize) -> Result<usize> {
        let count = prompts.len() * replies;
        let context = self.model.context();
        let limit = limits::CHOICES.min(self.shared.capacity());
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
    fn reply_bytes(&self, options: &ReplyOptions, prompt: &[u32]) -> usize {
        let (sampling, vocab) = (&options.sampling, self.model.vocab());
        let seen = if sampling.has_penalties() { prompt.len().min(vocab) } else { 0 };
        let stops = options.stop.iter().map(String::len).sum::<usize>();
        let masks = 2 * vocab / 8;
        REPLY_BYTES
            + prompt.len() * PROMPT_TOKEN_BYTES
            + (seen + sampling.logit_bias.len()) * ADJUSTED_TOKEN_BYTES
            + size_of_val(&sampling.logit_bias[..])
            + stops
            + masks
    }

    /// The most tokens in each reply. A request that leaves that open gets as many as there could be memory for.
    fn token_limit(
        &self,
        asked: &ReplyOptions,
        room: usize,
        replies: usize,
        account: &Account,
    ) -> Result<usize> {
        let wanted = asked.max_tokens.min(self.shared.options.max_tokens).min(room);
        let most = account.max_tokens(replies);
        let is_open = asked.max_tokens >= room && !asked.ignore_eos && asked.min_tokens < most;
        if wanted <= most || is_open {
            return Ok(wanted.min(most));
        }
        Err(Error::invalid(format!(
            "replies of {wanted} tokens would take over the limit of {} of memory, which holds {most}; lower the token \
             limit, `n` or the number of log-probabilities, or ask for a stream",
            Bytes(account.limit() as u64)
        )))
    }
}
