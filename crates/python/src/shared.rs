//! A loaded model's lifetime: the jobs that use it, and closing it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use pyo3::prelude::*;

use crate::errors;
use crate::fork::ProcessBound;
use crate::job::{Job, JobThread, Outputs};

/// The models that have jobs, or have had.
static IN_USE: Mutex<Vec<Weak<SharedModel>>> = Mutex::new(Vec::new());

/// What a Python model and its jobs have in common. It holds nothing once it is closed.
pub(crate) struct SharedModel(ProcessBound<Mutex<Option<OpenModel>>>);

/// Dropping it cancels the jobs, and waits until the device is free.
pub(crate) struct OpenModel {
    model: celer::Model,
    jobs: Vec<JobThread>,
}

impl SharedModel {
    pub(crate) fn new(model: celer::Model) -> Arc<Self> {
        Arc::new(Self(ProcessBound::new(Mutex::new(Some(OpenModel { model, jobs: Vec::new() })))))
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&celer::Model) -> T) -> PyResult<T> {
        lock(self.0.get()?).as_ref().map(|open| read(&open.model)).ok_or_else(errors::closed)
    }

    pub(crate) fn spawn(
        self: &Arc<Self>,
        work: impl AsyncFnOnce(celer::Model, &Outputs) -> PyResult<()> + Send + 'static,
    ) -> PyResult<Job> {
        self.note_use();
        let mut open = lock(self.0.get()?);
        let OpenModel { model, jobs } = open.as_mut().ok_or_else(errors::closed)?;
        let model = model.clone();
        let (job, thread) = Job::spawn(Some(self.clone()), async move |outputs| work(model, outputs).await)?;
        jobs.retain(|job| !job.handle.is_finished());
        jobs.push(thread);
        Ok(job)
    }

    /// Refuses further jobs, and gives what the caller must drop to free the model.
    pub(crate) fn close(&self) -> Option<OpenModel> {
        lock(self.0.get().ok()?).take()
    }

    fn note_use(self: &Arc<Self>) {
        let own = Arc::downgrade(self);
        let mut in_use = lock(&IN_USE);
        in_use.retain(|model| model.strong_count() > 0 && !model.ptr_eq(&own));
        in_use.push(own);
    }
}

impl Drop for OpenModel {
    fn drop(&mut self) {
        self.jobs.iter().for_each(|job| job.canceller.cancel());
        for job in self.jobs.drain(..) {
            _ = job.handle.join();
        }
    }
}

/// Closes the models as the interpreter clears this module, so that no device is at work while the process exits. An
/// `atexit` handler would be too early: daemon threads and other handlers may still use a model then.
#[pyclass(frozen, module = "celer._native")]
pub(crate) struct CloseAtExit;

impl Drop for CloseAtExit {
    fn drop(&mut self) {
        for model in lock(&IN_USE).iter().filter_map(Weak::upgrade) {
            drop(model.close());
        }
    }
}

/// These locks are taken only with the GIL held, so a fork never copies one that is locked.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
