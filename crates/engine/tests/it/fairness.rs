//! That no request holds the others up, or learns what they have sent.

use celer_core::Limits;
use celer_engine::{EngineCore, Request, RequestId};
use proptest::prelude::*;

use crate::fake::{Model, Replies, finish, prompt, run, step};

fn engine(sequences: usize, blocks: usize) -> EngineCore {
    let model = Model::plain();
    model.engine(Limits { context: 8192, ..model.limits(256, sequences, blocks) }, true)
}

/// The steps from now to a request's first token.
fn wait_for(id: RequestId, engine: &mut EngineCore, replies: &mut Replies) -> usize {
    let steps = (1..5000).find(|_| {
        step(engine, replies);
        replies.contains_key(&id)
    });
    steps.unwrap()
}

fn add_group(engine: &mut EngineCore, size: usize, prompt_length: usize, tokens: usize) -> Vec<RequestId> {
    let member = || Request { group: Some(7), ..Request::new(prompt(0, prompt_length), tokens) };
    (0..size).map(|_| engine.add(member()).unwrap()).collect()
}

#[test]
fn a_short_prompt_overtakes_long_ones_and_hardly_delays_them() {
    let steps_of_long = |with_short: bool| {
        let (mut engine, mut replies) = (engine(8, 1024), Replies::new());
        let long = [0, 1, 2].map(|family| engine.add(Request::new(prompt(family, 6000), 1)).unwrap());
        (0..3).for_each(|_| step(&mut engine, &mut replies));
        if with_short {
            let short = engine.add(Request::new(prompt(3, 30), 1)).unwrap();
            assert!(wait_for(short, &mut engine, &mut replies) <= 2);
        }
        wait_for(long[0], &mut engine, &mut replies);
        engine.stats().steps
    };
    assert!(steps_of_long(true) <= steps_of_long(false) + 1);
}

#[test]
fn a_cached_history_counts_as_short() {
    let (mut engine, mut replies) = (engine(8, 1024), Replies::new());
    run(&mut engine, Request::new(prompt(0, 7000), 1));
    engine.add(Request::new(prompt(1, 6000), 1)).unwrap();
    step(&mut engine, &mut replies);
    let next_turn = engine.add(Request::new(prompt(0, 7020), 1)).unwrap();
    assert!(wait_for(next_turn, &mut engine, &mut replies) <= 2);
}

#[test]
fn a_short_prompt_passes_one_that_waits_for_memory() {
    let (mut engine, mut replies) = (engine(8, 64), Replies::new());
    let first = engine.add(Request::new(prompt(0, 1500), 300)).unwrap();
    engine.add(Request::new(prompt(1, 1500), 1)).unwrap();
    wait_for(first, &mut engine, &mut replies);
    let short = engine.add(Request::new(prompt(2, 10), 1)).unwrap();
    assert!(wait_for(short, &mut engine, &mut replies) <= 2);
}

#[test]
fn endless_short_requests_do_not_starve_a_long_one() {
    for sequences in [1, 8] {
        let (mut engine, mut replies) = (engine(sequences, 1024), Replies::new());
        let long = engine.add(Request::new(prompt(0, 2000), 1)).unwrap();
        let is_answered = (0..1000).any(|_| {
            (0..3).for_each(|_| _ = engine.add(Request::new(prompt(1, 30), 2)).unwrap());
            step(&mut engine, &mut replies);
            replies.contains_key(&long)
        });
        assert!(is_answered);
    }
}

#[test]
fn a_large_group_gives_up_places_and_memory_to_each_newcomer() {
    for (sequences, blocks) in [(4, 1024), (64, 12)] {
        let (mut engine, mut replies) = (engine(sequences, blocks), Replies::new());
        let group = add_group(&mut engine, 16, 20, 200);
        for _ in 0..40 {
            (0..3).for_each(|_| step(&mut engine, &mut replies));
            let short = engine.add(Request::new(prompt(1, 20), 2)).unwrap();
            let steps = wait_for(short, &mut engine, &mut replies);
            assert!(steps <= 3, "{steps} steps, then {:?}", engine.stats());
        }
        finish(&mut engine, &mut replies);
        let alone = Model::plain().alone(Request::new(prompt(0, 20), 200), 512);
        assert!(group.iter().all(|id| replies[id].tokens == alone.tokens));
    }
}

#[test]
fn a_group_that_waits_for_its_prompt_blocks_nobody() {
    let (mut engine, mut replies) = (engine(8, 1024), Replies::new());
    add_group(&mut engine, 16, 6000, 5);
    step(&mut engine, &mut replies);
    let short = engine.add(Request::new(prompt(1, 20), 1)).unwrap();
    assert!(wait_for(short, &mut engine, &mut replies) <= 2);
}

#[test]
fn with_one_place_a_group_takes_turns_with_others() {
    let (mut engine, mut replies) = (engine(1, 64), Replies::new());
    let group = add_group(&mut engine, 16, 20, 10);
    step(&mut engine, &mut replies);
    let other = engine.add(Request::new(prompt(1, 20), 1)).unwrap();
    wait_for(other, &mut engine, &mut replies);
    assert!(!replies.contains_key(&group[2]));
}

#[test]
fn prefixes_are_shared_only_under_one_salt_and_only_by_those_that_use_the_cache() {
    for model in [Model::plain(), Model { recurrent: true, ..Model::plain() }] {
        let mut engine = model.engine(model.limits(64, 2, 64), true);
        let visits = [("a", false), ("a", true), ("a", false), ("a", true), ("b", true), ("", true)];
        let cached = visits.map(|(salt, reuse_prefix)| {
            let request =
                Request { cache_salt: salt.into(), reuse_prefix, ..Request::new(prompt(0, 128), 2) };
            run(&mut engine, request).usage.cached_tokens
        });
        assert_eq!(cached, [0, 0, 0, 96, 0, 0]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn a_crowd_of_groups_in_a_small_cache_is_served_to_the_end(
        (sequences, blocks) in (2..16usize, 12..30usize),
        arrivals in prop::collection::vec((0..3u8, 1..300usize, 1..40usize, 1..4usize, 0..3usize), 20..40),
    ) {
        let model = Model::plain();
        let (mut engine, mut replies) = (model.engine(model.limits(64, sequences, blocks), true), Replies::new());
        let mut lengths = Vec::new();
        for (group, (family, prompt_length, tokens, size, pause)) in (0..).zip(arrivals) {
            let member = || Request { group: Some(group), ..Request::new(prompt(family, prompt_length), tokens) };
            lengths.extend((0..size).map(|_| (engine.add(member()).unwrap(), tokens)));
            (0..pause).for_each(|_| step(&mut engine, &mut replies));
        }
        finish(&mut engine, &mut replies);
        prop_assert!(lengths.iter().all(|(id, tokens)| replies[id].tokens.len() == *tokens));
    }
}
