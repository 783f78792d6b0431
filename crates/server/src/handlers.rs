//! The kinds of route that need a model. Each takes an API's translation, and does all the rest.

use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use celer::Task;
use serde::Serialize;

use crate::ask::Ask;
use crate::error::Result;
use crate::incoming::Incoming;
use crate::job::{Input, Job};
use crate::pooling::PoolingJob;
use crate::prepare::PreparedJob;
use crate::respond::{self, Framing, Writer};
use crate::service::Service;
use crate::shared::Shared;
use crate::stream;

pub(crate) type Route = MethodRouter<Arc<Shared>>;
/// Reads an API's request, and says how to write its reply.
pub(crate) type Translate = fn(&Ask, &Service) -> Result<(Job, Box<dyn Writer>)>;
pub(crate) type TranslateTexts = fn(&Ask, &Service) -> Result<PoolingJob>;

/// A route that reads a body, waits for the model that it names, and then `responds`.
fn with_model<F: Future<Output = Result<Response>> + Send>(
    task: Option<Task>,
    responds: impl Fn(Incoming, Arc<Service>) -> F + Copy + Send + Sync + 'static,
) -> Route {
    post(async move |State(shared): State<Arc<Shared>>, request: Request| {
        let incoming = Incoming::read(shared, request).await?;
        let service = incoming.service(&incoming.model(task).await?).await?;
        responds(incoming, service).await
    })
}

/// A route that generates.
pub(crate) fn generating(translate: Translate) -> Route {
    with_model(Some(Task::Generate), move |incoming, service| generate(translate, incoming, service))
}

pub(crate) async fn generate(
    translate: Translate,
    incoming: Incoming,
    service: Arc<Service>,
) -> Result<Response> {
    let outcome =
        incoming.with_service(&service, move |ask, service| prepare(translate, ask, service)).await?;
    let Accepted { job, writer, streams } = match outcome {
        Outcome::Accepted(accepted) => *accepted,
        Outcome::Refused(events) => return Ok((Framing::Events.headers(), events).into_response()),
    };
    if let Some(id) = writer.id() {
        service.record.facts().id = id.to_owned();
    }
    let generation = service.admit(service.compile_grammar(job).await?)?;
    let working = incoming.into_working();
    if streams {
        Ok(stream::respond(generation, writer, service.shared.options.keep_alive, working))
    } else {
        respond::whole(generation, writer, &service.shared.budget.workers).await
    }
}

enum Outcome {
    Accepted(Box<Accepted>),
    /// A refusal that the API gives as the events of a stream.
    Refused(Bytes),
}

struct Accepted {
    job: PreparedJob,
    writer: Box<dyn Writer>,
    streams: bool,
}

fn prepare(translate: Translate, ask: &Ask, service: &Service) -> Result<Outcome> {
    let (job, mut writer) = translate(ask, service)?;
    let streams = ask.body.get("stream").or(writer.streams_by_default())?;
    match service.prepare(job, ask.cache_salt()?, writer.footprint(streams)) {
        Ok(job) => {
            writer.note_prompt(job.first_prompt());
            Ok(Outcome::Accepted(Box::new(Accepted { job, writer, streams })))
        }
        Err(error) if streams && writer.streams_refusal(&error) => {
            service.record.note_failure();
            let events = stream::refusal(&error, writer);
            respond::reserved(events, service.shared.budget.replies.empty_reservation()).map(Outcome::Refused)
        }
        Err(error) => Err(error),
    }
}

/// A route that embeds or reranks.
pub(crate) fn pooling(task: Task, translate: TranslateTexts) -> Route {
    with_model(Some(task), move |incoming, service| pool(translate, incoming, service))
}

pub(crate) async fn pool(
    translate: TranslateTexts,
    incoming: Incoming,
    service: Arc<Service>,
) -> Result<Response> {
    let job = incoming.with_service(&service, translate).await?;
    let account = service.admit_texts(&job)?;
    let _working = incoming.into_working();
    service.pool(job, account).await
}

/// The tokens that a generating route would run, in vLLM's form. A router compares them to find a warm cache.
pub(crate) fn rendering(translate: Translate) -> Route {
    #[derive(Serialize)]
    #[serde(untagged)]
    enum Rendered {
        One { token_ids: Vec<u32> },
        List(Vec<Self>),
    }

    answering(Some(Task::Generate), move |ask, service| {
        let (Job { input, .. }, _) = translate(ask, service)?;
        let is_list = matches!(input, Input::Raw { .. });
        let prompts = service.encode(input, &ask.cache_salt()?)?.prompts;
        let mut rendered = Vec::from_iter(prompts.into_iter().map(|token_ids| Rendered::One { token_ids }));
        Ok(if is_list { Rendered::List(rendered) } else { rendered.swap_remove(0) })
    })
}

/// A route that needs only the tokenizer and the template.
pub(crate) fn answering<T: Serialize>(
    task: Option<Task>,
    answer: impl Fn(&Ask, &Service) -> Result<T> + Copy + Send + Sync + 'static,
) -> Route {
    let write = move |ask: &Ask, service: &Service| {
        let json = respond::to_json(&answer(ask, service)?)?;
        respond::reserved(json, service.shared.budget.replies.empty_reservation())
    };
    with_model(task, move |incoming, service| async move {
        Ok((respond::JSON_HEADERS, incoming.with_service(&service, write).await?).into_response())
    })
}
