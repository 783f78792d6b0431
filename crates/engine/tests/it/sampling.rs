//! The sampling options of a request do what they are documented to do.

use celer_engine::{FinishReason, Request, SamplingOptions};

use crate::fake_model::{FakeModel, POISON, VOCAB, prompt};
use crate::harness::{Harness, run_alone};

const PROMPT_LENGTH: usize = 4;
/// The 99.9th percentile of chi-squared with ten degrees of freedom, one fewer than the tokens that can be
/// drawn.
const CHI_SQUARED_LIMIT: f64 = 29.6;

fn the_prompt() -> Vec<u32> {
    prompt(0, PROMPT_LENGTH)
}

fn request(sampling: SamplingOptions, max_tokens: usize) -> Request {
    Request { sampling, ..Request::new(the_prompt(), max_tokens) }
}

fn greedy_but(change: impl FnOnce(&mut SamplingOptions)) -> SamplingOptions {
    let mut options = SamplingOptions::default();
    change(&mut options);
    options
}

fn sampled(seed: Option<u64>) -> SamplingOptions {
    greedy_but(|options| {
        options.temperature = 1.0;
        options.seed = seed;
    })
}

fn softmax(logits: &[f32]) -> Vec<f64> {
    let weights: Vec<_> = logits.iter().map(|&logit| f64::from(logit).exp()).collect();
    let sum: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / sum).collect()
}

/// The probability of each token as the second of a reply, which is the first that can be drafted.
fn second_token_probabilities(model: &FakeModel) -> [f64; VOCAB] {
    let mut probabilities = [0.0; VOCAB];
    for (first, first_probability) in (0..POISON).zip(softmax(&model.next_logits(&the_prompt()))) {
        let tokens = [the_prompt(), vec![first]].concat();
        for (second, probability) in softmax(&model.next_logits(&tokens)).into_iter().enumerate() {
            probabilities[second] += first_probability * probability;
        }
    }
    probabilities
}

#[test]
fn draws_follow_the_softmax_with_and_without_drafting() {
    const DRAWS: u64 = 6000;
    let model = FakeModel::plain();
    let probabilities = second_token_probabilities(&model);
    for is_drafting in [false, true] {
        let mut harness = Harness::uncached(&model, model.limits(16, 1, 2));
        if is_drafting {
            let unrelated = FakeModel::recurrent();
            harness = harness
                .with_drafter(Harness::uncached(&unrelated, unrelated.limits(16, 1, 2)).into_drafter());
        }
        let mut counts = [0.0; VOCAB];
        for seed in 0..DRAWS {
            let second_token = harness.run(request(sampled(Some(seed)), 3)).tokens[1];
            counts[second_token as usize] += 1.0;
        }

        let mut chi_squared = 0.0;
        for token in 0..POISON as usize {
            let expected = probabilities[token] * DRAWS as f64;
            chi_squared += (counts[token] - expected).powi(2) / expected;
        }
        assert!(chi_squared < CHI_SQUARED_LIMIT, "{chi_squared}");
        assert_eq!(harness.stats().accepted_tokens > 0, is_drafting);
    }
}

#[test]
fn a_seed_fixes_the_reply_and_no_seed_does_not() {
    let reply = |seed| run_alone(&FakeModel::plain(), request(sampled(seed), 60)).tokens;
    assert_eq!(reply(Some(1)), reply(Some(1)));
    assert_ne!(reply(Some(1)), reply(Some(2)));
    assert_ne!(reply(None), reply(None));
}

#[test]
fn penalties_and_biases_move_the_logits_as_defined() {
    const FAVOURED: u32 = 2;
    const BANNED: u32 = 3;
    let model = FakeModel::plain();
    let sampling = greedy_but(|options| {
        options.repetition_penalty = 1.3;
        options.presence_penalty = 0.4;
        options.frequency_penalty = 0.2;
        options.logit_bias = vec![(FAVOURED, 1.0), (BANNED, f32::NEG_INFINITY)];
    });

    let mut tokens = the_prompt();
    for _ in 0..60 {
        let logits = model.next_logits(&tokens);
        let score = |token: u32| {
            let biased = logits[token as usize] + f32::from(token == FAVOURED);
            let scaled = if tokens.contains(&token) { biased / 1.3 } else { biased };
            let count = tokens[PROMPT_LENGTH..].iter().filter(|&&other| other == token).count() as f32;
            scaled - (0.4 * count.min(1.0) + 0.2 * count)
        };
        let allowed = (0..POISON).filter(|&token| token != BANNED);
        let best = allowed.min_by(|&a, &b| score(b).total_cmp(&score(a))).unwrap();
        tokens.push(best);
    }
    assert_eq!(run_alone(&model, request(sampling.clone(), 60)).tokens, tokens[PROMPT_LENGTH..]);

    // A device makes the same draws, and from the third on it makes them before the host has seen the last.
    let mut harness = Harness::plain(16, 1, 4);
    let outcome = harness.run(Request { logprobs: Some(2), ..request(sampling, 60) });
    assert_eq!(outcome.tokens, tokens[PROMPT_LENGTH..]);
    assert_eq!(outcome.logprobs.len(), 60);
    assert_eq!(harness.stats().pipelined_steps, 58);
}

#[test]
fn each_penalty_counts_as_one_and_a_bias_does_not() {
    assert!(greedy_but(|options| options.repetition_penalty = 1.1).has_penalties());
    assert!(greedy_but(|options| options.presence_penalty = -0.5).has_penalties());
    assert!(greedy_but(|options| options.frequency_penalty = 0.5).has_penalties());
    assert!(!greedy_but(|options| options.logit_bias = vec![(0, 1.0)]).has_penalties());
}

#[test]
fn any_end_token_ends_a_reply() {
    let model = FakeModel::plain();
    let unended = run_alone(&model, Request::new(the_prompt(), 9)).tokens;
    let end_token = unended[4];
    let end = unended.iter().position(|&token| token == end_token).unwrap();
    let outcome =
        run_alone(&model, Request { end_tokens: vec![POISON, end_token], ..Request::new(the_prompt(), 9) });
    assert_eq!(outcome.tokens, unended[..=end]);
    assert_eq!(outcome.end, Some(Ok(FinishReason::EndToken)));
}

#[test]
fn impossible_values_are_refused_by_name() {
    for (sampling, name) in [
        (greedy_but(|options| options.temperature = -1.0), "temperature"),
        (greedy_but(|options| options.temperature = f32::INFINITY), "temperature"),
        (greedy_but(|options| options.top_p = 1.5), "top_p"),
        (greedy_but(|options| options.min_p = f32::NAN), "min_p"),
        (greedy_but(|options| options.repetition_penalty = 0.0), "repetition_penalty"),
        (greedy_but(|options| options.logit_bias = vec![(0, f32::NAN)]), "logit bias"),
        (greedy_but(|options| options.logit_bias = vec![(99, 1.0)]), "token id 99"),
    ] {
        let error = request(sampling, 1).check(100, VOCAB).unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}
