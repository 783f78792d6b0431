//! The steps that a program has been given and has not yet answered.
//!
//! The model's steps are collected one by one. A draft head's steps run aside, between them, and matter to the host
//! only for the tokens that they choose.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use celer_core::{Batch, GraphId, MAX_PENDING_STEPS, Program, StepResult, Token};

pub(crate) struct Steps {
    program: Box<dyn Program>,
    /// Oldest first.
    uncollected: VecDeque<Submitted>,
    /// The results of the model's steps that had to be collected to get at a later one.
    early_results: VecDeque<Vec<StepResult>>,
    /// The device's list of chosen tokens, as it was after the step that was collected last.
    chosen: Vec<u32>,
}

struct Submitted {
    is_aside: bool,
    first_chosen: usize,
    outputs: usize,
}

impl Steps {
    pub(super) fn new(program: Box<dyn Program>, chosen_tokens: usize) -> Self {
        Self {
            program,
            uncollected: VecDeque::new(),
            early_results: VecDeque::new(),
            chosen: vec![0; chosen_tokens],
        }
    }

    pub(super) fn program(&self) -> &dyn Program {
        &*self.program
    }

    pub(crate) fn program_mut(&mut self) -> &mut dyn Program {
        &mut *self.program
    }

    pub(super) fn start_without_masks(&mut self, batch: &Batch) -> Result<()> {
        self.make_room()?;
        self.program.start_without_masks(batch)
    }

    pub(crate) fn submit(&mut self, batch: &Batch) -> Result<()> {
        self.make_room()?;
        self.program.submit(batch)?;
        self.uncollected.push_back(Submitted {
            is_aside: batch.graph != GraphId::MAIN,
            first_chosen: batch.first_chosen,
            outputs: batch.outputs.len(),
        });
        Ok(())
    }

    fn make_room(&mut self) -> Result<()> {
        if self.uncollected.len() == MAX_PENDING_STEPS {
            self.collect_oldest()?;
        }
        Ok(())
    }

    /// Waits for the model's oldest step, and returns a result for each of its outputs.
    pub(crate) fn collect(&mut self) -> Result<Vec<StepResult>> {
        loop {
            match self.early_results.pop_front() {
                Some(results) => return Ok(results),
                None => self.collect_oldest()?,
            };
        }
    }

    /// Waits for every step, and returns the results of the last if that ran aside.
    pub(crate) fn collect_all(&mut self) -> Result<Vec<StepResult>> {
        let mut results = Vec::new();
        while !self.uncollected.is_empty() {
            results = self.collect_oldest()?;
        }
        Ok(results)
    }

    /// Returns the oldest step's results if it ran aside, and otherwise keeps them.
    fn collect_oldest(&mut self) -> Result<Vec<StepResult>> {
        let step = self.uncollected.pop_front().context("no step is waiting to be collected")?;
        let mut results = self.program.collect()?;
        // A model that pools gives its outputs' vectors as one result.
        if let [StepResult::Rows(vectors)] = &results[..] {
            let width = (vectors.len() / step.outputs.max(1)).max(1);
            results = vectors.chunks(width).map(|vector| StepResult::Rows(vector.to_vec())).collect();
        }
        ensure!(results.len() == step.outputs, "the backend did not answer each output of a step");
        for (place, result) in self.chosen[step.first_chosen..].iter_mut().zip(&results) {
            if !matches!(result, StepResult::Logits(_)) {
                *place = result.token().unwrap_or(0);
            }
        }
        if step.is_aside {
            return Ok(results);
        }
        self.early_results.push_back(results);
        Ok(Vec::new())
    }

    /// A token's id. That of a chosen token is right once the step that chose it has been collected, and until a later
    /// one that takes its place has been.
    pub(crate) fn id_of(&self, token: Token) -> u32 {
        match token {
            Token::Id(id) => id,
            Token::Chosen(place) => self.chosen[place],
        }
    }
}
