//! Work on a thread of its own, which Python can wait for and cancel.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use futures_util::future::{AbortHandle, Abortable};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::errors;
use crate::fork::ProcessBound;
use crate::shared::SharedModel;

/// A chat template recurses as deep as its messages nest.
const STACK_BYTES: usize = 16 << 20;
/// The longest that Python waits between two looks at its signals.
const PATIENCE: Duration = Duration::from_millis(50);

/// A result, which becomes a Python object on the thread that takes it.
type Output = Box<dyn FnOnce(Python) -> PyResult<Py<PyAny>> + Send>;

/// Where a job's work puts its results.
pub(crate) struct Outputs(flume::Sender<PyResult<Output>>);

impl Outputs {
    pub(crate) fn send(&self, value: impl for<'py> IntoPyObject<'py> + Send + 'static) {
        // A job that has gone has also cancelled its work.
        _ = self.0.send(Ok(Box::new(|py| value.into_py_any(py))));
    }
}

/// Stops a job's work, whether that is computing or waiting for the engine.
#[derive(Clone)]
pub(crate) struct Canceller {
    computing: Arc<AtomicBool>,
    waiting: AbortHandle,
}

impl Canceller {
    pub(crate) fn cancel(&self) {
        self.computing.store(true, Ordering::Relaxed);
        self.waiting.abort();
    }
}

/// A job's thread, for the model that must outlast it.
pub(crate) struct JobThread {
    pub(crate) handle: JoinHandle<()>,
    pub(crate) canceller: Canceller,
}

/// The results of some work, as they come. Dropping it cancels the work.
#[pyclass(frozen, module = "celer._native")]
pub(crate) struct Job {
    link: ProcessBound<Link>,
    /// A stream goes on although its caller has kept no other reference to the model.
    _model: Option<Arc<SharedModel>>,
}

struct Link {
    outputs: flume::Receiver<PyResult<Output>>,
    canceller: Canceller,
    /// Its own caller has cancelled it, and so expects no error.
    is_dismissed: AtomicBool,
}

impl Job {
    pub(crate) fn spawn(
        model: Option<Arc<SharedModel>>,
        work: impl AsyncFnOnce(&Outputs) -> PyResult<()> + Send + 'static,
    ) -> PyResult<(Self, JobThread)> {
        let (sender, receiver) = flume::unbounded();
        let (waiting, registration) = AbortHandle::new_pair();
        let canceller = Canceller { computing: Arc::default(), waiting };
        let is_cancelled = canceller.computing.clone();
        let run = move || {
            let outputs = Outputs(sender);
            let work = Abortable::new(async { work(&outputs).await }, registration);
            if let Err(error) = run_to_end(work, &is_cancelled) {
                _ = outputs.0.send(Err(error));
            }
        };
        let handle = thread::Builder::new().name("celer-job".into()).stack_size(STACK_BYTES).spawn(run)?;
        let link = Link { outputs: receiver, canceller: canceller.clone(), is_dismissed: false.into() };
        Ok((Self { link: ProcessBound::new(link), _model: model }, JobThread { handle, canceller }))
    }
}

fn run_to_end(
    work: Abortable<impl Future<Output = PyResult<()>>>,
    is_cancelled: &Arc<AtomicBool>,
) -> PyResult<()> {
    let run = || celer_allowance::within(usize::MAX, is_cancelled, || pollster::block_on(work));
    match panic::catch_unwind(AssertUnwindSafe(run)) {
        Ok(Ok(Ok(result))) => result,
        // Only a caller whose model was closed is still listening.
        Ok(_cancelled) => Err(errors::closed()),
        Err(_) => Err(PyRuntimeError::new_err("celer has met a bug of its own, which stderr describes")),
    }
}

#[pymethods]
impl Job {
    /// The next result, or `None` if it does not come within a moment. It raises the error that ended the work.
    fn take(&self, py: Python) -> PyResult<Option<Py<PyAny>>> {
        let Link { outputs, is_dismissed, .. } = self.link.get()?;
        let output = outputs.try_recv().or_else(|_| py.detach(|| outputs.recv_timeout(PATIENCE)));
        match output {
            Ok(output) if !is_dismissed.load(Ordering::Relaxed) => output?(py).map(Some),
            _ => Ok(None),
        }
    }

    /// Whether no more results will come.
    fn is_done(&self) -> PyResult<bool> {
        let Link { outputs, is_dismissed, .. } = self.link.get()?;
        Ok(is_dismissed.load(Ordering::Relaxed) || outputs.is_disconnected() && outputs.is_empty())
    }

    /// Stops the work, and gives no more results. Any thread may call it.
    fn cancel(&self) {
        if let Ok(link) = self.link.get() {
            link.is_dismissed.store(true, Ordering::Relaxed);
            link.canceller.cancel();
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.canceller.cancel();
    }
}
