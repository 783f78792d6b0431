//! What an engine must know about its program.

use celer_core::{InputId, Limits, Module, NamedGraph, OutputId, States, TowerCost, Vision};

use crate::DRAFT_ROWS;

/// Describes a program, and says how to run it.
#[derive(Clone, Debug)]
pub struct Options {
    /// The paged and recurrent state that the model declared.
    pub states: States,
    /// The limits that the program was planned with.
    pub limits: Limits,
    /// The size of the vocabulary. Every token id is below it.
    pub vocab: usize,
    /// How many adapters a request may choose among.
    pub adapters: usize,
    /// Lets a request start from state that an earlier one computed.
    pub prefix_cache: bool,
    /// Whether the device is [asynchronous](celer_core::Abilities::asynchronous).
    pub asynchronous: bool,
    /// Host memory that the KV cache has reserved, and will take only as it fills.
    pub uncommitted_bytes: u64,
    pub repeatability: Repeatability,
    /// For a model that gives a vector for each text, and no logits.
    pub pooled: Option<Pooled>,
    /// For a model that can see.
    pub vision: Option<VisionOptions>,
}

#[derive(Clone, Debug)]
pub struct VisionOptions {
    pub vision: Vision,
    /// The tower's input.
    pub patches: InputId,
    pub cost: TowerCost,
}

impl VisionOptions {
    /// Those of a module whose ops have not been fused, if it has a tower.
    pub fn of(module: &Module) -> Option<Self> {
        let patches = module.find_input(module.find_graph(NamedGraph::TOWER).ok()?, Vision::PATCHES).ok()?;
        Some(Self { vision: module.vision.clone()?, patches, cost: TowerCost::of(module)? })
    }

    /// The rows that a step needs beyond its usual size, so that it can always take a tile that must not be cut. This
    /// many sequences then still get their one row each, and their drafts.
    pub fn extra_rows(vision: &Vision, sequences: usize) -> usize {
        match vision.whole_tokens() {
            0 => 0,
            tokens => tokens + sequences + DRAFT_ROWS,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Pooled {
    /// The main graph's output with those vectors.
    pub output: OutputId,
    /// Whether a text [can't be cut into chunks](celer_core::NamedGraph::needs_whole_texts).
    pub needs_whole_texts: bool,
    /// The rows in a step, unless it is one whole text that has more.
    pub step_rows: usize,
}

/// When a request that is repeated gets bit-identical logits, and so what the scheduler must do for that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repeatability {
    /// Always, and at no cost, because the device is batch-invariant in steps of any size.
    Inherent,
    /// If it runs alone both times, and its prompt stays in the prefix cache or is never there.
    WhenAlone,
    /// Always, because prompts and replies run in separate steps. The program's plan must be
    /// [deterministic](celer_core::Plan::deterministic).
    Deterministic,
}
