//! Turns any client's conversation into a prompt that suits the model, with the means to read its reply.

mod abilities;
mod guard;
mod normalize;
mod repair;
mod rules;

use anyhow::Result;

use self::abilities::Abilities;
pub(crate) use self::guard::Controls;
use self::guard::Guard;
use self::rules::Thinking;
pub use self::rules::{ReplyRules, ToolChoice};
use crate::dialect::harmony;
use crate::reply::ThinkTags;
use crate::{ChatRequest, ChatTemplate, Detokenizer, Grammar, ReplyParser, Tokenizer};

/// A model's tokenizer and template, with what was learned by trying the template out. Keep one a model.
pub struct Chat {
    tokenizer: Tokenizer,
    template: ChatTemplate,
    abilities: Abilities,
    tags: &'static ThinkTags,
    /// The template spells the tags, so the model was trained to reason.
    reasons: bool,
    controls: Controls,
}

/// A conversation that is ready to run. Clone the readers for each reply to it.
#[non_exhaustive]
pub struct Prompt {
    /// The prompt, for showing. Encoding it again would make control tokens of what `ids` keeps as text.
    pub text: String,
    pub ids: Vec<u32>,
    /// Decodes the reply, spelling out just the special tokens that `parser` needs.
    pub detokenizer: Detokenizer,
    pub parser: ReplyParser,
    /// What the rules allow, unless that is anything.
    pub grammar: Option<Grammar>,
    /// What encloses the reply's reasoning, if it may have any.
    pub reasoning: Option<ReasoningMarks>,
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ReasoningMarks {
    pub open: &'static str,
    pub close: &'static str,
    /// The prompt ends with `open`, so the reply starts inside.
    pub is_open: bool,
}

impl Chat {
    pub fn new(tokenizer: Tokenizer, template: ChatTemplate) -> Result<Self> {
        let source = [false, true].map(|with_tools| template.source(with_tools).unwrap_or_default()).concat();
        let tags = ThinkTags::of(&source);
        let abilities = Abilities::of(&template, tags);
        let reasons = source.contains(tags.open) || source.contains(tags.close);
        // A template may put a role's token together from parts, so its output counts as well.
        let turns = ["system", "user", "assistant", "user"].map(|role| crate::Message::new(role, "."));
        let samples =
            [&turns[..], &turns[1..]].map(|turns| template.render(&ChatRequest::new(turns.to_vec())));
        let samples = samples.into_iter().flatten().chain(abilities.dialect.markup().map(str::to_owned));
        let controls = Controls::new(&tokenizer, &(source + &samples.collect::<String>()))?;
        Ok(Self { tokenizer, template, abilities, tags, reasons, controls })
    }

    /// The way of writing tool calls that is used with this model, such as `hermes` or `qwen-xml`.
    pub fn dialect(&self) -> &'static str {
        self.abilities.dialect.name
    }

    /// Repairs, renders and encodes a conversation. Any error is the request's to mend.
    ///
    /// Roles and replayed calls are brought to a form that the template takes, and what it has no place
    /// for is written into the turns that it does show. A control token's spelling stays text everywhere
    /// but in system turns.
    pub fn prepare(&self, mut request: ChatRequest, rules: &ReplyRules) -> Result<Prompt> {
        let (dialect, tags) = (self.abilities.dialect, self.tags);
        let tools = rules.callable(normalize::normalize(&mut request)?)?;
        request.tools.take_if(|_| tools.is_empty());
        let guard = Guard::protect(&self.controls, &mut request, &[tags.open, tags.close])?;
        repair::repair(&mut request, &self.abilities);
        let (text, ids) = guard.encode(&self.tokenizer, &self.template.render(&request)?)?;

        let thinking = if tags.opened_by(&text) {
            Thinking::Open(tags)
        } else if self.reasons && !tags.closed_by(&text) {
            Thinking::Optional(tags)
        } else {
            Thinking::Never
        };
        let grammar = rules.grammar(&self.tokenizer, dialect, &thinking, &tools);
        let marks = |(open, close), is_open| Some(ReasoningMarks { open, close, is_open });
        let reasoning = match thinking {
            _ if dialect.channels => marks(harmony::REASONING, false),
            Thinking::Never => None,
            Thinking::Optional(_) => marks((tags.open, tags.close), false),
            Thinking::Open(_) => marks((tags.open, tags.close), true),
        };
        let markup = dialect.markup().filter(|_| dialect.channels || !tools.is_empty()).chain(tags.markup());
        let mut detokenizer = Detokenizer::new(&self.tokenizer).keep_markup(markup);
        if request.continues() {
            detokenizer = detokenizer.continuing();
        }
        let most_calls = if rules.several_calls() { usize::MAX } else { 1 };
        let parser = ReplyParser::new(dialect, tags, &text, tools.into(), most_calls);
        Ok(Prompt { text, ids, detokenizer, parser, grammar, reasoning })
    }
}
