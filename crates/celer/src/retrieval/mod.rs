//! Embedding and reranking.
//!
//! [`Model::embed`] and [`Model::rerank`] each do everything in one call. A server calls their stages one by one: it
//! prepares the texts on a suitable thread, accounts for their memory, [starts](Model::start_texts) them and waits.

mod options;
mod parallel;
mod pending;
mod reader;
mod templated;
mod truncation;

use anyhow::{Result, ensure};
use celer_engine::{EncodedText, PoolRequest};

pub use self::options::{EmbedOptions, Input, RerankOptions};
use self::pending::Finish;
pub use self::pending::{PendingTexts, Ranked, TextResults};
pub(crate) use self::reader::TextReader;
pub use self::truncation::TooLong;
use crate::{Model, Task};

/// Texts as tokens, which have passed every check.
pub struct PreparedTexts {
    request: PoolRequest,
    finish: Finish,
}

impl PreparedTexts {
    /// The tokens in each text, special ones included.
    pub fn lengths(&self) -> impl ExactSizeIterator<Item = usize> {
        self.request.texts.iter().map(|text| text.tokens.len())
    }

    /// The values in each text's result.
    pub fn width(&self) -> usize {
        match self.finish {
            Finish::Embedding { width, .. } => width,
            Finish::Logit => 1,
        }
    }
}

impl Model {
    /// The embedding of each text, in order.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        let inputs = Vec::from_iter(texts.iter().map(|text| Input::Text(text.as_ref())));
        Ok(self.embed_with(&inputs, &EmbedOptions::default())?.vectors)
    }

    /// Like [`embed`](Self::embed), with options. An input may be token ids.
    pub fn embed_with(&self, inputs: &[Input], options: &EmbedOptions) -> Result<TextResults> {
        self.start_texts(self.prepare_embed(inputs, options)?).wait()
    }

    /// How well each document answers the query, best first.
    pub fn rerank(&self, query: &str, documents: &[impl AsRef<str>]) -> Result<Vec<Ranked>> {
        self.rerank_with(query, documents, &RerankOptions::default())
    }

    /// Like [`rerank`](Self::rerank), with options.
    pub fn rerank_with(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &RerankOptions,
    ) -> Result<Vec<Ranked>> {
        Ok(self.start_texts(self.prepare_rerank(query, documents, options)?).wait()?.ranked())
    }

    /// The first stage of [`embed_with`](Self::embed_with), which tokenizes. An error here is the caller's fault. One for
    /// an input past the model's limit is a [`TooLong`].
    pub fn prepare_embed(&self, inputs: &[Input], options: &EmbedOptions) -> Result<PreparedTexts> {
        let reader = self.text_reader(Task::Embed)?;
        let most = reader.width();
        let width = options.dimensions.unwrap_or(most);
        ensure!((1..=most).contains(&width), "`dimensions` must be from 1 to {most}, not {width}");
        let normalizes =
            options.normalize.unwrap_or(options.dimensions.is_some() || reader.pipeline.normalizes());
        let texts = reader.embed(inputs, options, self.context())?;
        self.prepared(texts, Vec::new(), Finish::Embedding { width, normalizes })
    }

    /// The first stage of [`rerank_with`](Self::rerank_with), which is like [`prepare_embed`](Self::prepare_embed).
    pub fn prepare_rerank(
        &self,
        query: &str,
        documents: &[impl AsRef<str>],
        options: &RerankOptions,
    ) -> Result<PreparedTexts> {
        let reader = self.text_reader(Task::Rerank)?;
        let documents = Vec::from_iter(documents.iter().map(AsRef::as_ref));
        let texts = reader.rerank(query, &documents, options, self.context())?;
        self.prepared(texts, reader.answers.clone(), Finish::Logit)
    }

    /// Queues prepared texts, without blocking. They share their steps with those of other requests.
    pub fn start_texts(&self, texts: PreparedTexts) -> PendingTexts {
        let lengths = texts.lengths().collect();
        PendingTexts::new(self.worker().submit_texts(texts.request), lengths, texts.finish)
    }

    /// The values in an embedding, if the model gives embeddings.
    pub fn dimensions(&self) -> Option<usize> {
        self.text_reader(Task::Embed).ok().map(TextReader::width)
    }

    fn text_reader(&self, task: Task) -> Result<&TextReader> {
        let reader = self.prompter().reader.as_ref().filter(|reader| reader.pipeline.task == task);
        reader.ok_or_else(|| self.prompter().unable_to(task))
    }

    fn prepared(&self, texts: Vec<EncodedText>, answers: Vec<u32>, finish: Finish) -> Result<PreparedTexts> {
        let request = PoolRequest { texts, answers, adapter: self.adapter_place() };
        request.check(self.context(), self.vocab())?;
        Ok(PreparedTexts { request, finish })
    }
}
