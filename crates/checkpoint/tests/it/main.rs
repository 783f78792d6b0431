//! Loads the reference checkpoints, as they are and after the changes that real ones have been through.

mod adapters;
mod coverage;
mod damaged;
mod families;
mod ordinary;
mod quantize;
mod sample;
