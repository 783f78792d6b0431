//! The prefix cache reuses all that it can, and only among requests that may share.

use celer_engine::{Repeatability, Request};

use crate::fake_model::{FakeModel, prompt};
use crate::harness::{Harness, run_alone};

#[test]
fn a_repeated_prompt_is_reused_up_to_its_last_token() {
    let request = || Request::new(prompt(0, 128), 5);
    for model in FakeModel::each_kind() {
        for prefix_cache in [true, false] {
            let mut harness = Harness::with_prefix_cache(&model, model.limits(64, 2, 16), prefix_cache);
            let cold = harness.run(request());
            let warm = harness.run(request());
            let opted_out = harness.run(Request { reuse_prefix: false, ..request() });

            assert_eq!(cold.usage.cached_tokens, 0);
            assert_eq!(warm.usage.cached_tokens, if prefix_cache { 96 } else { 0 }, "{model:?}");
            assert_eq!(opted_out.usage.cached_tokens, 0);
            assert_eq!(warm.tokens, cold.tokens);
            assert_eq!(opted_out.tokens, cold.tokens);
        }
    }
}

#[test]
fn the_next_turn_reuses_the_reply_too() {
    for model in FakeModel::each_kind() {
        let mut harness = Harness::new(&model, model.limits(64, 2, 16));
        let reply = harness.run(Request::new(prompt(0, 40), 100)).tokens;
        let next_turn = [prompt(0, 40), reply, prompt(1, 9)].concat();
        assert_eq!(harness.run(Request::new(next_turn, 1)).usage.cached_tokens, 128, "{model:?}");
    }
}

#[test]
fn recurrent_state_is_snapshotted_where_prompts_have_parted() {
    let model = FakeModel::recurrent();
    let mut harness = Harness::new(&model, model.limits(256, 4, 32));
    let mut cached_tokens_of = |user| {
        let system_prompt_and_question = [prompt(0, 70), prompt(user, 70)].concat();
        harness.run(Request::new(system_prompt_and_question, 1)).usage.cached_tokens
    };
    assert_eq!(cached_tokens_of(1), 0);
    // The second request shows where the prompts part, and leaves a snapshot there for the third.
    assert_eq!(cached_tokens_of(2), 0);
    assert_eq!(cached_tokens_of(3), 64);
}

#[test]
fn a_prompt_that_arrives_several_times_at_once_is_computed_once() {
    let mut harness = Harness::plain(512, 4, 32);
    for _ in 0..4 {
        harness.add(Request::new(prompt(0, 100), 2));
    }
    harness.finish();
    assert_eq!(harness.stats().prompt_tokens, 400);
    assert_eq!(harness.stats().cached_tokens, 3 * 96);
}

#[test]
fn prefixes_are_shared_only_under_one_salt_and_only_by_requests_that_use_the_cache() {
    for model in [FakeModel::plain(), FakeModel::recurrent()] {
        let mut harness = Harness::new(&model, model.limits(64, 2, 64));
        let mut cached_tokens = |salt: &str, reuse_prefix| {
            let request =
                Request { cache_salt: salt.into(), reuse_prefix, ..Request::new(prompt(0, 128), 2) };
            harness.run(request).usage.cached_tokens
        };
        assert_eq!(cached_tokens("a", false), 0);
        assert_eq!(cached_tokens("a", true), 0, "a request that opts out leaves nothing");
        assert_eq!(cached_tokens("a", false), 0, "a request that opts out takes nothing");
        assert_eq!(cached_tokens("a", true), 96);
        assert_eq!(cached_tokens("b", true), 0);
        assert_eq!(cached_tokens("", true), 0);
    }
}

#[test]
fn a_prompt_stops_at_its_resume_point_only_where_that_makes_its_reply_repeatable() {
    let first_chunk = |repeatability, request: Request| {
        let model = FakeModel { repeatability, ..FakeModel::plain() };
        let mut harness = Harness::new(&model, model.limits(128, 2, 16));
        harness.run(request);
        harness.log.steps()[0][0]
    };
    let greedy = || Request::new(prompt(0, 100), 2);
    let mut unseeded = greedy();
    unseeded.sampling.temperature = 1.0;

    assert_eq!(first_chunk(Repeatability::WhenAlone, greedy()), 96);
    assert_eq!(first_chunk(Repeatability::WhenAlone, unseeded), 100);
    assert_eq!(first_chunk(Repeatability::WhenAlone, Request { reuse_prefix: false, ..greedy() }), 100);
    assert_eq!(first_chunk(Repeatability::Inherent, greedy()), 100);
}

#[test]
fn in_deterministic_mode_the_next_turn_reuses_only_the_prompt() {
    for kind in FakeModel::each_kind() {
        let model = FakeModel { repeatability: Repeatability::Deterministic, ..kind };
        let mut harness = Harness::new(&model, model.limits(64, 2, 16));
        let reply = harness.run(Request::new(prompt(0, 40), 100)).tokens;
        let next_turn = || Request::new([&prompt(0, 40), &reply[..], &prompt(1, 9)].concat(), 5);
        let outcome = harness.run(next_turn());
        assert_eq!(outcome.usage.cached_tokens, 32, "{model:?}");
        assert_eq!(outcome.tokens, run_alone(&model, next_turn()).tokens);
    }
}
