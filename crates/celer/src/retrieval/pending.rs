//! Texts that the engine is working on, and their results.

use anyhow::Result;
use celer_engine::Update;

use crate::worker::{Report, Ticket, engine_stopped};

/// What becomes of the engine's vector for a text.
#[derive(Clone, Copy)]
pub(super) enum Finish {
    Embedding {
        width: usize,
        normalizes: bool,
    },
    /// The first value, less the second if there is one.
    Logit,
}

/// Dropping it cancels the texts that are left.
pub struct PendingTexts {
    ticket: Ticket,
    finish: Finish,
    results: TextResults,
    texts_left: usize,
}

/// What a model made of some texts, in their order.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TextResults {
    /// Each text's embedding. From a reranker, each has one value, which is the document's logit.
    pub vectors: Vec<Vec<f32>>,
    /// The tokens in each text, special ones included.
    pub lengths: Vec<usize>,
}

/// How well one document answers a query.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Ranked {
    /// Its place among the documents that were given.
    pub index: usize,
    /// The sigmoid of the logit, from 0 to 1.
    pub score: f32,
    pub logit: f32,
}

impl TextResults {
    /// A reranker's documents, best first. Those with equal logits keep their order.
    pub fn ranked(&self) -> Vec<Ranked> {
        let logits = self.vectors.iter().flat_map(|vector| vector.first().copied());
        let rank =
            |(index, logit): (usize, f32)| Ranked { index, score: 1.0 / (1.0 + (-logit).exp()), logit };
        let mut ranked: Vec<_> = logits.enumerate().map(rank).collect();
        ranked.sort_by(|a, b| b.logit.total_cmp(&a.logit));
        ranked
    }
}

impl PendingTexts {
    pub(super) fn new(ticket: Ticket, lengths: Vec<usize>, finish: Finish) -> Self {
        let texts_left = lengths.len();
        Self {
            ticket,
            finish,
            results: TextResults { vectors: vec![Vec::new(); texts_left], lengths },
            texts_left,
        }
    }

    /// Blocks until every text has its result.
    pub fn wait(mut self) -> Result<TextResults> {
        while self.texts_left > 0 {
            self.read(self.ticket.reports.recv().ok())?;
        }
        Ok(self.results)
    }

    /// The same on any executor.
    pub async fn wait_async(mut self) -> Result<TextResults> {
        while self.texts_left > 0 {
            self.read(self.ticket.reports.recv_async().await.ok())?;
        }
        Ok(self.results)
    }

    fn read(&mut self, report: Option<Report>) -> Result<()> {
        let Report { update, part, .. } = report.ok_or_else(engine_stopped)?;
        match update {
            Update::Vector(vector) => {
                self.results.vectors[part] = self.finish.apply(vector);
                self.texts_left -= 1;
            }
            Update::Failed(error) => return Err(error),
            _ => {}
        }
        Ok(())
    }
}

impl Finish {
    fn apply(self, mut vector: Vec<f32>) -> Vec<f32> {
        /// As in torch, this keeps a vector of zeros from being divided by zero.
        const MIN_LENGTH: f64 = 1e-12;
        let Self::Embedding { width, normalizes } = self else {
            return vec![vector[0] - vector.get(1).unwrap_or(&0.0)];
        };
        vector.truncate(width);
        vector.shrink_to_fit();
        if normalizes {
            let length =
                vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(MIN_LENGTH);
            vector.iter_mut().for_each(|value| *value /= length as f32);
        }
        vector
    }
}
