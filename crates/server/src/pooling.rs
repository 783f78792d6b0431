//! Takes texts to embed or rerank through the engine, within the memory and the queue.

use axum::response::Response;
use celer::{PreparedTexts, TextResults, TooLong};

use crate::budget::Account;
use crate::error::{Error, Result};
use crate::field::Field;
use crate::respond;
use crate::service::Service;

/// A text's place in the engine, its report, and the JSON around its result.
const TEXT_BYTES: usize = 384;
/// A result's value, as a float and then as the longest text of one.
const VALUE_BYTES: usize = size_of::<f32>() + "-0.000012345678,".len();

/// Words the results for one API.
type Write = Box<dyn FnOnce(TextResults) -> serde_json::Result<String> + Send>;

/// What an API's request for embeddings or for a ranking is translated to.
pub(crate) struct PoolingJob {
    pub(crate) texts: PreparedTexts,
    /// The bytes of the request that `write` keeps, in order to repeat them.
    pub(crate) echoed_bytes: usize,
    pub(crate) write: Write,
}

impl PoolingJob {
    /// The most that it holds at once.
    fn bytes(&self) -> usize {
        let each = |tokens| TEXT_BYTES + tokens * size_of::<u32>() + self.texts.width() * VALUE_BYTES;
        self.texts.lengths().map(each).sum::<usize>() + 2 * self.echoed_bytes
    }
}

/// The error for texts that could not be prepared. `noun` is the API's word for one of those in `field`.
pub(crate) fn refusal(error: &celer::Error, field: &Field, noun: &str) -> Error {
    let Some(too_long) = error.downcast_ref::<TooLong>() else { return Error::invalid(error) };
    let (index, complaint) = (too_long.index, too_long.complaint());
    Error::invalid(format!("{noun} {index} {complaint}; shorten it, or send \"truncate\": true"))
        .about(field.path())
}

impl Service {
    /// Gives the last refusal that can come before the texts run. See [`admit`](Self::admit).
    pub(crate) fn admit_texts(&self, job: &PoolingJob) -> Result<Account> {
        self.check_alive()?;
        // A request's texts wait one at a time, and those that run leave within a step or two.
        if self.model.stats().waiting >= self.shared.capacity() {
            return Err(self.shared.busy());
        }
        Account::of_known_size(&self.shared.budget.replies, job.bytes())
    }

    /// Dropping the future cancels the texts that are left.
    pub(crate) async fn pool(&self, job: PoolingJob, account: Account) -> Result<Response> {
        let PoolingJob { texts, write, .. } = job;
        self.record.facts().prompt_tokens = Some(texts.lengths().sum());
        let results = self.model.start_texts(texts).wait_async().await;
        let results = results.map_err(|error| self.shared.metrics.failure(&error))?;
        respond::written(account, &self.shared.budget.workers, move || write(results)).await
    }
}
