//! Random settings for draws.

use std::sync::Arc;

use celer_core::{Adjustments, Penalties, Program, Sampling};

use super::judge::ranked;
use crate::random::Random;

/// Settings for a draw from `logits`, made simpler until the program accepts them.
pub(super) fn random_sampling(random: &mut Random, logits: &[f32], program: &dyn Program) -> Sampling {
    let sampling = Sampling {
        temperature: [0.0, 0.3, 1.0, 1.7][random.below(4)],
        top_k: [0, 0, 0, 1, 5, 40, 1500, 1 << 20][random.below(8)],
        top_p: [1.0, 1.0, 0.95, 0.5, 0.01, 0.0][random.below(6)],
        min_p: [0.0, 0.0, 0.05, 0.6][random.below(4)],
        key: random.next(),
        mask: random_mask(random, logits.len()),
        adjustments: (random.below(2) == 0).then(|| random_adjustments(random, logits)),
        top_logprobs: [None, None, None, Some(0), Some(5), Some(20)][random.below(6)],
    };
    let unadjusted = Sampling { adjustments: None, top_logprobs: None, ..sampling.clone() };
    let plain = Sampling { top_k: 0, top_p: 1.0, min_p: 0.0, ..unadjusted.clone() };
    let greedy = Sampling { temperature: 0.0, ..plain.clone() };
    let mut simpler = [sampling, unadjusted, plain, greedy].into_iter();
    simpler.find(|sampling| program.can_sample(sampling)).unwrap_or(Sampling::GREEDY)
}

fn random_mask(random: &mut Random, vocab: usize) -> Option<Arc<[u32]>> {
    let words = vocab.div_ceil(32);
    match random.below(8) {
        0 => Some((0..words).map(|_| random.next() as u32).collect()),
        1 => Some((0..words / 2).map(|_| (random.next() & random.next() & random.next()) as u32).collect()),
        2 => Some((0..words).map(|_| 0).collect()),
        _ => None,
    }
}

/// Half of their tokens are among the likeliest, since no other would change a draw.
fn random_adjustments(random: &mut Random, logits: &[f32]) -> Adjustments {
    let ranked = ranked(logits, |_| true);
    let mut tokens = |counts: [usize; 3]| -> Vec<u32> {
        let count = counts[random.below(counts.len())];
        (0..count).map(|index| ranked[random.below([12, ranked.len()][index % 2])]).collect()
    };
    let biased = tokens([0, 3, 40]);
    let prompt = tokens([1, 20, 2 * logits.len()]);
    let reply = tokens([0, 9, 300]);

    let penalties = Penalties {
        repetition: [1.0, 1.3, 0.8][random.below(3)],
        presence: [0.0, 1.5, -0.5][random.below(3)],
        frequency: [0.0, 0.2, -0.1][random.below(3)],
    };
    let with_bias = |token| (token, [f32::NEG_INFINITY, -2.0, 0.5, 9.0][random.below(4)]);
    let biases: Vec<_> = biased.into_iter().map(with_bias).collect();
    let mut adjustments = Adjustments::new(penalties, &biases, &prompt);
    for token in reply {
        adjustments.add_to_reply(token);
    }
    adjustments
}
