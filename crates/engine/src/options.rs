//! What an engine must know about its program.

use celer_core::{Limits, States};

/// Describes a program, and says how to run it.
#[derive(Clone, Debug)]
pub struct Options {
    /// The paged and recurrent state that the model declared.
    pub states: States,
    /// The limits that the program was planned with.
    pub limits: Limits,
    /// The size of the vocabulary. Every token id is below it.
    pub vocab: usize,
    /// Lets a request start from state that an earlier one computed.
    pub prefix_cache: bool,
    /// Whether the device is [asynchronous](celer_core::Abilities::asynchronous).
    pub asynchronous: bool,
    /// Host memory that the KV cache has reserved, and will take only as it fills.
    pub uncommitted_bytes: u64,
}
