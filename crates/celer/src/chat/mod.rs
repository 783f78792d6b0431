//! Chat with tools, reasoning and response formats, on top of [`Model::generate`].
//!
//! [`Model::chat`] does everything in one call. It is made of three stages, which a server calls one by one so that it
//! can run each on a suitable thread and account for its memory first:
//!
//! 1. [`Model::prepare_chat`] renders and tokenizes the conversation, and decodes its pictures.
//! 2. [`Model::compile_grammar`] compiles the grammar for its tools and its format, which can take seconds.
//! 3. [`Model::start_reply`] queues a reply. It can be called several times for one prompt.

mod constraint;
mod conversation;
mod event;
mod options;
mod reader;
mod reply;
mod setup;
mod turn;

use anyhow::{Result, ensure};
use celer_chat::{Prompt, ReplyRules};

pub use self::constraint::GrammarFailure;
use self::constraint::{ChatConstraint, ReasoningBudget};
pub use self::conversation::Conversation;
pub use self::event::{ChatDelta, ChatEvent, ReplyEnd};
pub use self::options::ReplyOptions;
use self::reader::DeltaReader;
pub use self::reader::UncheckedDelta;
pub use self::reply::ChatReply;
pub use self::setup::{PreparedChat, ReplySetup};
pub use self::turn::AssistantTurn;
use crate::{ChatRequest, Detokenizer, Format, ImageAccess, Model, Task};

impl Model {
    /// Starts the model's next turn in a conversation, with the model's own sampling defaults.
    ///
    /// It returns once the reply is queued. An error here is the conversation's fault, such as a schema that can't be
    /// enforced or a prompt that is longer than the context.
    pub fn chat(&self, conversation: &Conversation) -> Result<ChatReply> {
        self.chat_with(conversation, &self.reply_options())
    }

    /// Like [`chat`](Self::chat), with options for sampling and for when to stop.
    pub fn chat_with(&self, conversation: &Conversation, options: &ReplyOptions) -> Result<ChatReply> {
        let access = ImageAccess { cache_salt: &options.cache_salt, ..ImageAccess::default() };
        let PreparedChat { ids, setup, .. } = self.prepare_chat_with(conversation.clone(), access)?;
        self.start_reply(ids, &self.compile_grammar(setup)?, options)
    }

    /// The options that [`chat`](Self::chat) uses. Change the ones that should differ.
    pub fn reply_options(&self) -> ReplyOptions {
        ReplyOptions::new(self.prompter().sampling.clone())
    }

    /// Warnings about the model's chat template, for whoever serves the model to read once. A model that has no
    /// template has none.
    pub fn chat_warnings(&self) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        if self.prompter().template.is_none() || self.prompter().tasks() != [Task::Generate] {
            return Ok(warnings);
        }
        let notes = self.chat_adapter()?.notes();
        if let Err(error) = self.prepare_chat(ChatRequest::user("Hi").into()) {
            warnings.push(format!("chat requests may fail, as a plain greeting does: {error:#}"));
        }
        warnings.extend_from_slice(notes);
        Ok(warnings)
    }

    /// The first stage of [`chat`](Self::chat): renders and tokenizes a conversation, however long it is.
    ///
    /// Roles and earlier tool calls are rewritten into a form that the template accepts. If a user types the spelling
    /// of a special token, the model sees those characters and not the token.
    pub fn prepare_chat(&self, conversation: Conversation) -> Result<PreparedChat> {
        self.prepare_chat_with(conversation, ImageAccess::default())
    }

    /// Like [`prepare_chat`](Self::prepare_chat), for a program that has several users or fetches their pictures.
    pub fn prepare_chat_with(&self, conversation: Conversation, access: ImageAccess) -> Result<PreparedChat> {
        let Conversation { request, tool_choice, single_call, format } = conversation;
        let rules = ReplyRules { tool_choice, single_call, format };
        let (Prompt { text, ids, detokenizer, parser, grammar, reasoning, .. }, tiles) =
            self.prompter().prepare(self.chat_adapter()?, request, &rules, access)?;
        let mut setup = ReplySetup::new(detokenizer, grammar);
        setup.parser = Some(parser);
        setup.reasoning = reasoning;
        setup.tiles = tiles;
        Ok(PreparedChat { text, ids, setup })
    }

    /// Takes the place of [`prepare_chat`](Self::prepare_chat) for a prompt that has no chat template. The whole reply
    /// is text, which continues the prompt and fits `format` if there is one.
    pub fn prepare_completion(&self, format: Option<&Format>) -> Result<ReplySetup> {
        let grammar = match format {
            Some(format) => Some(self.grammars()?.raw(format)),
            None => None,
        };
        Ok(ReplySetup::new(Detokenizer::new(&self.prompter().tokenizer).continuing(), grammar))
    }

    /// The second stage of [`chat`](Self::chat): compiles the grammar, if there is one. This can take seconds. It
    /// fails on a strict schema that is malformed, too large or impossible to satisfy.
    pub fn compile_grammar(&self, mut setup: ReplySetup) -> Result<ReplySetup> {
        if let Some(grammar) = setup.uncompiled.take() {
            setup.compiled = Some(self.grammars()?.start(&grammar)?.into());
        }
        Ok(setup)
    }

    /// The last stage of [`chat`](Self::chat): queues one reply to `prompt`, without blocking.
    pub fn start_reply(
        &self,
        prompt: Vec<u32>,
        setup: &ReplySetup,
        options: &ReplyOptions,
    ) -> Result<ChatReply> {
        ensure!(
            setup.uncompiled.is_none(),
            "the reply's grammar is not compiled; call `compile_grammar` first"
        );
        ensure!(
            !(options.ignore_eos && setup.has_grammar()),
            "`ignore_eos` can't go with a schema or a forced call, which must end"
        );
        let mut request = options.applied_to(self.prompter().tokens(prompt));
        request.tiles = setup.tiles.clone();
        request.detokenizer = setup.detokenizer.clone();
        if options.keeps_special {
            request.detokenizer = request.detokenizer.keep_special();
        }
        request.constraint =
            ChatConstraint::boxed(setup.compiled.clone(), self.reasoning_budget(setup, options)?);

        let reader = DeltaReader::new(setup.parser.clone(), setup.check.clone(), options.keeps_stop);
        let grammar_size = setup.compiled.as_ref().map(|grammar| grammar.size.clone());
        Ok(ChatReply::new(self.generate(request)?, reader, grammar_size.unwrap_or_default()))
    }

    /// There is none if the model doesn't reason, or if the reply would end before the budget does.
    fn reasoning_budget(
        &self,
        setup: &ReplySetup,
        options: &ReplyOptions,
    ) -> Result<Option<ReasoningBudget>> {
        match (&setup.reasoning, options.reasoning_budget) {
            (Some(marks), Some(tokens)) if tokens < options.max_tokens => {
                let tokenizer = self.prompter().tokenizer.clone();
                ReasoningBudget::new(tokens, marks.clone(), tokenizer, self.vocab()).map(Some)
            }
            _ => Ok(None),
        }
    }
}
