//! `celer._native`, the half of the Python module that calls the library. The half that users see is in `python/celer`.
//!
//! Every slow call is a `Job`, which runs on a thread of its own while Python waits for it a moment at a time.
//! That is what releases the GIL and lets Ctrl-C through. Nothing here calls back into Python, and no thread of ours ever
//! needs the GIL, so the interpreter can shut down whatever is running.

mod arguments;
mod errors;
mod fork;
mod job;
mod load_options;
mod model;
mod notes;
mod prompts;
mod reply_options;
mod results;
mod shared;

use std::ffi::OsString;
use std::panic;

use pyo3::prelude::*;

/// The exit status of a Rust program that has panicked.
const PANIC_STATUS: u8 = 101;

/// Runs the `celer` command, and returns its exit status.
#[pyfunction]
fn main(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| panic::catch_unwind(|| celer_cli::main_with(arguments)).unwrap_or(PANIC_STATUS))
}

/// Says where this Python's packages are, since the `cuda` extra puts NVRTC among them.
#[pyfunction]
fn set_python_path(folders: Vec<OsString>) {
    celer_env_config::cuda::set_python_path(folders.into_iter().map(Into::into).collect());
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    celer::Device::set_program(module.getattr("__file__")?.extract()?);
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<job::Job>()?;
    module.add_class::<model::Model>()?;
    module.add_function(wrap_pyfunction!(main, module)?)?;
    module.add_function(wrap_pyfunction!(model::load, module)?)?;
    module.add_function(wrap_pyfunction!(notes::take_notes, module)?)?;
    module.add_function(wrap_pyfunction!(set_python_path, module)?)?;
    module.setattr("_close_at_exit", shared::CloseAtExit)
}
