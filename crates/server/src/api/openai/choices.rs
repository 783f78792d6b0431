//! The envelope of `choices` and `usage` that chat and text completions share.

use celer::{Finish, ReplyEnd};
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::api::llama;
use crate::budget::Footprint;
use crate::delta::Delta;
use crate::error::{Api, Error, Result};
use crate::field::Field;
use crate::id;
use crate::respond::{Events, Writer};
use crate::service::Service;

/// What one route puts in a choice.
pub(super) trait Form: Send + 'static {
    const ID_PREFIX: &'static str;
    /// The `object` field of a whole response.
    const WHOLE_OBJECT: &'static str;
    /// The `object` field of a stream's chunk.
    const CHUNK_OBJECT: &'static str;

    fn whole(&mut self, reply: &Delta) -> Value;

    /// A choice's `logprobs`, which are written at once, since they can be most of a response.
    fn logprobs(&mut self, delta: &Delta, is_chunk: bool) -> Option<Box<RawValue>>;

    /// A choice's `prompt_logprobs`, if it has any.
    fn prompt_logprobs(&mut self, _delta: &Delta) -> Option<Box<RawValue>> {
        None
    }

    /// The `usual` footprint, with what its choices repeat of the request.
    fn footprint(&self, usual: Footprint) -> Footprint {
        usual
    }

    /// The choices that a stream starts with.
    fn opening(&mut self) -> Vec<Value>;

    /// Nothing, if the delta has nothing to show.
    fn chunk(&mut self, delta: &Delta) -> Option<Value>;

    /// A choice that adds nothing to a reply, if the route's clients need one to know that it goes on.
    fn heartbeat(&self) -> Option<Value> {
        None
    }
}

pub(super) struct Choices<F> {
    form: F,
    id: String,
    created: u64,
    model: String,
    /// Replies to each prompt.
    replies: usize,
    ended: Vec<usize>,
    streams_usage: bool,
    totals: Totals,
}

#[derive(Serialize)]
struct Envelope {
    #[serde(flatten)]
    fields: Value,
    choices: Vec<Choice>,
}

#[derive(Serialize)]
struct Choice {
    #[serde(flatten)]
    fields: Value,
    logprobs: Option<Box<RawValue>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Box<RawValue>>,
}

#[derive(Default)]
struct Totals {
    prompt: usize,
    cached: usize,
    generated: usize,
    reasoning: usize,
    /// Those of the first reply.
    timings: Value,
}

impl<F: Form> Choices<F> {
    pub(super) fn writer(
        form: F,
        body: &Field,
        service: &Service,
        replies: usize,
    ) -> Result<Box<dyn Writer>> {
        Ok(Box::new(Self {
            form,
            id: id::fresh(F::ID_PREFIX),
            created: id::now(),
            model: service.name().to_owned(),
            replies,
            ended: Vec::new(),
            streams_usage: body.get("stream_options").get("include_usage").or(false)?,
            totals: Totals::default(),
        }))
    }

    fn envelope(&self, object: &str, choices: Vec<Choice>) -> Envelope {
        Envelope {
            fields: json!({"id": self.id, "object": object, "created": self.created, "model": self.model}),
            choices,
        }
    }

    fn with_totals(&self, mut envelope: Envelope) -> Envelope {
        let Totals { prompt, cached, generated, reasoning, timings } = &self.totals;
        envelope.fields["usage"] = json!({
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        });
        envelope.fields["timings"] = timings.clone();
        envelope
    }

    /// Completes a choice, and counts its reply if that has ended.
    fn close_choice(&mut self, mut fields: Value, delta: &Delta, is_chunk: bool) -> Choice {
        fields["index"] = delta.index.into();
        fields["finish_reason"] = delta.end.as_ref().map(finish_reason).into();
        if delta.end.as_ref().is_some_and(|end| end.finish == Finish::Loop) {
            fields["stop_reason"] = "loop".into();
        }
        let logprobs = self.form.logprobs(delta, is_chunk);
        let choice = Choice { fields, logprobs, prompt_logprobs: self.form.prompt_logprobs(delta) };
        let Some(end) = &delta.end else { return choice };
        self.ended.push(delta.index);
        self.totals.generated += end.usage.generated_tokens;
        self.totals.reasoning += end.reasoning_tokens;
        // A prompt counts once, however many replies it has.
        if delta.index.is_multiple_of(self.replies) {
            self.totals.prompt += end.usage.prompt_tokens;
            self.totals.cached += end.usage.cached_tokens;
        }
        if delta.index == 0 {
            self.totals.timings = llama::timings(end);
        }
        choice
    }
}

fn finish_reason(end: &ReplyEnd) -> &'static str {
    match (end.finish.is_cut_short(), end.called_tools) {
        (true, _) => "length",
        (false, true) => "tool_calls",
        (false, false) => "stop",
    }
}

impl<F: Form> Writer for Choices<F> {
    fn whole(&mut self, replies: Vec<Delta>) -> serde_json::Result<String> {
        let choice = |reply: Delta| {
            let choice = self.form.whole(&reply);
            self.close_choice(choice, &reply, false)
        };
        let choices = replies.into_iter().map(choice).collect();
        serde_json::to_string(&self.with_totals(self.envelope(F::WHOLE_OBJECT, choices)))
    }

    fn id(&self) -> Option<&str> {
        Some(&self.id)
    }

    fn footprint(&self, streams: bool) -> Footprint {
        self.form.footprint(Footprint::usual(streams))
    }

    fn open(&mut self, _: usize, out: &mut Events) {
        for (index, choice) in self.form.opening().into_iter().enumerate() {
            let choice = self.close_choice(choice, &Delta { index, ..Delta::default() }, true);
            out.data(&self.envelope(F::CHUNK_OBJECT, vec![choice]));
        }
    }

    fn delta(&mut self, delta: Delta, out: &mut Events) {
        if let Some(choice) = self.form.chunk(&delta) {
            let choice = self.close_choice(choice, &delta, true);
            out.data(&self.envelope(F::CHUNK_OBJECT, vec![choice]));
        }
    }

    fn heartbeat(&mut self, out: &mut Events) {
        let running = (0..self.replies).find(|index| !self.ended.contains(index));
        if let Some((choice, index)) = self.form.heartbeat().zip(running) {
            let choice = self.close_choice(choice, &Delta { index, ..Delta::default() }, true);
            out.data(&self.envelope(F::CHUNK_OBJECT, vec![choice]));
        }
    }

    fn close(&mut self, out: &mut Events) {
        if self.streams_usage {
            out.data(&self.with_totals(self.envelope(F::CHUNK_OBJECT, Vec::new())));
        }
        out.done();
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.data(&error.to_json(Api::OpenAi));
        out.done();
    }
}
