//! Lets a Mac's linker leave Python's symbols for the interpreter to supply, in a build that maturin did not start.

fn main() {
    pyo3_build_config::add_extension_module_link_args();
}
