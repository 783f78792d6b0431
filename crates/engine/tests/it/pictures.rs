//! Prompts with pictures: what is reused, what is encoded, and how others fare meanwhile.

use celer_engine::{Repeatability, Request};
use proptest::prelude::*;
use proptest::sample::select;

use crate::fake_model::{FakeModel, prompt};
use crate::fake_tower::{Piece, Sight, TILE_TOKENS, request};
use crate::harness::{Harness, run_alone};
use crate::properties::speculation;

fn seeing(sight: Sight) -> FakeModel {
    FakeModel { vision: Some(sight.options(4 * TILE_TOKENS)), ..FakeModel::plain() }
}

fn harness(sight: Sight, rows: usize) -> Harness {
    let model = seeing(sight);
    Harness::new(&model, model.limits(rows, 4, 32))
}

/// A picture of 48 tokens, between 40 tokens and 50.
fn about(number: u8) -> Request {
    let picture = Piece::Picture { number, rows: 6, columns: 8 };
    request(&[Piece::Text { length: 40 }, picture, Piece::Text { length: 50 }], 12)
}

#[test]
fn two_pictures_of_one_size_share_only_the_text_before_them() {
    for sight in Sight::ALL {
        let mut harness = harness(sight, 64);
        let [first, second, again] = [1, 2, 1].map(|number| harness.run(about(number)));
        assert_eq!([&first, &second, &again].map(|outcome| outcome.usage.cached_tokens), [0, 32, 128]);
        assert_ne!(first.tokens, second.tokens);
        assert_eq!(second.tokens, run_alone(&seeing(sight), about(2)).tokens);
        assert_eq!(again.tokens, first.tokens);
        assert_eq!(harness.stats().encoded_tiles, 2);
    }
}

#[test]
fn a_picture_after_other_text_is_not_encoded_again_unless_the_salt_differs() {
    let mut harness = harness(Sight::OnGrid, 64);
    let mut encoded_after = |length, salt: &str| {
        let pieces = [Piece::Text { length }, Piece::Picture { number: 1, rows: 3, columns: 5 }];
        harness.run(Request { cache_salt: salt.into(), ..request(&pieces, 1) });
        harness.stats().encoded_tiles
    };
    assert_eq!([encoded_after(3, ""), encoded_after(9, ""), encoded_after(9, "salt")], [1, 1, 2]);
}

#[test]
fn a_reply_goes_on_in_every_step_while_a_large_picture_is_encoded() {
    let mut harness = harness(Sight::LikeText, 64);
    let reply = harness.add(Request::new(prompt(1, 5), 200));
    harness.wait_for(reply);
    let tokens_before = harness.tokens(reply).len();

    let seer = harness.add(about(1));
    let steps = harness.wait_for(seer);
    // The tile is the work of 480 tokens, and a step may have that of 32.
    assert_eq!(harness.stats().tower_steps, 15);
    assert!(steps > 15);
    assert_eq!(harness.tokens(reply).len() - tokens_before, steps);
}

#[test]
fn every_step_before_the_first_token_runs_the_model_or_the_tower() {
    let mut harness = harness(Sight::LikeText, 16);
    let id = harness.add(about(1));
    while harness.tokens(id).is_empty() {
        let before = harness.stats();
        harness.step();
        let after = harness.stats();
        let has_run = after.steps + after.tower_steps > before.steps + before.tower_steps;
        assert!(has_run || !harness.tokens(id).is_empty());
    }
}

#[test]
fn tokens_that_see_each_other_share_a_step_however_short_steps_are() {
    for (sight, longest) in [(Sight::LikeText, 16), (Sight::BothWays, 8 + 48)] {
        let mut harness = harness(sight, 16);
        harness.run(about(1));
        assert_eq!(harness.log.steps().concat().into_iter().max(), Some(longest));
    }
}

#[test]
fn pictures_that_do_not_suit_the_prompt_or_the_model_are_refused() {
    let refusal = |mut harness: Harness, request| harness.engine.add(request).unwrap_err().to_string();
    assert_eq!(
        refusal(Harness::plain(64, 1, 8), about(1)),
        "the model has no vision tower to see pictures with"
    );

    let mut short = about(1);
    short.prompt.remove(50);
    assert_eq!(
        refusal(harness(Sight::LikeText, 64), short),
        "the prompt has 47 image tokens, but its pictures need 48"
    );
    let mut parted = about(1);
    parted.prompt.insert(50, 0);
    assert_eq!(refusal(harness(Sight::BothWays, 64), parted), "a picture's tokens must be neighbours");

    let large = request(&[Piece::Picture { number: 1, rows: 7, columns: 7 }], 1);
    assert_eq!(refusal(harness(Sight::OnGrid, 64), large), "a picture has 49 tokens, but may have 1 to 48");
}

fn piece() -> impl Strategy<Value = Piece> {
    let picture = (0..2u8, select(vec![(1, 1), (2, 9), (6, 8)]));
    prop_oneof![
        select(vec![1, 7, 40]).prop_map(|length| Piece::Text { length }),
        picture.prop_map(|(number, (rows, columns))| Piece::Picture { number, rows, columns }),
    ]
}

prop_compose! {
    /// Its feature store may hold no more than one tile.
    fn model()(
        kind in select(FakeModel::each_kind().to_vec()),
        sight in select(Sight::ALL.to_vec()),
        feature_rows in select(vec![TILE_TOKENS, 70, 400]),
        repeatability in select(vec![Repeatability::Inherent, Repeatability::Deterministic]),
        predictable in 0..4u64,
        asynchronous in any::<bool>(),
    ) -> FakeModel {
        let recurrent = kind.recurrent && sight != Sight::BothWays;
        FakeModel { vision: Some(sight.options(feature_rows)), recurrent, repeatability, predictable, asynchronous, ..kind }
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(500))]

    #[test]
    fn whatever_the_load_a_request_sees_what_it_would_see_alone(
        model in model(),
        rows in select(vec![8, 32, 50, 300]),
        sequences in 1..5usize,
        blocks in 8..20usize,
        prefix_cache in prop::bool::weighted(0.8),
        speculation in speculation(),
        // Each has its prompt, the steps before it arrives, and whether the one before it is then cancelled.
        clients in prop::collection::vec(
            (prop::collection::vec(piece(), 1..5), select(vec![0, 0, 1, 5, 40]), prop::bool::weighted(0.15)),
            1..7,
        ),
    ) {
        let mut harness = speculation.harness(&model, model.limits(rows, sequences, blocks), prefix_cache);
        let (mut ids, mut cancelled) = (Vec::new(), Vec::new());
        for (pieces, steps_before, cancels) in &clients {
            harness.steps(*steps_before);
            if let Some(&id) = ids.last().filter(|_| *cancels) {
                harness.engine.cancel(id);
                cancelled.push(id);
            }
            ids.push(harness.add(request(pieces, 30)));
        }
        harness.finish();

        for ((pieces, ..), id) in clients.iter().zip(ids) {
            let expected = run_alone(&model, request(pieces, 30)).tokens;
            prop_assert!(expected.starts_with(harness.tokens(id)));
            prop_assert!(cancelled.contains(&id) || harness.tokens(id).len() == 30);
        }
        prop_assert_eq!(harness.stats().blocks_used, 0);
        // No hold on the store is left, so even the smallest has room for a whole tile.
        prop_assert_eq!(harness.run(about(9)).tokens.len(), 12);
    }
}
