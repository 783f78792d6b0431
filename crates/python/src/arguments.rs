//! Reads a call's arguments, with errors that name the one at fault.

use std::fmt::Display;

use pyo3::conversion::FromPyObjectOwned;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use serde::de::DeserializeOwned;

/// Small enough for sums and products of a few not to overflow.
const MAX_COUNT: usize = 1 << 24;

/// Keyword arguments, which are used up one by one. One that is `None` counts as absent.
pub(crate) struct Keywords<'py> {
    unused: Bound<'py, PyDict>,
    /// The names that have been asked for.
    known: Vec<&'static str>,
}

impl<'py> Keywords<'py> {
    pub(crate) fn new(keywords: &Bound<'py, PyDict>) -> PyResult<Self> {
        Ok(Self { unused: keywords.copy()?, known: Vec::new() })
    }

    pub(crate) fn take<T: FromPyObjectOwned<'py>>(&mut self, name: &'static str) -> PyResult<Option<T>> {
        self.known.push(name);
        let Some(value) = self.unused.get_item(name)? else { return Ok(None) };
        self.unused.del_item(name)?;
        if value.is_none() { Ok(None) } else { extract(name, &value).map(Some) }
    }

    /// Replaces a default, if the argument is there.
    pub(crate) fn set<T: FromPyObjectOwned<'py>>(
        &mut self,
        name: &'static str,
        slot: &mut T,
    ) -> PyResult<()> {
        if let Some(value) = self.take(name)? {
            *slot = value;
        }
        Ok(())
    }

    pub(crate) fn count(&mut self, name: &'static str, least: usize) -> PyResult<Option<usize>> {
        let Some(given) = self.take::<i64>(name)? else { return Ok(None) };
        let count = usize::try_from(given).ok().filter(|count| (least..=MAX_COUNT).contains(count));
        count
            .map(Some)
            .ok_or_else(|| invalid(name, format!("it must be from {least} to {MAX_COUNT}, not {given}")))
    }

    /// The value that goes with one of a few words.
    pub(crate) fn choice<T: Clone>(
        &mut self,
        name: &'static str,
        choices: &[(&str, T)],
    ) -> PyResult<Option<T>> {
        let Some(given) = self.take::<String>(name)? else { return Ok(None) };
        let words = Vec::from_iter(choices.iter().map(|(word, _)| *word));
        match words.iter().position(|&word| word == given) {
            Some(index) => Ok(Some(choices[index].1.clone())),
            None => Err(invalid(name, format!("it must be one of {words:?}, not {given:?}"))),
        }
    }

    /// An argument that the Python half has written as JSON.
    pub(crate) fn json<T: DeserializeOwned>(&mut self, name: &'static str) -> PyResult<Option<T>> {
        self.take::<String>(name)?.map(|json| parse(name, &json)).transpose()
    }

    /// Refuses the arguments that nothing has asked for.
    pub(crate) fn finish(self) -> PyResult<()> {
        let Some((name, _)) = self.unused.iter().next() else { return Ok(()) };
        let known = self.known.join(", ");
        Err(PyTypeError::new_err(format!("there is no option {name:?}; the options are: {known}")))
    }
}

pub(crate) fn texts(name: &str, list: &Bound<PyList>) -> PyResult<Vec<String>> {
    list.iter().enumerate().map(|(index, text)| extract(format_args!("{name}[{index}]"), &text)).collect()
}

pub(crate) fn parse<T: DeserializeOwned>(name: impl Display, json: &str) -> PyResult<T> {
    // The second stage gives its errors no place in the JSON, which the caller has never seen.
    let value = serde_json::from_str(json).map_err(|error| invalid(&name, error))?;
    serde_json::from_value(value).map_err(|error| PyTypeError::new_err(complaint(name, error)))
}

pub(crate) fn invalid(name: impl Display, reason: impl Display) -> PyErr {
    PyValueError::new_err(complaint(name, reason))
}

pub(crate) fn extract<'py, T: FromPyObjectOwned<'py>>(
    name: impl Display,
    value: &Bound<'py, PyAny>,
) -> PyResult<T> {
    let py = value.py();
    value.extract::<T>().map_err(Into::into).map_err(|error: PyErr| {
        let message = complaint(name, error.value(py));
        if error.is_instance_of::<PyTypeError>(py) {
            PyTypeError::new_err(message)
        } else {
            PyValueError::new_err(message)
        }
    })
}

fn complaint(name: impl Display, reason: impl Display) -> String {
    format!("{name} is not valid: {reason:#}")
}
