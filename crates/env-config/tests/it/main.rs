//! Tests of the public interface.

mod describe;
mod folders;
mod hub;
mod rocm;
mod values;
