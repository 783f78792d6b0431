//! Tests of the public interface.

mod benchmark;
mod describe;
mod folders;
mod hub;
mod outside_backend;
mod rocm;
mod values;
