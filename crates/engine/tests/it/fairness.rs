//! No request, and no group of requests, holds the others up.

use celer_core::Limits;
use celer_engine::{Request, RequestId};
use proptest::prelude::*;

use crate::fake_model::{FakeModel, prompt};
use crate::harness::{Harness, run_alone};

fn long_context_harness(sequences: usize, blocks: usize) -> Harness {
    let model = FakeModel::plain();
    Harness::new(&model, Limits { context: 8192, ..model.limits(256, sequences, blocks) })
}

/// Adds 16 requests of one group, which all have the same prompt.
fn add_group(harness: &mut Harness, prompt_length: usize, max_tokens: usize) -> Vec<RequestId> {
    let member = || Request { group: Some(7), ..Request::new(prompt(0, prompt_length), max_tokens) };
    (0..16).map(|_| harness.add(member())).collect()
}

#[test]
fn a_short_prompt_overtakes_long_ones_and_hardly_delays_them() {
    let steps_for_first_long_prompt = |with_short: bool| {
        let mut harness = long_context_harness(8, 1024);
        let long: Vec<_> = (0..3).map(|family| harness.add(Request::new(prompt(family, 6000), 1))).collect();
        harness.steps(3);
        if with_short {
            let short = harness.add(Request::new(prompt(3, 30), 1));
            assert!(harness.wait_for(short) <= 2);
        }
        harness.wait_for(long[0]);
        harness.stats().steps
    };
    assert!(steps_for_first_long_prompt(true) <= steps_for_first_long_prompt(false) + 1);
}

#[test]
fn a_prompt_with_a_cached_history_counts_as_short() {
    let mut harness = long_context_harness(8, 1024);
    harness.run(Request::new(prompt(0, 7000), 1));
    harness.add(Request::new(prompt(1, 6000), 1));
    harness.step();
    let next_turn = harness.add(Request::new(prompt(0, 7020), 1));
    assert!(harness.wait_for(next_turn) <= 2);
}

#[test]
fn a_short_prompt_passes_one_that_waits_for_memory() {
    let mut harness = long_context_harness(8, 64);
    let first = harness.add(Request::new(prompt(0, 1500), 300));
    harness.add(Request::new(prompt(1, 1500), 1));
    harness.wait_for(first);
    let short = harness.add(Request::new(prompt(2, 10), 1));
    assert!(harness.wait_for(short) <= 2);
}

#[test]
fn endless_short_requests_do_not_starve_a_long_one() {
    for sequences in [1, 8] {
        let mut harness = long_context_harness(sequences, 1024);
        let long = harness.add(Request::new(prompt(0, 2000), 1));
        while harness.tokens(long).is_empty() {
            assert!(harness.stats().steps < 1000, "the long request is starved");
            for _ in 0..3 {
                harness.add(Request::new(prompt(1, 30), 2));
            }
            harness.step();
        }
    }
}

#[test]
fn a_large_group_gives_up_places_and_memory_to_each_newcomer() {
    let short_of_places = long_context_harness(4, 1024);
    let short_of_memory = long_context_harness(64, 12);
    for mut harness in [short_of_places, short_of_memory] {
        let group = add_group(&mut harness, 20, 200);
        for _ in 0..40 {
            harness.steps(3);
            let newcomer = harness.add(Request::new(prompt(1, 20), 2));
            let steps = harness.wait_for(newcomer);
            assert!(steps <= 3, "{steps} steps, then {:?}", harness.stats());
        }
        harness.finish();
        let alone = run_alone(&FakeModel::plain(), Request::new(prompt(0, 20), 200));
        for id in group {
            assert_eq!(harness.tokens(id), alone.tokens);
        }
    }
}

#[test]
fn a_group_that_waits_for_its_prompt_blocks_nobody() {
    let mut harness = long_context_harness(8, 1024);
    add_group(&mut harness, 6000, 5);
    harness.step();
    let short = harness.add(Request::new(prompt(1, 20), 1));
    assert!(harness.wait_for(short) <= 2);
}

#[test]
fn with_one_place_a_group_takes_turns_with_others() {
    let mut harness = long_context_harness(1, 64);
    let group = add_group(&mut harness, 20, 10);
    harness.step();
    let other = harness.add(Request::new(prompt(1, 20), 1));
    harness.wait_for(other);
    assert!(harness.tokens(group[2]).is_empty());
}

/// A group of equal requests, and the steps that pass before the next group arrives.
#[derive(Clone, Debug)]
struct Arrival {
    prompt: Vec<u32>,
    max_tokens: usize,
    size: usize,
    steps_after: usize,
}

prop_compose! {
    fn arrival()(
        family in 0..3u8,
        prompt_length in 1..300usize,
        max_tokens in 1..40usize,
        size in 1..4usize,
        steps_after in 0..3usize,
    ) -> Arrival {
        Arrival { prompt: prompt(family, prompt_length), max_tokens, size, steps_after }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn a_crowd_of_groups_in_a_small_cache_is_served_to_the_end(
        sequences in 2..16usize,
        blocks in 12..30usize,
        arrivals in prop::collection::vec(arrival(), 20..40),
    ) {
        let mut harness = Harness::plain(64, sequences, blocks);
        let mut expected_lengths = Vec::new();
        for (group, arrival) in (0..).zip(arrivals) {
            for _ in 0..arrival.size {
                let request = Request::new(arrival.prompt.clone(), arrival.max_tokens);
                let id = harness.add(Request { group: Some(group), ..request });
                expected_lengths.push((id, arrival.max_tokens));
            }
            harness.steps(arrival.steps_after);
        }
        harness.finish();
        for (id, length) in expected_lengths {
            prop_assert_eq!(harness.tokens(id).len(), length);
        }
    }
}
