//! The library's errors, as Python's exceptions.

use std::io;

use anyhow::Error;
use pyo3::PyErr;
use pyo3::exceptions::{PyRuntimeError, PyValueError};

/// For an error that is the caller's fault. A file that can't be read gives the `OSError` of its kind.
pub(crate) fn bad_input(error: Error) -> PyErr {
    let message = format!("{error:#}");
    match error.downcast_ref::<io::Error>() {
        Some(cause) => io::Error::new(cause.kind(), message).into(),
        None => PyValueError::new_err(message),
    }
}

/// For an error in work that had been accepted.
pub(crate) fn failure(error: Error) -> PyErr {
    PyRuntimeError::new_err(format!("{error:#}"))
}

pub(crate) fn closed() -> PyErr {
    PyValueError::new_err("the model is closed")
}
