//! How `run`, `generate` and `chat` sample and end a reply, and what they say of it afterwards.

use std::io::Write;

use anyhow::Result;
use celer::{ChatEvent, Date, Finish, Loader, Model, Prompter, ReplyOptions, Request, Speed, Task, Usage};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::args::SamplingArgs;
use crate::request_file::RequestFile;

/// It is serialized as the fields of a request file.
#[derive(clap::Args, Serialize)]
pub(crate) struct ReplyArgs {
    /// The most tokens in a reply [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<usize>,
    /// End a reply just before this text. May be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    stop: Vec<String>,
    /// The date that the chat template sees [default: today]
    #[arg(long, value_name = "YYYY-MM-DD")]
    #[serde(skip)]
    date: Option<Date>,
    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) sampling: SamplingArgs,
}

/// What a user can do about a reply that was cut short.
pub(crate) struct Advice {
    pub(crate) full_context: &'static str,
    pub(crate) looping: &'static str,
}

impl ReplyArgs {
    /// The model's prompter, whose template sees the date.
    pub(crate) fn prompter(&self, loader: &Loader) -> Result<Prompter> {
        let mut prompter = loader.prompter()?;
        prompter.require(Task::Generate)?;
        prompter.template = prompter.template.map(|template| template.with_date(self.date));
        Ok(prompter)
    }

    pub(crate) fn options(&self, model: &Model) -> ReplyOptions {
        let mut options = model.reply_options();
        options.sampling = self.sampling.over(&options.sampling);
        options.max_tokens = self.max_tokens.unwrap_or(usize::MAX);
        options.stop = self.stop.clone();
        options.stop_loops = self.stops_loops(model.prompter());
        options
    }

    pub(crate) fn applied_to(&self, mut request: Request, prompter: &Prompter) -> Request {
        request.sampling = self.sampling.over(&request.sampling);
        request.max_tokens = self.max_tokens.unwrap_or(usize::MAX);
        request.stop = self.stop.clone();
        request.stop_loops = self.stops_loops(prompter);
        request
    }

    /// Whoever has chosen a temperature or a limit gets exactly that.
    fn stops_loops(&self, prompter: &Prompter) -> bool {
        !prompter.names_sampling() && !self.sampling.has_temperature() && self.max_tokens.is_none()
    }

    /// Says so if something other than the model or the reply's own limit has ended it.
    pub(crate) fn report_cut(&self, usage: Usage, finish: Option<&Finish>, advice: &Advice) {
        match finish {
            Some(Finish::Loop) => {
                tracing::warn!(
                    "the reply was ended because it was repeating itself in a loop; {}",
                    advice.looping
                );
            }
            Some(Finish::Length) if self.max_tokens.is_none_or(|limit| usage.generated_tokens < limit) => {
                let (context, advice) = (usage.prompt_tokens + usage.generated_tokens, advice.full_context);
                tracing::warn!(
                    "the reply was cut short, as the context of {context} tokens is full; {advice}"
                );
            }
            _ => {}
        }
    }

    /// Takes from a request file what no flag has set, and refuses what is left of it.
    pub(crate) fn fill_from(&mut self, file: &mut RequestFile) -> Result<()> {
        self.max_tokens = self.max_tokens.or(file.max_tokens()?);
        self.stop.extend(file.stop()?);
        self.sampling.fill_from(file)?;
        file.refuse_unused()
    }

    /// The settings that have been given, as a request file has them.
    pub(crate) fn fields(&self) -> Result<Map<String, Value>> {
        // By way of text, since a `Value` would widen the f32 0.7 to 0.699999988079071.
        let mut fields: Map<String, Value> = serde_json::from_str(&serde_json::to_string(self)?)?;
        fields.retain(|_, value| !value.is_null());
        Ok(fields)
    }

    /// These settings, with some fields of a request file in place of their own. A null brings back the default.
    pub(crate) fn with_fields(&self, changes: Map<String, Value>) -> Result<Self> {
        let mut fields = self.fields()?;
        fields.extend(changes);
        let sampling = self.sampling.only_biases();
        let mut changed = Self { max_tokens: None, stop: Vec::new(), date: self.date, sampling };
        changed.fill_from(&mut RequestFile::of_fields(fields))?;
        changed.sampling.check()?;
        Ok(changed)
    }
}

pub(crate) fn report_speed(usage: Usage, speed: Speed) {
    let mut line = format!("prompt: {} tokens", usage.prompt_tokens);
    if usage.cached_tokens > 0 {
        line += &format!(" ({} cached)", usage.cached_tokens);
    }
    line += &format!(
        ", {:.1} tok/s; reply: {} tokens, {:.1} tok/s",
        speed.prefill, usage.generated_tokens, speed.decode
    );
    if usage.drafted_tokens > 0 {
        line += &format!("; drafts: {} of {} accepted", usage.accepted_tokens, usage.drafted_tokens);
    }
    notice!("{line}");
}

/// Prints a reply's reasoning on stderr, apart from its answer.
#[derive(Default)]
pub(crate) struct ReasoningPrinter {
    is_reasoning: bool,
}

impl ReasoningPrinter {
    pub(crate) fn see(&mut self, event: &ChatEvent) {
        match event {
            ChatEvent::Reasoning(text) => {
                self.is_reasoning = true;
                _ = write!(std::io::stderr(), "{text}");
            }
            ChatEvent::Text(_) if std::mem::take(&mut self.is_reasoning) => notice!("\n"),
            _ => {}
        }
    }
}
