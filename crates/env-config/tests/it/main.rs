//! Tests of the public interface.

mod describe;
mod folders;
mod rocm;
mod values;
