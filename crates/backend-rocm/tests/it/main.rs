//! What can be checked of the ROCm backend with no GPU. `celer doctor --backend rocm` checks the rest, and the
//! `cli` package's tests run the whole program on the stand-in.

// The driver that runs nothing still has to hand out host memory.
#![allow(unsafe_code)]

mod code_object;
mod fixture;
#[expect(dead_code, reason = "only the tests of CUDA use all of it")]
#[path = "../../../backend-cuda/tests/it/idle.rs"]
mod idle;
mod real_hip;
mod stand_in;
mod variants;
