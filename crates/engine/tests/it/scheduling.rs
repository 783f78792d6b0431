//! Chunked prefill, pipelining, preemption, cancellation, limits and failures.

use celer_core::Limits;
use celer_engine::{FinishReason, Request};

use crate::fake_model::{FakeModel, POISON, VOCAB, prompt};
use crate::harness::{Harness, run_alone};

#[test]
fn a_sliding_window_runs_a_long_sequence_in_two_blocks() {
    let model = FakeModel { windows: vec![Some(20)], ..FakeModel::plain() };
    let request = || Request::new(prompt(0, 300), 100);
    let outcome = Harness::new(&model, model.limits(64, 1, 2)).run(request());
    assert_eq!(outcome.tokens, run_alone(&model, request()).tokens);
}

#[test]
fn decode_runs_ahead_only_when_a_device_chooses_the_tokens() {
    let pipelined_steps = |model: FakeModel| {
        let mut harness = Harness::new(&model, model.limits(64, 2, 8));
        harness.run(Request::new(prompt(0, 10), 20));
        assert_eq!(harness.stats().steps, 20);
        harness.stats().pipelined_steps
    };
    assert_eq!(pipelined_steps(FakeModel::plain()), 18);
    assert_eq!(pipelined_steps(FakeModel { samples_on_device: false, ..FakeModel::plain() }), 0);
    assert_eq!(pipelined_steps(FakeModel { asynchronous: false, ..FakeModel::plain() }), 0);
}

#[test]
fn a_newcomers_first_token_does_not_stop_the_engine_running_ahead() {
    let mut harness = Harness::plain(64, 2, 8);
    harness.add(Request::new(prompt(0, 10), 20));
    harness.steps(5);
    harness.run(Request::new(prompt(1, 10), 5));
    assert_eq!(harness.stats().pipelined_steps, harness.stats().steps - 2);
}

#[test]
fn a_long_prompt_does_not_stall_a_running_reply() {
    let mut harness = Harness::plain(256, 2, 32);
    let running = harness.add(Request::new(prompt(0, 5), 50));
    harness.step();
    // Two full steps would prefill all of this.
    let long = harness.add(Request::new(prompt(1, 400), 5));
    harness.steps(3);
    assert_eq!(harness.tokens(running).len(), 4);
    assert!(harness.tokens(long).is_empty());
}

#[test]
fn held_replies_stop_at_their_first_token() {
    let model = FakeModel::plain();
    let mut harness = Harness::uncached(&model, model.limits(16, 2, 8));
    let first = harness.add(Request::new(prompt(0, 40), 9));
    let second = harness.add(Request::new(prompt(1, 40), 9));

    harness.engine.hold_replies(true);
    harness.steps(20);
    assert_eq!(harness.tokens(first).len(), 1);
    assert_eq!(harness.tokens(second).len(), 1);

    harness.engine.hold_replies(false);
    harness.finish();
    assert_eq!(harness.tokens(first).len(), 9);
    assert_eq!(harness.tokens(second).len(), 9);
}

#[test]
fn when_memory_is_short_requests_are_preempted_and_all_finish() {
    let mut harness = Harness::plain(64, 4, 4);
    let ids: Vec<_> = (0..3).map(|family| harness.add(Request::new(prompt(family, 20), 100))).collect();
    harness.finish();
    assert!(harness.stats().preemptions > 0);
    for id in ids {
        assert_eq!(harness.tokens(id).len(), 100);
    }
}

#[test]
fn cancelling_frees_the_place_at_once_in_every_phase() {
    // After these numbers of steps, the request is waiting, in prefill and decoding.
    for steps in [0, 1, 10] {
        let mut harness = Harness::plain(16, 1, 8);
        let id = harness.add(Request::new(prompt(0, 60), 100));
        harness.steps(steps);
        let tokens_before = harness.tokens(id).len();

        assert!(harness.engine.cancel(id));
        let stats = harness.stats();
        assert_eq!(stats.running + stats.waiting, 0);
        assert_eq!(stats.blocks_used, 0);

        harness.step();
        assert!(harness.engine.is_idle());
        assert_eq!(harness.tokens(id).len(), tokens_before);
        assert_eq!(harness.outcome(id).end, None);
    }
}

#[test]
fn the_context_bounds_prompts_and_replies() {
    let model = FakeModel::plain();
    let mut harness = Harness::new(&model, Limits { context: 50, ..model.limits(16, 1, 8) });
    let outcome = harness.run(Request::new(prompt(0, 49), usize::MAX));
    assert_eq!(outcome.tokens.len(), 1);
    assert_eq!(outcome.end, Some(Ok(FinishReason::Length)));

    let mut refusal = |prompt| harness.engine.add(Request::new(prompt, 1)).unwrap_err().to_string();
    for length in [50, 51] {
        let error = refusal(prompt(0, length));
        assert!(
            error.contains(&format!("has {length} tokens")) && error.contains("context of 50"),
            "{error}"
        );
    }
    assert!(refusal(vec![]).contains("empty"));
    assert!(refusal(vec![VOCAB as u32]).contains("vocabulary"));
}

#[test]
fn logits_that_are_not_finite_fail_only_their_request() {
    for samples_on_device in [true, false] {
        let model = FakeModel { samples_on_device, ..FakeModel::plain() };
        let mut harness = Harness::new(&model, model.limits(16, 2, 8));
        let bad = harness.add(Request::new(vec![1, POISON], 4));
        let good = harness.add(Request::new(vec![1, 2], 4));
        harness.finish();
        assert!(matches!(&harness.outcome(bad).end, Some(Err(error)) if error.contains("not finite")));
        assert!(harness.tokens(bad).is_empty());
        assert_eq!(harness.tokens(good).len(), 4);
    }
}
