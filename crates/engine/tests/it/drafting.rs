//! Speculative decoding saves steps when drafts are good, and costs little when they are not.

use celer_core::Limits;
use celer_engine::{DRAFT_ROWS, Drafter, Request};

use crate::fake_model::{FakeModel, prompt};
use crate::harness::{Harness, run_alone};

/// A recurrent model takes a slot for each draft token.
pub(crate) fn with_draft_slots(limits: Limits) -> Limits {
    Limits { slots: limits.slots + DRAFT_ROWS - 1, ..limits }
}

#[test]
fn good_drafts_save_most_steps() {
    for model in FakeModel::each_kind().map(FakeModel::counting) {
        let new_harness = || Harness::uncached(&model, with_draft_slots(model.limits(64, 2, 16)));
        for drafter in [Drafter::prompt_lookup(), new_harness().into_drafter()] {
            let mut harness = new_harness().with_drafter(drafter);
            let outcome = harness.run(Request::new(prompt(0, 10), 300));
            assert!(harness.stats().steps < 60, "{:?}", harness.stats());
            assert!(outcome.usage.accepted_tokens > 240, "{:?}", harness.stats());
        }
    }
}

#[test]
fn bad_drafts_soon_stop_and_decode_runs_ahead_again() {
    let model = FakeModel::plain();
    let unrelated = FakeModel::recurrent();
    let drafter = Harness::uncached(&unrelated, unrelated.limits(64, 2, 16)).into_drafter();
    let mut harness = Harness::uncached(&model, model.limits(64, 2, 16)).with_drafter(drafter);
    harness.run(Request::new(prompt(0, 10), 500));
    let stats = harness.stats();
    assert!(stats.drafted_tokens < 40 && stats.pipelined_steps > 400, "{stats:?}");
}

#[test]
fn drafts_leave_room_for_a_request_that_joins_the_step() {
    let model = FakeModel::plain().counting();
    let mut harness = Harness::new(&model, model.limits(64, 2, 16)).with_drafter(Drafter::prompt_lookup());
    harness.add(Request::new(prompt(0, 10), 400));
    harness.steps(30);
    let late = harness.add(Request::new(prompt(1, 10), 5));
    harness.step();
    assert_eq!(harness.tokens(late).len(), 1);
}

#[test]
fn a_draft_model_catches_up_with_a_long_prompt_over_several_steps() {
    let model = FakeModel::plain().counting();
    let drafter = Harness::uncached(&model, model.limits(64, 2, 16)).into_drafter();
    let mut harness = Harness::uncached(&model, model.limits(512, 2, 16)).with_drafter(drafter);
    let id = harness.add(Request::new(prompt(0, 300), 100));
    harness.steps(5);
    assert_eq!(harness.tokens(id).len(), 5);
    assert_eq!(harness.stats().drafted_tokens, 0);
    harness.finish();
    assert!(harness.outcome(id).usage.accepted_tokens > 70, "{:?}", harness.stats());
}

#[test]
fn catching_up_with_a_long_prompt_does_not_hold_up_other_drafts() {
    let model = FakeModel::plain().counting();
    let drafter = Harness::uncached(&model, model.limits(32, 2, 32)).into_drafter();
    let mut harness = Harness::uncached(&model, model.limits(512, 2, 32)).with_drafter(drafter);
    let long = harness.add(Request::new(prompt(0, 300), 100));
    let short = harness.add(Request::new(prompt(1, 10), 100));
    harness.steps(6);
    assert_eq!(harness.outcome(long).usage.drafted_tokens, 0);
    assert!(harness.outcome(short).usage.accepted_tokens >= 10, "{:?}", harness.outcome(short));
}

/// Runs this many requests with drafts of `draft_length`, and returns the spans in each step of the draft
/// model.
fn draft_model_steps(model: &FakeModel, sequences: usize, draft_length: usize) -> Vec<usize> {
    let limits = with_draft_slots(model.limits(64, sequences, 32));
    let draft_harness = Harness::uncached(model, limits.clone());
    let draft_log = draft_harness.log.clone();
    // The outputs are what limits a draft's length, so that it is the same for any number of sequences.
    let limits = Limits { outputs: sequences * (1 + draft_length), ..limits };
    let mut harness = Harness::uncached(model, limits).with_drafter(draft_harness.into_drafter());

    let request = |family| Request::new(prompt(family, 10), 100);
    let ids: Vec<_> = (0..sequences as u8).map(|family| harness.add(request(family))).collect();
    harness.finish();
    for (family, id) in (0..).zip(ids) {
        let outcome = harness.outcome(id);
        assert_eq!(outcome.tokens, run_alone(model, request(family)).tokens);
        assert!(outcome.usage.drafted_tokens >= 49);
        assert_eq!(outcome.usage.accepted_tokens, outcome.usage.drafted_tokens);
    }
    draft_log.steps().iter().map(Vec::len).collect()
}

#[test]
fn several_sequences_cost_the_draft_model_as_many_steps_as_one() {
    for model in FakeModel::each_kind() {
        for (sequences, draft_length) in [(2, 3), (4, 1)] {
            let steps_for_one = draft_model_steps(&model, 1, draft_length).len();
            assert_eq!(draft_model_steps(&model, sequences, draft_length), vec![sequences; steps_for_one]);
        }
    }
}
