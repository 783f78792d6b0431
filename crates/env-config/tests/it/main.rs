//! Tests of the public interface.

mod describe;
mod folders;
mod values;
