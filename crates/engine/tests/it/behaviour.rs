//! That the engine does the work it should, and no more: reuse, pipelining, drafting, limits and failures.

use celer_core::Limits;
use celer_engine::{Drafter, FinishReason, Request};

use crate::fake::{Model, POISON, Replies, VOCAB, finish, prompt, run, step};

fn kinds() -> [Model; 3] {
    let plain = Model::plain();
    [
        Model { windows: vec![Some(8), None], ..plain.clone() },
        Model { recurrent: true, ..plain.clone() },
        plain,
    ]
}

#[test]
fn a_repeated_prompt_is_reused_up_to_its_last_token() {
    for model in kinds() {
        for (prefix_cache, reused) in [(true, 96), (false, 0)] {
            let mut engine = model.engine(model.limits(64, 2, 16), prefix_cache);
            let [cold, warm] = [(); 2].map(|()| run(&mut engine, Request::new(prompt(0, 128), 5)));
            assert_eq!((cold.usage.cached_tokens, warm.usage.cached_tokens), (0, reused), "{model:?}");
            let fresh = run(&mut engine, Request { reuse_prefix: false, ..Request::new(prompt(0, 128), 5) });
            assert_eq!(
                (&warm.tokens, &fresh.tokens, fresh.usage.cached_tokens),
                (&cold.tokens, &cold.tokens, 0)
            );
        }
    }
}

#[test]
fn a_next_turn_reuses_the_reply_too() {
    for model in kinds() {
        let mut engine = model.engine(model.limits(64, 2, 16), true);
        let reply = run(&mut engine, Request::new(prompt(0, 40), 100));
        let next = [prompt(0, 40), reply.tokens, prompt(1, 9)].concat();
        assert_eq!(run(&mut engine, Request::new(next, 1)).usage.cached_tokens, 128, "{model:?}");
    }
}

#[test]
fn recurrent_state_is_kept_where_prompts_have_parted() {
    let model = Model { recurrent: true, ..Model::plain() };
    let mut engine = model.engine(model.limits(256, 4, 32), true);
    let reused = [1, 2, 3].map(|user| {
        run(&mut engine, Request::new([prompt(0, 70), prompt(user, 70)].concat(), 1)).usage.cached_tokens
    });
    assert_eq!(reused, [0, 0, 64]);
}

#[test]
fn a_prompt_that_arrives_several_times_at_once_is_read_once() {
    let mut engine = Model::plain().engine(Model::plain().limits(512, 4, 32), true);
    (0..4).for_each(|_| _ = engine.add(Request::new(prompt(0, 100), 2)).unwrap());
    finish(&mut engine, &mut Replies::new());
    assert_eq!((engine.stats().prompt_tokens, engine.stats().cached_tokens), (400, 3 * 96));
}

#[test]
fn a_window_runs_a_long_sequence_in_two_blocks() {
    let model = Model { windows: vec![Some(20)], ..Model::plain() };
    let reply = run(&mut model.engine(model.limits(64, 1, 2), true), Request::new(prompt(0, 300), 100));
    assert_eq!(reply.tokens, model.alone(Request::new(prompt(0, 300), 100), 512).tokens);
}

#[test]
fn decode_runs_ahead_only_when_the_device_chooses() {
    for (on_device, samples_on_device, pipelined) in [(true, true, 18), (true, false, 0), (false, true, 0)] {
        let model = Model { on_device, samples_on_device, ..Model::plain() };
        let mut engine = model.engine(model.limits(64, 2, 8), true);
        run(&mut engine, Request::new(prompt(0, 10), 20));
        assert_eq!((engine.stats().steps, engine.stats().pipelined_steps), (20, pipelined));
    }
}

#[test]
fn a_long_prompt_does_not_stall_a_running_reply() {
    let (mut engine, mut replies) =
        (Model::plain().engine(Model::plain().limits(256, 2, 32), true), Replies::new());
    let running = engine.add(Request::new(prompt(0, 5), 50)).unwrap();
    step(&mut engine, &mut replies);
    let long = engine.add(Request::new(prompt(1, 400), 5)).unwrap();
    // Two full steps would read it all.
    (0..3).for_each(|_| step(&mut engine, &mut replies));
    assert_eq!((replies[&running].tokens.len(), replies.contains_key(&long)), (4, false));
}

#[test]
fn held_replies_stop_at_their_first_token() {
    let (mut engine, mut replies) =
        (Model::plain().engine(Model::plain().limits(16, 2, 8), false), Replies::new());
    let ids = [0, 1].map(|family| engine.add(Request::new(prompt(family, 40), 9)).unwrap());
    engine.hold_replies(true);
    (0..20).for_each(|_| step(&mut engine, &mut replies));
    assert_eq!(ids.map(|id| replies[&id].tokens.len()), [1, 1]);
    engine.hold_replies(false);
    finish(&mut engine, &mut replies);
    assert_eq!(ids.map(|id| replies[&id].tokens.len()), [9, 9]);
}

#[test]
fn under_pressure_the_youngest_waits_and_all_finish() {
    let (mut engine, mut replies) =
        (Model::plain().engine(Model::plain().limits(64, 4, 4), true), Replies::new());
    let ids = [0, 1, 2].map(|family| engine.add(Request::new(prompt(family, 20), 100)).unwrap());
    finish(&mut engine, &mut replies);
    assert_eq!(ids.map(|id| replies[&id].tokens.len()), [100; 3]);
    assert!(engine.stats().preemptions > 0);
}

#[test]
fn cancelling_frees_the_place_at_once_in_every_phase() {
    for steps in [0, 1, 10] {
        let (mut engine, mut replies) =
            (Model::plain().engine(Model::plain().limits(16, 1, 8), true), Replies::new());
        let id = engine.add(Request::new(prompt(0, 60), 100)).unwrap();
        (0..steps).for_each(|_| step(&mut engine, &mut replies));
        assert!(engine.cancel(id));
        let stats = engine.stats();
        assert_eq!((stats.running, stats.waiting, stats.blocks_used), (0, 0, 0));
        replies.clear();
        step(&mut engine, &mut replies);
        assert!(engine.is_idle() && replies.is_empty());
    }
}

#[test]
fn the_context_bounds_prompts_and_replies() {
    let mut engine = Model::plain().engine(Limits { context: 50, ..Model::plain().limits(16, 1, 8) }, true);
    let reply = run(&mut engine, Request::new(prompt(0, 49), usize::MAX));
    assert_eq!((reply.tokens.len(), reply.end), (1, Some(Ok(FinishReason::Length))));
    for length in [50, 51] {
        let error = engine.add(Request::new(prompt(0, length), 1)).unwrap_err().to_string();
        assert!(
            error.contains(&format!("has {length} tokens")) && error.contains("context of 50"),
            "{error}"
        );
    }
    assert!(engine.add(Request::new(vec![], 1)).unwrap_err().to_string().contains("empty"));
    assert!(engine.add(Request::new(vec![VOCAB as u32], 1)).unwrap_err().to_string().contains("vocabulary"));
}

#[test]
fn logits_that_are_not_finite_fail_only_their_request() {
    for samples_on_device in [true, false] {
        let model = Model { samples_on_device, ..Model::plain() };
        let (mut engine, mut replies) = (model.engine(model.limits(16, 2, 8), true), Replies::new());
        let [bad, good] = [vec![1, POISON], vec![1, 2]].map(|ids| engine.add(Request::new(ids, 4)).unwrap());
        finish(&mut engine, &mut replies);
        assert!(matches!(&replies[&bad].end, Some(Err(error)) if error.contains("not finite")));
        assert_eq!((replies[&bad].tokens.len(), replies[&good].tokens.len()), (0, 4));
        let error = engine.score(&[&[1, POISON]], 1, |_, _, _| Ok(())).unwrap_err();
        assert!(error.to_string().contains("position 1"), "{error}");
    }
}

#[test]
fn good_guesses_save_most_steps() {
    for model in kinds().map(|model| Model { predictable: 4, ..model }) {
        let engine = || model.engine(model.limits(64, 2, 16), false);
        for drafter in [Drafter::prompt_lookup(), Drafter::model(engine())] {
            let mut engine = engine().with_drafter(drafter);
            let reply = run(&mut engine, Request::new(prompt(0, 10), 300));
            assert!(engine.stats().steps < 60 && reply.usage.accepted_tokens > 240, "{:?}", engine.stats());
        }
    }
}

#[test]
fn bad_guesses_soon_stop_and_decode_runs_ahead_again() {
    let (model, other) = (Model::plain(), Model { recurrent: true, ..Model::plain() });
    let drafter = Drafter::model(other.engine(other.limits(64, 2, 16), false));
    let mut engine = model.engine(model.limits(64, 2, 16), false).with_drafter(drafter);
    run(&mut engine, Request::new(prompt(0, 10), 500));
    let stats = engine.stats();
    assert!(stats.drafted_tokens < 40 && stats.pipelined_steps > 400, "{stats:?}");
}

#[test]
fn guesses_leave_room_for_a_request_that_joins_the_step() {
    let model = Model { predictable: 4, ..Model::plain() };
    let mut engine = model.engine(model.limits(64, 2, 16), true).with_drafter(Drafter::prompt_lookup());
    let mut replies = Replies::new();
    engine.add(Request::new(prompt(0, 10), 400)).unwrap();
    (0..30).for_each(|_| step(&mut engine, &mut replies));
    let late = engine.add(Request::new(prompt(1, 10), 5)).unwrap();
    step(&mut engine, &mut replies);
    assert_eq!(replies.get(&late).map(|reply| reply.tokens.len()), Some(1));
}

#[test]
fn a_draft_model_reads_a_long_prompt_over_several_steps() {
    let model = Model { predictable: 4, ..Model::plain() };
    let drafter = Drafter::model(model.engine(model.limits(64, 2, 16), false));
    let mut engine = model.engine(model.limits(512, 2, 16), false).with_drafter(drafter);
    let mut replies = Replies::new();
    let id = engine.add(Request::new(prompt(0, 300), 100)).unwrap();
    (0..5).for_each(|_| step(&mut engine, &mut replies));
    assert_eq!((replies[&id].tokens.len(), engine.stats().drafted_tokens), (5, 0));
    finish(&mut engine, &mut replies);
    assert!(replies[&id].usage.accepted_tokens > 70, "{:?}", engine.stats());
}
