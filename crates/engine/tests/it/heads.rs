//! A draft head follows the model through every kind of step, and its drafts need no extra trip to the host.

use std::sync::Arc;

use anyhow::Result;
use celer_engine::{Constraint, Drafter, Request};

use crate::constraints::Alternating;
use crate::drafting::with_draft_slots;
use crate::fake_head::HeadKind;
use crate::fake_model::{FakeModel, prompt};
use crate::harness::{Harness, run_alone};

/// Models that count, with each kind of state, head and device.
fn models() -> Vec<FakeModel> {
    let mut models = Vec::new();
    for model in FakeModel::each_kind().map(FakeModel::counting) {
        for head in [HeadKind::WithCache, HeadKind::WithoutCache] {
            for (asynchronous, samples_on_device) in [(true, true), (true, false), (false, true)] {
                models.push(FakeModel { head: Some(head), asynchronous, samples_on_device, ..model.clone() });
            }
        }
    }
    models
}

fn harness(model: &FakeModel, sequences: usize) -> Harness {
    Harness::new(model, with_draft_slots(model.limits(32, sequences, 80)))
}

#[test]
fn a_right_head_saves_most_steps_after_a_chunked_prompt() {
    for model in models() {
        let mut harness = harness(&model, 2);
        let request = || Request::new(prompt(0, 100), 300);
        let outcome = harness.run(request());
        assert_eq!(outcome.tokens, run_alone(&model, request()).tokens);
        assert_eq!(outcome.usage.accepted_tokens, outcome.usage.drafted_tokens, "{model:?}");
        assert!(harness.stats().steps < 50, "{model:?} {:?}", harness.stats());
    }
}

#[test]
fn a_crowd_gets_no_drafts_and_the_last_of_it_gets_right_ones() {
    for model in models() {
        let mut harness = harness(&model, 6);
        let ids = Vec::from_iter(
            (0..6).map(|family| harness.add(Request::new(prompt(family, 9), 40 + 50 * family as usize))),
        );
        harness.finish();
        assert_eq!(harness.outcome(ids[0]).usage.drafted_tokens, 0);
        let stats = harness.stats();
        assert!(
            stats.accepted_tokens == stats.drafted_tokens && stats.accepted_tokens > 250,
            "{model:?} {stats:?}"
        );
    }
}

#[test]
fn a_cached_prefix_brings_the_heads_cache_and_the_state_that_a_draft_passed() {
    for model in models() {
        let mut harness = harness(&model, 2);
        // The first request ends with the step that reads its prompt.
        let mut conversation = prompt(0, 80);
        harness.run(Request::new(conversation.clone(), 1));
        conversation.extend(harness.run(Request::new(conversation.clone(), 100)).tokens);

        let outcome = harness.run(Request::new(conversation.clone(), 50));
        assert_eq!(outcome.tokens, run_alone(&model, Request::new(conversation, 50)).tokens);
        assert_eq!(outcome.usage.cached_tokens, 160, "{model:?}");
        assert!(outcome.usage.accepted_tokens > 35, "{model:?} {:?}", outcome.usage);
    }
}

#[test]
fn a_wrong_head_soon_stops_and_decode_runs_ahead_again() {
    let model = FakeModel { head: Some(HeadKind::WithCache), ..FakeModel::plain() };
    let mut harness = harness(&model, 2);
    let mut request = Request::new(prompt(0, 10), 500);
    // No draw after a draft token can be used, because each has another mask.
    request.constraint = Some(Alternating::for_ever());
    harness.run(request);
    let stats = harness.stats();
    assert!(stats.drafted_tokens < 40 && stats.pipelined_steps > 400, "{stats:?}");
}

/// Bans another token at each of a few positions, and then always the same one.
struct Settling {
    changes_left: u32,
}

impl Constraint for Settling {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        Ok(Some([!(1 << (5 + self.changes_left))].into()))
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        self.changes_left = self.changes_left.saturating_sub(1);
        Ok(())
    }
}

#[test]
fn drafts_are_accepted_under_penalties_and_once_a_mask_stops_changing() {
    for model in models() {
        let request = || {
            let mut request = Request::new(prompt(0, 10), 200);
            request.sampling.presence_penalty = 0.5;
            request.constraint = Some(Box::new(Settling { changes_left: 3 }));
            request
        };
        let outcome = harness(&model, 2).run(request());
        assert_eq!(outcome.tokens, run_alone(&model, request()).tokens);
        assert!(outcome.usage.accepted_tokens > 130, "{model:?} {:?}", outcome.usage);
    }
}

#[test]
fn an_imposed_acceptance_holds_whatever_the_head_says() {
    let model = FakeModel { head: Some(HeadKind::WithCache), ..FakeModel::plain() };
    // With two outputs, each draft has one token.
    let limits = celer_core::Limits { outputs: 2, ..model.limits(32, 1, 16) };
    let mut harness = Harness::new(&model, limits);
    harness.engine.impose_acceptance(0.7);
    let usage = harness.run(Request::new(prompt(0, 10), 500)).usage;
    assert!(
        (0.62..0.78).contains(&(usage.accepted_tokens as f32 / usage.drafted_tokens as f32)),
        "{usage:?}"
    );
}

#[test]
fn timing_the_steps_changes_no_token() {
    let model = FakeModel { head: Some(HeadKind::WithCache), predictable: 3, ..FakeModel::recurrent() };
    let mut harness =
        harness(&model, 2).with_drafter(Drafter::head(HeadKind::WithCache.graphs()).while_it_pays());
    let request = || Request::new(prompt(0, 10), 300);
    let outcome = harness.run(request());
    assert_eq!(outcome.tokens, run_alone(&model, request()).tokens);
    assert!(outcome.usage.accepted_tokens > 0);
}
