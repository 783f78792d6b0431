//! Keeps a forked child away from what relies on its parent's threads, which a fork does not copy.

use std::{mem, process};

use pyo3::PyResult;
use pyo3::exceptions::PyRuntimeError;

/// A value that only the process that made it may use. A child that dropped it could wait for ever, so a child leaks it.
pub(crate) struct ProcessBound<T> {
    /// It is `None` only while this is dropped.
    value: Option<T>,
    owner: u32,
}

impl<T> ProcessBound<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { value: Some(value), owner: process::id() }
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.owner == process::id()).ok_or_else(|| {
            PyRuntimeError::new_err(
                "a model can't be used in a process that was forked after it loaded; load it in that process, or \
                 share it among threads",
            )
        })
    }
}

impl<T> Drop for ProcessBound<T> {
    fn drop(&mut self) {
        if self.owner != process::id() {
            mem::forget(self.value.take());
        }
    }
}
