//! Masks are built on other threads, while the step that needs them runs.

use std::sync::{Arc, mpsc};

use anyhow::{Result, ensure};
use celer_engine::{Constraint, NothingAllowed, Request};

use crate::fake_model::{FakeModel, prompt};
use crate::harness::{Harness, run_alone};

const EVEN_TOKENS: u32 = 0b1_0101_0101;

/// Allows even and odd tokens in turn, until it has had `turns` of them.
pub(crate) struct Alternating {
    accepted: u32,
    turns: u32,
    then: Afterwards,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Afterwards {
    KeepsItsMask,
    Fails,
}

impl Alternating {
    pub(crate) fn boxed(turns: u32, then: Afterwards) -> Box<dyn Constraint> {
        Box::new(Self { accepted: 0, turns, then })
    }

    pub(crate) fn for_ever() -> Box<dyn Constraint> {
        Self::boxed(u32::MAX, Afterwards::Fails)
    }
}

impl Constraint for Alternating {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        ensure!(self.accepted < self.turns || self.then != Afterwards::Fails, "out of turns");
        Ok(Some([EVEN_TOKENS << (self.accepted % 2)].into()))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        assert_eq!(token % 2, self.accepted % 2);
        self.accepted += 1;
        Ok(())
    }

    fn is_fixed(&self) -> bool {
        self.accepted == self.turns
    }
}

/// Accepts a token only when it is told to.
struct Gate(mpsc::Receiver<()>);

impl Constraint for Gate {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        Ok(self.0.recv()?)
    }
}

fn constrained(constraint: Box<dyn Constraint>) -> Request {
    Request { constraint: Some(constraint), ..Request::new(prompt(0, 4), 9) }
}

#[test]
fn the_next_step_has_started_before_its_mask_is_built() {
    let mut harness = Harness::plain(16, 1, 2);
    let (open, gate) = mpsc::channel();
    let id = harness.add(constrained(Box::new(Gate(gate))));
    harness.step();
    for tokens in 2..6 {
        open.send(()).unwrap();
        harness.step();
        assert_eq!(harness.tokens(id).len(), tokens);
        assert_eq!(harness.log.steps().len(), tokens + 1);
    }
}

#[test]
fn a_constraint_that_fails_ends_its_reply_after_the_tokens_so_far() {
    let outcome = Harness::plain(16, 1, 2).run(constrained(Alternating::boxed(4, Afterwards::Fails)));
    let whole = run_alone(&FakeModel::plain(), constrained(Alternating::for_ever()));
    assert_eq!(outcome.tokens, whole.tokens[..4]);
    assert_eq!(outcome.end, Some(Err("out of turns".into())));
}

#[test]
fn biases_that_ban_all_that_a_mask_allows_are_blamed() {
    let mut request = constrained(Alternating::for_ever());
    request.sampling.logit_bias = [1, 3, 5, 7, 9].map(|token| (token, f32::NEG_INFINITY)).into();
    let outcome = Harness::plain(16, 1, 2).run(request);
    assert_eq!(outcome.tokens.len(), 1);
    assert_eq!(outcome.end, Some(Err(NothingAllowed.to_string())));
}
