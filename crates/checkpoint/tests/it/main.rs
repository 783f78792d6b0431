//! Loads the reference checkpoints, as they are and after the changes that real ones have been through.

mod adapters;
mod coverage;
mod damaged;
mod families;
mod fp8;
mod ordinary;
mod quantize;
mod sample;
mod spellings;
