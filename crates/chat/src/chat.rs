//! The steps from a conversation to a prompt, in order.

use std::sync::Arc;

use anyhow::Result;
use celer_allowance::JsonSize;
use celer_template::{ChatRequest, ChatTemplate, Message, OverBudget};
use celer_tokenizer::{Controls, Detokenizer, Tokenizer};
use celer_tools::probe::{Probe, answer, question};
use celer_tools::{Demands, Dialect, Format, Found, Grammar, ParserSetup, ReplyParser, Thinking};

use crate::abilities::TemplateAbilities;
use crate::opening::Opening;
use crate::pictures::{PictureTokens, Pictures};
use crate::repair::Repair;
use crate::rules::ReplyRules;
use crate::stand_ins::StandIns;
use crate::{guard, normalize};

/// How many copies of a conversation are alive while its template runs.
const RENDERING_COPIES: usize = 6;

/// A model's tokenizer and template, with what was learned by trying the template out. Keep one a model.
pub struct Chat {
    tokenizer: Tokenizer,
    template: ChatTemplate,
    dialect: Arc<Dialect>,
    abilities: TemplateAbilities,
    controls: Controls,
    picture_tokens: Option<PictureTokens>,
    notes: Vec<String>,
}

/// A conversation that is ready to run. Clone the readers for each reply to it.
#[non_exhaustive]
pub struct Prompt {
    /// The prompt, for showing. Encoding it again would make control tokens of what `ids` keeps as text.
    pub text: String,
    pub ids: Vec<u32>,
    /// The numbers of the pictures that it shows, in the order that it has them.
    pub pictures: Vec<usize>,
    /// Decodes the reply, spelling out just the special tokens that `parser` needs.
    pub detokenizer: Detokenizer,
    pub parser: ReplyParser,
    /// What the rules allow, unless that is anything.
    pub grammar: Option<Grammar>,
    /// What encloses the reply's reasoning, if it may have any.
    pub reasoning: Option<ReasoningMarks>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReasoningMarks {
    pub open: String,
    pub close: String,
    /// The reply starts inside the reasoning.
    pub is_open: bool,
}

impl Chat {
    pub fn new(tokenizer: Tokenizer, template: ChatTemplate) -> Result<Self> {
        Self::with_pictures(tokenizer, template, None)
    }

    /// For a model that can see, if there are `picture_tokens`.
    pub fn with_pictures(
        tokenizer: Tokenizer,
        template: ChatTemplate,
        picture_tokens: Option<PictureTokens>,
    ) -> Result<Self> {
        let probe = Probe::new(&template);
        let found = Dialect::find(&probe, &tokenizer);
        let abilities = TemplateAbilities::of(&probe, &found, picture_tokens.as_ref());
        let notes = notes_on(&found);

        // A template may put a role's token together from parts, so its output counts as well.
        let turns = [Message::new("system", "."), question(), answer(), question()];
        let mut markup = vec![template.sources(), probe.render(&turns), probe.render(&turns[1..])];
        markup.extend(
            [found.dialect.call_texts(), found.dialect.frame.texts()].concat().into_iter().map(str::to_owned),
        );
        markup.extend(
            picture_tokens.iter().flat_map(|tokens| [tokens.marker.clone(), tokens.placeholder.clone()]),
        );
        let controls = Controls::new(&tokenizer, &markup.concat())?;
        Ok(Self {
            tokenizer,
            template,
            dialect: found.dialect.into(),
            abilities,
            controls,
            picture_tokens,
            notes,
        })
    }

    /// Where the way of writing tool calls comes from: `response_template`, `template`, or a hand-written
    /// dialect's name, such as `harmony`.
    pub fn dialect(&self) -> &'static str {
        self.dialect.name
    }

    /// What someone who serves this model should be told once.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Repairs, renders and encodes a conversation. Any error is the request's to mend.
    ///
    /// Roles and replayed calls are brought to a form that the template takes, and what it has no place
    /// for is written into the turns that it does show. A control token's spelling stays text everywhere
    /// but in system turns.
    pub fn prepare(&self, request: ChatRequest, rules: &ReplyRules) -> Result<Prompt> {
        self.prepare_with_pictures(request, rules, &[])
    }

    /// The same for a conversation that has a [bare part](crate::picture_part) for each of `picture_texts`, in order.
    pub fn prepare_with_pictures(
        &self,
        mut request: ChatRequest,
        rules: &ReplyRules,
        picture_texts: &[&str],
    ) -> Result<Prompt> {
        let frame = &self.dialect.frame;
        let mut stand_ins = StandIns::new(&request)?;
        let tokens = self.picture_tokens.as_ref().filter(|_| !picture_texts.is_empty());
        let mut pictures = tokens.map(|tokens| Pictures::new(tokens, picture_texts, stand_ins.unique_text()));
        let tools = normalize::normalize(&mut request, &mut stand_ins, pictures.as_mut())?;
        let tools: Arc<[_]> = rules.callable(tools)?.into();
        if tools.is_empty() {
            request.tools = None;
        }
        let prefill = match request.messages.last() {
            Some(last) if request.continues() => Some(last.text().to_owned()),
            _ => None,
        };
        if self.abilities.unescapes_results {
            normalize::unescape_results(&mut request.messages, &mut stand_ins)?;
        }
        let reserved = Vec::from_iter(pictures.iter().flat_map(Pictures::reserved_spellings));
        let guard = guard::protect(
            &self.controls,
            &mut request,
            &[&frame.reasoning_open, &frame.reasoning_close],
            &reserved,
        )?;
        let size = JsonSize::of(&request);
        celer_allowance::spend(RENDERING_COPIES * size.copied() + size.indented())?;
        let (rendered, pictures) = self.render(&request, &stand_ins, pictures.as_ref())?;
        let (text, ids) = guard.encode(&self.tokenizer, &rendered)?;

        let opening = Opening::of(&text, prefill.as_deref(), frame, &self.abilities.open_invitation);
        let demands = Demands {
            tools: &tools,
            forces_call: rules.forces_call(),
            several_calls: rules.several_calls(),
            format: rules.format.as_ref(),
            thinking: opening.thinking,
            answer_start: &opening.answer_start,
        };
        let grammar = demands.grammar(&self.tokenizer, &self.dialect)?;
        let reasoning = match opening.thinking {
            Thinking::Never => None,
            thinking => Some(ReasoningMarks {
                open: frame.reasoning_open.clone(),
                close: frame.reasoning_close.clone(),
                is_open: thinking == Thinking::Open,
            }),
        };
        let call_texts = if tools.is_empty() { Vec::new() } else { self.dialect.call_texts() };
        let mut detokenizer =
            Detokenizer::new(&self.tokenizer).keep_markup(&[frame.texts(), call_texts].concat());
        if request.continues() {
            detokenizer = detokenizer.continuing();
        }
        let setup = ParserSetup {
            tools,
            opening: opening.text,
            max_calls: if rules.several_calls() { usize::MAX } else { 1 },
            trims_content: matches!(rules.format, Some(Format::Json { .. })) && prefill.is_none(),
        };
        Ok(Prompt {
            text,
            ids,
            pictures,
            detokenizer,
            parser: ReplyParser::new(self.dialect.clone(), setup),
            grammar,
            reasoning,
        })
    }

    /// A template that fails on a conversation would fail on all that continue it. So it is asked for less and
    /// less, down to plain turns of text. If it refuses even those, its first complaint is the error.
    fn render(
        &self,
        request: &ChatRequest,
        stand_ins: &StandIns,
        pictures: Option<&Pictures>,
    ) -> Result<(String, Vec<usize>)> {
        let render = |abilities: &TemplateAbilities| {
            let (mut stand_ins, mut pictures) = (stand_ins.clone(), pictures.cloned());
            let request = Repair { can: abilities, dialect: &self.dialect, stand_ins: &mut stand_ins }
                .apply(request.clone(), pictures.as_mut());
            let prompt = stand_ins.resolve(&self.template.render(&request)?);
            match pictures {
                Some(pictures) => pictures.resolve(&prompt),
                None => Ok((prompt, Vec::new())),
            }
        };
        render(&self.abilities).or_else(|error| {
            // Running out of the budget takes long, and a plainer conversation is no shorter.
            if error.is::<OverBudget>() || celer_allowance::check().is_err() {
                return Err(error);
            }
            self.abilities.fallbacks().iter().find_map(|abilities| render(abilities).ok()).ok_or(error)
        })
    }
}

/// What someone who serves the model should be told about its dialect.
fn notes_on(found: &Found) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(error) = &found.declared_error {
        notes.push(format!(
            "the tokenizer's response_template is not used, so replies are read by the chat template: {error:#}"
        ));
    }
    if found.is_taught {
        let note = "no syntax for tool calls was found in the chat template, so a request with tools teaches the \
                    model Hermes's; a model that was not trained on that may call them badly";
        notes.push(note.to_owned());
    }
    notes
}
