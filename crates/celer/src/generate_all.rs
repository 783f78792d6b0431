//! A reply to each of any number of prompts, with the engine's batch kept full.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::{
    AssistantTurn, ChatEvent, ChatReply, Conversation, Format, ImageAccess, Model, PreparedChat,
    ReplyOptions, ReplySetup, Task,
};

/// How many replies are queued beyond those that run, so that a place in the batch is filled as soon as it is free. The
/// prompts after those take no memory yet.
const QUEUED_AHEAD: usize = 64;

/// It counts down, away from the numbers that callers choose for their own groups.
static NEXT_GROUP: AtomicU64 = AtomicU64::new(u64::MAX);

/// What a model can reply to.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// The model takes the next turn.
    Chat(Conversation),
    /// The model continues the text, with no chat template, in the format if there is one.
    Text { text: String, format: Option<Format> },
}

/// The context of the error for a prompt that [`Model::generate_all`] refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BadPrompt {
    /// Its place among the prompts.
    pub index: usize,
}

impl fmt::Display for BadPrompt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prompts[{}] can't be used", self.index)
    }
}

impl Model {
    /// Starts the reply to one prompt of either kind.
    pub fn reply_to(&self, prompt: Prompt, options: &ReplyOptions) -> Result<ChatReply> {
        let (ids, setup) = self.prepare_prompt(prompt, options)?;
        self.start_reply(ids, &self.compile_grammar(setup)?, options)
    }

    /// A reply to each prompt, in order. As many run at once as [`LoadOptions::sequences`](crate::LoadOptions::sequences)
    /// allows, and they take turns with other callers' requests.
    ///
    /// The prompts are read twice. The first time, before any reply starts, one that can't be rendered or doesn't fit the
    /// context fails the call with a [`BadPrompt`]. A reply that fails later has its own error, and the others go on.
    pub fn generate_all(
        &self,
        prompts: impl Iterator<Item = Prompt> + Clone,
        options: &ReplyOptions,
    ) -> Result<Vec<Result<AssistantTurn>>> {
        pollster::block_on(self.generate_all_async(prompts, options))
    }

    /// The same on any executor, whose thread renders the prompts. Dropping the future cancels the replies.
    pub async fn generate_all_async(
        &self,
        prompts: impl Iterator<Item = Prompt> + Clone,
        options: &ReplyOptions,
    ) -> Result<Vec<Result<AssistantTurn>>> {
        self.check_all(prompts.clone(), options)?;
        let mut options = options.clone();
        options.group.get_or_insert_with(|| NEXT_GROUP.fetch_sub(1, Ordering::Relaxed));

        let mut prompts = prompts.enumerate();
        let mut turns = Vec::new();
        let mut unfinished = FuturesUnordered::new();
        loop {
            while unfinished.len() < self.stats().running + QUEUED_AHEAD
                && let Some((index, prompt)) = prompts.next()
            {
                celer_allowance::check()?;
                match self.reply_to(prompt, &options) {
                    Ok(reply) => {
                        unfinished.push(next_event(index, reply));
                        turns.push(Ok(AssistantTurn::default()));
                    }
                    // Nothing has run yet, and what is wrong, such as a schema, is likely wrong with them all.
                    Err(error) if index == 0 => return Err(error.context(BadPrompt { index })),
                    Err(error) => turns.push(Err(error)),
                }
            }
            let Some((index, reply, event)) = unfinished.next().await else { return Ok(turns) };
            match (event, &mut turns[index]) {
                (Some(Ok(event)), Ok(turn)) => {
                    turn.add(event);
                    unfinished.push(next_event(index, reply));
                }
                (Some(Err(error)), turn) => *turn = Err(error),
                _ => {}
            }
        }
    }

    fn check_all(&self, prompts: impl Iterator<Item = Prompt>, options: &ReplyOptions) -> Result<()> {
        self.prompter().require(Task::Generate)?;
        options.sampling.check()?;
        for (index, prompt) in prompts.enumerate() {
            celer_allowance::check()?;
            self.prepare_prompt(prompt, options)
                .and_then(|(ids, _)| self.prompter().tokens(ids).check(self.context(), self.vocab()))
                .context(BadPrompt { index })?;
        }
        Ok(())
    }

    fn prepare_prompt(&self, prompt: Prompt, options: &ReplyOptions) -> Result<(Vec<u32>, ReplySetup)> {
        match prompt {
            Prompt::Chat(conversation) => {
                let access = ImageAccess { cache_salt: &options.cache_salt, ..ImageAccess::default() };
                let PreparedChat { ids, setup, .. } = self.prepare_chat_with(conversation, access)?;
                Ok((ids, setup))
            }
            Prompt::Text { text, format } => {
                Ok((self.prompter().text(&text)?.prompt, self.prepare_completion(format.as_ref())?))
            }
        }
    }
}

/// It hands the reply back with its event, so that one set of futures can wait for them all.
async fn next_event(index: usize, mut reply: ChatReply) -> (usize, ChatReply, Option<Result<ChatEvent>>) {
    let event = reply.next_async().await;
    (index, reply, event)
}
