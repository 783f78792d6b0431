//! The envelope that the replies of `/api/chat` and `/api/generate` share.

use std::time::{Duration, Instant};

use celer::ReplyEnd;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use crate::api::logprobs::{List, Scores};
use crate::budget::Footprint;
use crate::delta::Delta;
use crate::error::{Api, Error};
use crate::job::Job;
use crate::respond::{Events, Framing, Writer};
use crate::service::Service;

/// What one route puts in a reply.
pub(super) trait Form: Send + 'static {
    fn note_prompt(&mut self, _prompt: &[u32]) {}

    fn footprint(&self, usual: Footprint) -> Footprint {
        usual
    }

    /// It sees every delta once.
    fn fields(&mut self, delta: &Delta) -> Value;
}

/// The fields that say which model answered and how long that took.
pub(super) struct Stamp {
    model: String,
    start: Instant,
    load: Duration,
}

impl Stamp {
    pub(super) fn new(service: &Service) -> Self {
        let load = service.record.facts().load.unwrap_or_default();
        Self { model: service.name().to_owned(), start: service.record.start(), load }
    }

    pub(super) fn add_totals(&self, fields: &mut Value, prompt_tokens: usize) {
        fields["model"] = self.model.clone().into();
        fields["total_duration"] = nanoseconds(self.start.elapsed().as_secs_f64());
        fields["load_duration"] = nanoseconds(self.load.as_secs_f64());
        fields["prompt_eval_count"] = prompt_tokens.into();
    }
}

/// Clients divide by these, so none is zero.
fn nanoseconds(seconds: f64) -> Value {
    ((seconds * 1e9) as u64).max(1).into()
}

pub(super) struct Replies<F> {
    form: F,
    stamp: Stamp,
    scores: Option<Scores>,
}

#[derive(Serialize)]
struct Line<'a> {
    #[serde(flatten)]
    fields: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<List<'a>>,
}

impl<F: Form> Replies<F> {
    pub(super) fn writer(form: F, job: &Job, service: &Service) -> Box<dyn Writer> {
        let scores = job.options.logprobs.map(|_| Scores::of_text(service));
        Box::new(Self { form, stamp: Stamp::new(service), scores })
    }

    fn line<'a>(&'a mut self, delta: &'a Delta) -> Line<'a> {
        let mut fields = self.form.fields(delta);
        fields["model"] = self.stamp.model.clone().into();
        fields["created_at"] = Timestamp::now().to_string().into();
        fields["done"] = delta.end.is_some().into();
        if let Some(ReplyEnd { finish, usage, speed, .. }) = &delta.end {
            let time =
                |tokens: usize, rate: f64| nanoseconds(if rate > 0.0 { tokens as f64 / rate } else { 0.0 });
            self.stamp.add_totals(&mut fields, usage.prompt_tokens);
            fields["done_reason"] = if finish.is_cut_short() { "length" } else { "stop" }.into();
            fields["prompt_eval_duration"] = time(usage.prompt_tokens - usage.cached_tokens, speed.prefill);
            fields["eval_count"] = usage.generated_tokens.into();
            fields["eval_duration"] = time(usage.generated_tokens, speed.decode);
        }
        let scores = self.scores.as_ref().filter(|scores| scores.has_any(delta));
        Line { fields, logprobs: scores.map(|scores| scores.list(delta)) }
    }
}

impl<F: Form> Writer for Replies<F> {
    fn whole(&mut self, replies: Vec<Delta>) -> serde_json::Result<String> {
        serde_json::to_string(&self.line(&replies[0]))
    }

    fn framing(&self) -> Framing {
        Framing::Lines
    }

    fn streams_by_default(&self) -> bool {
        true
    }

    fn note_prompt(&mut self, prompt: &[u32]) {
        self.form.note_prompt(prompt);
    }

    fn footprint(&self, streams: bool) -> Footprint {
        self.form.footprint(Footprint::usual(streams))
    }

    fn delta(&mut self, delta: Delta, out: &mut Events) {
        // Clients take only whole calls.
        let mut whole = Delta::default();
        whole.absorb(delta);
        let has_events = !whole.events.is_empty();
        let line = self.line(&whole);
        if has_events || whole.end.is_some() || line.logprobs.is_some() {
            out.line(&line);
        }
    }

    fn heartbeat(&mut self, out: &mut Events) {
        out.line(&self.line(&Delta::default()));
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.line(&error.to_json(Api::Ollama));
    }
}
