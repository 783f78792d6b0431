//! Loading a model, and the calls that it answers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use celer::{
    AssistantTurn, ChatReply, EmbedOptions, Input, LoadOptions, Loader, ReplyOptions, RerankOptions, Task,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

use crate::arguments::{self, Keywords};
use crate::errors::{bad_input, failure};
use crate::job::Job;
use crate::prompts::Frame;
use crate::results::{Outcome, Piece, Rows, Turn};
use crate::shared::SharedModel;
use crate::{load_options, notes, reply_options};

/// Gives a `Model`.
#[pyfunction]
pub(crate) fn load(model: &Bound<PyAny>, options: &Bound<PyDict>) -> PyResult<Job> {
    notes::start_keeping();
    let name: PathBuf = arguments::extract("model", model)?;
    let options = load_options::read(Keywords::new(options)?)?;
    let (job, _detached) = Job::spawn(None, async move |outputs| {
        let model =
            load_in_stages(&name, options).map_err(|error| PyValueError::new_err(format!("{error:#}")))?;
        outputs.send(Model(SharedModel::new(model)));
        Ok(())
    })?;
    Ok(job)
}

/// A load that has been cancelled does not go on to read the weights.
fn load_in_stages(name: &Path, options: LoadOptions) -> anyhow::Result<celer::Model> {
    let loader = Loader::open(name, options)?;
    let prompter = loader.prompter()?;
    celer_allowance::check()?;
    celer::Model::start(prompter, loader.engine()?)
}

#[pyclass(frozen, module = "celer._native")]
pub(crate) struct Model(Arc<SharedModel>);

#[pymethods]
impl Model {
    fn context(&self) -> PyResult<usize> {
        self.0.read(celer::Model::context)
    }

    fn dimensions(&self) -> PyResult<Option<usize>> {
        self.0.read(celer::Model::dimensions)
    }

    /// Gives a `Turn`.
    fn chat(&self, prompt: String, options: &Bound<PyDict>) -> PyResult<Job> {
        let call = self.read_call(options)?;
        self.0.spawn(async move |model, outputs| {
            let (mut reply, mut turn) = (call.start(model, &prompt)?, AssistantTurn::default());
            while let Some(event) = reply.next_async().await {
                turn.add(event.map_err(failure)?);
            }
            outputs.send(Turn::from(turn));
            Ok(())
        })
    }

    /// Gives each `Piece`.
    fn stream(&self, prompt: String, options: &Bound<PyDict>) -> PyResult<Job> {
        let call = self.read_call(options)?;
        self.0.spawn(async move |model, outputs| {
            let (mut reply, mut turn) = (call.start(model, &prompt)?, AssistantTurn::default());
            outputs.send(Piece::default());
            while let Some(event) = reply.next_async().await {
                let event = event.map_err(failure)?;
                turn.add(event.clone());
                if let Some(piece) = Piece::of(event, &turn) {
                    outputs.send(piece);
                }
            }
            Ok(())
        })
    }

    /// Gives a list with the `Outcome` of each prompt.
    fn generate(&self, prompts: Vec<String>, options: &Bound<PyDict>) -> PyResult<Job> {
        let Call { adapter, frame, options } = self.read_call(options)?;
        self.0.spawn(async move |model, outputs| {
            let parse = |(index, json): (usize, String)| frame.parse(format_args!("prompts[{index}]"), &json);
            let given = prompts.into_iter().enumerate().map(parse).collect::<PyResult<Vec<_>>>()?;
            let prompts = given.iter().map(|given| frame.around(given));
            let model = with_adapter(model, &adapter)?;
            let turns = model.generate_all_async(prompts, &options).await.map_err(bad_input)?;
            outputs.send(Vec::from_iter(turns.into_iter().map(Outcome::from)));
            Ok(())
        })
    }

    /// Gives the `Rows`.
    fn embed(&self, texts: &Bound<PyList>, options: &Bound<PyDict>) -> PyResult<Job> {
        let texts = arguments::texts("texts", texts)?;
        let (mut given, mut options) = (Keywords::new(options)?, EmbedOptions::default());
        options.prompt_name = given.take("prompt_name")?;
        options.dimensions = given.count("dimensions", 1)?;
        options.normalize = given.take("normalize")?;
        given.set("truncate", &mut options.truncate)?;
        self.0.spawn(async move |model, outputs| {
            model.prompter().require(Task::Embed).map_err(bad_input)?;
            let mut vectors = Vec::new();
            if !texts.is_empty() {
                let inputs = Vec::from_iter(texts.iter().map(|text| Input::Text(text)));
                let prepared = model.prepare_embed(&inputs, &options).map_err(bad_input)?;
                vectors = model.start_texts(prepared).wait_async().await.map_err(failure)?.vectors;
            }
            outputs.send(Rows(vectors));
            Ok(())
        })
    }

    /// Gives each document's index, score and logit, best first.
    fn rerank(
        &self,
        query: &Bound<PyAny>,
        documents: &Bound<PyList>,
        options: &Bound<PyDict>,
    ) -> PyResult<Job> {
        let query: String = arguments::extract("query", query)?;
        let documents = arguments::texts("documents", documents)?;
        let (mut given, mut options) = (Keywords::new(options)?, RerankOptions::default());
        options.prompt_name = given.take("prompt_name")?;
        options.instruction = given.take("instruction")?;
        given.set("truncate", &mut options.truncate)?;
        self.0.spawn(async move |model, outputs| {
            model.prompter().require(Task::Rerank).map_err(bad_input)?;
            let mut ranked = Vec::new();
            if !documents.is_empty() {
                let prepared = model.prepare_rerank(&query, &documents, &options).map_err(bad_input)?;
                ranked = model.start_texts(prepared).wait_async().await.map_err(failure)?.ranked();
            }
            outputs.send(Vec::from_iter(ranked.iter().map(|one| (one.index, one.score, one.logit))));
            Ok(())
        })
    }

    fn close(&self, py: Python) {
        let open = self.0.close();
        py.detach(|| drop(open));
    }
}

/// The options of a call that generates.
struct Call {
    adapter: Option<String>,
    frame: Frame,
    options: ReplyOptions,
}

impl Model {
    fn read_call(&self, options: &Bound<PyDict>) -> PyResult<Call> {
        let mut given = Keywords::new(options)?;
        let adapter = given.take("adapter")?;
        let model = with_adapter(self.0.read(celer::Model::clone)?, &adapter)?;
        let options = reply_options::read(&mut given, &model)?;
        let frame = Frame::read(&mut given)?;
        given.finish()?;
        Ok(Call { adapter, frame, options })
    }
}

impl Call {
    fn start(&self, model: celer::Model, prompt: &str) -> PyResult<ChatReply> {
        let prompt = self.frame.around(&self.frame.parse("prompt", prompt)?);
        with_adapter(model, &self.adapter)?.reply_to(prompt, &self.options).map_err(bad_input)
    }
}

fn with_adapter(model: celer::Model, name: &Option<String>) -> PyResult<celer::Model> {
    match name {
        Some(name) => model.with_adapter(name).map_err(bad_input),
        None => Ok(model),
    }
}
