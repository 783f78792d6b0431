//! Requests' sampling options, from the outside.

use celer_engine::{Drafter, FinishReason, Request, SamplingOptions};

use crate::fake::{Model, POISON, VOCAB, prompt, run};

fn request(sampling: SamplingOptions, max_tokens: usize) -> Request {
    Request { sampling, ..Request::new(prompt(0, 4), max_tokens) }
}

fn greedy_but(change: impl FnOnce(&mut SamplingOptions)) -> SamplingOptions {
    let mut options = SamplingOptions::default();
    change(&mut options);
    options
}

fn warm(seed: Option<u64>) -> SamplingOptions {
    greedy_but(|options| (options.temperature, options.seed) = (1.0, seed))
}

#[test]
fn draws_follow_the_softmax_with_and_without_drafting() {
    const DRAWS: u64 = 6000;
    let model = Model::plain();
    let engine = || model.engine(model.limits(16, 1, 2), false);
    let softmax = |tokens: &[u32]| {
        let weights: Vec<_> =
            model.logits(tokens).pop().unwrap().iter().map(|&x| f64::from(x).exp()).collect();
        weights.iter().map(|weight| weight / weights.iter().sum::<f64>()).collect::<Vec<_>>()
    };
    // The second token is the first that can be guessed.
    let mut expected = [0.0; VOCAB];
    for (first, share) in (0..POISON).zip(softmax(&prompt(0, 4))) {
        let second = softmax(&[prompt(0, 4), vec![first]].concat());
        expected.iter_mut().zip(second).for_each(|(count, p)| *count += share * p * DRAWS as f64);
    }
    let other = Model { recurrent: true, ..Model::plain() };
    let drafter = Drafter::model(other.engine(other.limits(16, 1, 2), false));
    for (mut engine, drafts) in [(engine(), false), (engine().with_drafter(drafter), true)] {
        let mut counts = [0.0; VOCAB];
        for seed in 0..DRAWS {
            counts[run(&mut engine, request(warm(Some(seed)), 3)).tokens[1] as usize] += 1.0;
        }
        let cells = counts.iter().zip(expected).take(POISON as usize);
        let chi_squared: f64 = cells.map(|(count, expected)| (count - expected).powi(2) / expected).sum();
        // The 99.9th percentile for ten degrees of freedom.
        assert!(chi_squared < 29.6, "{chi_squared}");
        assert_eq!(engine.stats().accepted_tokens > 0, drafts);
    }
}

#[test]
fn a_seed_fixes_the_reply_and_no_seed_does_not() {
    let reply = |seed| Model::plain().alone(request(warm(seed), 60), 512).tokens;
    assert_eq!(reply(Some(1)), reply(Some(1)));
    assert_ne!(reply(Some(1)), reply(Some(2)));
    assert_ne!(reply(None), reply(None));
}

#[test]
fn penalties_and_biases_move_the_logits_as_defined() {
    let sampling = greedy_but(|options| {
        (options.repetition_penalty, options.presence_penalty, options.frequency_penalty) = (1.3, 0.4, 0.2);
        options.logit_bias = vec![(2, 1.0), (3, f32::NEG_INFINITY)];
    });
    let mut tokens = prompt(0, 4);
    for _ in 0..60 {
        let logits = Model::plain().logits(&tokens).pop().unwrap();
        let score = |token: u32| {
            let logit = logits[token as usize] + f32::from(token == 2);
            let count = tokens[4..].iter().filter(|&&other| other == token).count() as f32;
            let scaled = if tokens.contains(&token) { logit / 1.3 } else { logit };
            scaled - (0.4 * count.min(1.0) + 0.2 * count)
        };
        let best = (0..POISON).filter(|&token| token != 3).min_by(|&a, &b| score(b).total_cmp(&score(a)));
        tokens.extend(best);
    }
    assert_eq!(Model::plain().alone(request(sampling, 60), 512).tokens, tokens[4..]);
}

#[test]
fn any_end_token_ends_a_reply() {
    let free = Model::plain().alone(Request::new(prompt(0, 4), 9), 512).tokens;
    let end = free.iter().position(|&token| token == free[4]).unwrap();
    let request = Request { end_tokens: vec![POISON, free[4]], ..Request::new(prompt(0, 4), 9) };
    let reply = Model::plain().alone(request, 512);
    assert_eq!((&reply.tokens[..], reply.end), (&free[..=end], Some(Ok(FinishReason::EndToken))));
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
