//! Scoring is a request like any other, and `score` runs such requests in exact chunks.

use celer_core::Limits;
use celer_engine::{FinishReason, Logprobs, Request, ScoreRequest};

use crate::fake_model::{FakeModel, POISON, VOCAB, prompt};
use crate::harness::{Harness, run_alone};

#[test]
fn scoring_beside_generation_shares_its_steps_and_changes_no_result() {
    for model in FakeModel::each_kind() {
        let mut harness = Harness::new(&model, model.limits(64, 2, 16));
        let request = || Request::new(prompt(0, 10), 30);
        let scoring = harness.add_scoring(ScoreRequest::new(prompt(1, 140)));
        let generation = harness.add(request());
        harness.finish();

        assert_eq!(harness.outcome(scoring).logits, model.logits(&prompt(1, 140)));
        assert_eq!(harness.outcome(scoring).end, Some(Ok(FinishReason::Length)));
        assert_eq!(harness.tokens(generation), run_alone(&model, request()).tokens);
        // The reply takes a step for each token anyway, and scoring has the other seven outputs of 20 of
        // them.
        let steps = harness.log.steps();
        assert_eq!(steps.len(), 30);
        assert_eq!(steps.iter().filter(|spans| spans.len() == 2).count(), 20);
    }
}

#[test]
fn a_preempted_scoring_request_resumes_and_reports_each_position_once() {
    for model in FakeModel::each_kind() {
        // Each request grows to four blocks, and there are five.
        let mut harness = Harness::new(&model, model.limits(64, 2, 5));
        let request = || Request::new(prompt(0, 10), 110);
        let generation = harness.add(request());
        let scoring =
            harness.add_scoring(ScoreRequest { chunk_size: 1, ..ScoreRequest::new(prompt(1, 120)) });
        while harness.stats().preemptions == 0 {
            assert!(!harness.engine.is_idle(), "nothing was preempted");
            harness.step();
        }
        assert!((1..120).contains(&harness.outcome(scoring).logits.len()));
        harness.finish();

        assert_eq!(harness.outcome(scoring).logits, model.logits(&prompt(1, 120)));
        assert_eq!(harness.tokens(generation), run_alone(&model, request()).tokens);
        assert_eq!(harness.stats().blocks_used, 0);
    }
}

#[test]
fn logits_arrive_step_by_step_and_stop_when_the_request_is_cancelled() {
    let mut harness = Harness::plain(64, 1, 16);
    let id = harness.add_scoring(ScoreRequest { chunk_size: 5, ..ScoreRequest::new(prompt(0, 100)) });
    for step in 1..=3 {
        harness.step();
        assert_eq!(harness.outcome(id).logits.len(), 5 * step);
    }
    assert!(harness.engine.cancel(id));
    assert!(harness.engine.is_idle());
    assert_eq!(harness.stats().blocks_used, 0);
}

#[test]
fn scoring_that_could_take_every_output_lets_a_later_request_in() {
    let mut harness = Harness::plain(256, 2, 32);
    harness.add_scoring(ScoreRequest::new(prompt(0, 200)));
    harness.step();
    // This prompt is too long to overtake.
    let later = harness.add(Request::new(prompt(1, 150), 1));
    assert_eq!(harness.wait_for(later), 1);
}

#[test]
fn scoring_neither_reads_nor_writes_the_prefix_cache() {
    let mut harness = Harness::plain(64, 2, 16);
    harness.run(Request::new(prompt(0, 40), 1));
    let id = harness.add_scoring(ScoreRequest::new(prompt(0, 100)));
    harness.finish();
    assert_eq!(harness.outcome(id).logits.len(), 100);
    assert_eq!(harness.run(Request::new(prompt(0, 100), 1)).usage.cached_tokens, 32);
}

#[test]
fn a_scoring_request_that_could_not_run_is_refused() {
    let mut harness = Harness::plain(64, 2, 16);
    let mut refusal = |request| harness.engine.add_scoring(request).unwrap_err().to_string();
    assert!(refusal(ScoreRequest::new(prompt(0, 513))).contains("context of 512"));
    assert!(refusal(ScoreRequest::new(vec![VOCAB as u32])).contains("vocabulary"));
    assert!(refusal(ScoreRequest { chunk_size: 0, ..ScoreRequest::new(vec![1]) }).contains("chunk size"));
}

#[test]
fn score_runs_exactly_the_chunks_that_it_is_asked_for() {
    let model = FakeModel::plain();
    let mut harness = Harness::new(&model, Limits { outputs: 200, ..model.limits(200, 3, 32) });
    let long = prompt(0, 400);
    let short = prompt(1, 20);
    let mut visits = Vec::new();
    let scored = harness.engine.score(&[&long, &[], &short], 180, |sequence, position, _| {
        visits.push((sequence, position));
        Ok(())
    });
    scored.unwrap();

    let mut steps = harness.log.steps();
    steps[0].sort_unstable();
    assert_eq!(steps, [vec![20, 180], vec![180], vec![40]]);
    // Within a step, the sequences are visited in the order in which they were given.
    assert_eq!(visits[179..181], [(0, 179), (2, 0)]);
    assert_eq!(visits[199..201], [(2, 19), (0, 180)]);
}

#[test]
fn score_fails_rather_than_change_its_chunks_when_memory_is_short() {
    let mut harness = Harness::plain(64, 2, 4);
    let tokens = prompt(0, 100);
    let error = harness.engine.score(&[&tokens, &tokens], 4, |_, _, _| Ok(())).unwrap_err();
    assert!(error.to_string().contains("don't fit the KV cache together"), "{error}");
    assert!(harness.engine.is_idle());
    assert_eq!(harness.stats().blocks_used, 0);
}

#[test]
fn score_stops_at_the_first_logits_that_are_not_finite() {
    let mut harness = Harness::plain(16, 2, 8);
    let mut visited = 0;
    let scored = harness.engine.score(&[&[1, POISON, 2], &[1; 9]], 3, |_, _, _| {
        visited += 1;
        Ok(())
    });
    let error = scored.unwrap_err().to_string();
    assert!(error.contains("position 1") && error.contains("not finite"), "{error}");
    assert_eq!(visited, 1);
    assert!(harness.engine.is_idle());
}

#[test]
fn score_refuses_to_take_the_events_of_other_requests() {
    let mut harness = Harness::plain(16, 2, 8);
    harness.add(Request::new(prompt(0, 4), 4));
    let error = harness.engine.score(&[&[1]], 1, |_, _, _| Ok(())).unwrap_err();
    assert!(error.to_string().contains("while it has requests"), "{error}");
}

fn scoring_its_prompt(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request { prompt_logprobs: Some(2), ..Request::new(prompt, max_tokens) }
}

fn expected_logprobs(model: &FakeModel, prompt: &[u32]) -> Vec<Logprobs> {
    model
        .logits(prompt)
        .iter()
        .zip(&prompt[1..])
        .map(|(logits, &token)| Logprobs::of(logits, token, 2))
        .collect()
}

#[test]
fn a_scored_prompt_has_the_models_logprobs_and_then_its_usual_reply() {
    for model in FakeModel::each_kind() {
        for (length, max_tokens) in [(1, 0), (1, 3), (2, 0), (9, 1), (70, 0), (70, 5)] {
            let mut harness = Harness::new(&model, model.limits(64, 2, 16));
            let prompt = prompt(0, length);
            // This leaves the prompt in the prefix cache, which has no logits.
            let usual = harness.run(Request::new(prompt.clone(), max_tokens));
            let scored = harness.run(scoring_its_prompt(prompt.clone(), max_tokens));
            assert_eq!(scored.prompt_logprobs, expected_logprobs(&model, &prompt));
            assert_eq!((scored.tokens, scored.end), (usual.tokens, usual.end));
            assert_eq!(harness.stats().blocks_used, 0);
        }
    }
}

#[test]
fn a_scored_prompt_shares_steps_with_a_reply_and_survives_preemption() {
    for model in FakeModel::each_kind() {
        let mut harness = Harness::new(&model, model.limits(64, 2, 5));
        let generation = harness.add(Request::new(prompt(0, 60), 60));
        let scored = harness.add(scoring_its_prompt(prompt(1, 90), 20));
        harness.finish();
        assert!(harness.stats().preemptions > 0 && harness.log.steps().iter().any(|spans| spans.len() == 2));
        assert_eq!(harness.outcome(scored).prompt_logprobs, expected_logprobs(&model, &prompt(1, 90)));
        assert_eq!(harness.tokens(scored), run_alone(&model, Request::new(prompt(1, 90), 20)).tokens);
        assert_eq!(harness.tokens(generation), run_alone(&model, Request::new(prompt(0, 60), 60)).tokens);
    }
}
