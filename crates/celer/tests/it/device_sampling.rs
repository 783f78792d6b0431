//! With any settings, a GPU that draws its own tokens gives the reply that the host draws from its logits.

use std::sync::Arc;

use celer::{Constraint, LoadOptions, Logprobs, Model, Result, SamplingOptions, Settings};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::TestRunner;

use crate::{options, prompt, tiny};

/// The most log-probabilities that a device reports. Asking for one more moves the draw to the host.
const DEVICE_LOGPROBS: usize = 20;
const REPLY_TOKENS: usize = 10;
const LOGPROB_TOLERANCE: f32 = 1e-4;

/// Allows a different half of the first 256 tokens after each token.
struct Shifting(u32);

impl Constraint for Shifting {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        Ok(Some([0x0f33_55aa_u32.rotate_left(self.0); 8].into()))
    }

    fn accept(&mut self, token: u32) -> Result<()> {
        self.0 += token;
        Ok(())
    }
}

prop_compose! {
    fn settings()(
        temperature in select(&[0.0, 0.7, 2.0]),
        top_k in select(&[0, 3, 20]),
        top_p in select(&[1.0, 0.8]),
        min_p in select(&[0.0, 0.1]),
        repetition in select(&[1.0, 1.3, 0.5]),
        // A negative penalty makes tokens recur, so that their counts matter.
        presence in select(&[0.0, 1.5, -6.0]),
        frequency in select(&[0.0, 0.9]),
        logit_bias in prop::collection::vec((0..256_u32, select(&[f32::NEG_INFINITY, -1.0, 6.0])), 0..12),
        seed: u64,
    ) -> SamplingOptions {
        let mut sampling = SamplingOptions::default();
        sampling.temperature = temperature;
        sampling.top_k = top_k;
        sampling.top_p = top_p;
        sampling.min_p = min_p;
        sampling.repetition_penalty = repetition;
        sampling.presence_penalty = presence;
        sampling.frequency_penalty = frequency;
        sampling.logit_bias = logit_bias;
        sampling.seed = Some(seed);
        sampling
    }
}

struct Outcome {
    tokens: Vec<u32>,
    logprobs: Vec<Logprobs>,
    pipelined_steps: u64,
}

fn generate(model: &Model, sampling: &SamplingOptions, is_constrained: bool, logprobs: usize) -> Outcome {
    let mut request = model.prompter().tokens(prompt(0, 5));
    request.max_tokens = REPLY_TOKENS;
    request.ignore_eos = true;
    request.sampling = sampling.clone();
    request.logprobs = Some(logprobs);
    if is_constrained {
        request.constraint = Some(Box::new(Shifting(0)));
    }
    let pipelined_before = model.stats().pipelined_steps;
    let pieces = model.generate(request).unwrap().map(Result::unwrap);
    let (tokens, logprobs) = pieces.filter_map(|piece| piece.token.zip(piece.logprobs)).unzip();
    Outcome { tokens, logprobs, pipelined_steps: model.stats().pipelined_steps - pipelined_before }
}

fn are_close(device: &Logprobs, host: &Logprobs) -> bool {
    let is_close = |a: f32, b: f32| (a - b).abs() <= LOGPROB_TOLERANCE;
    is_close(device.chosen, host.chosen)
        && device.top.len() == DEVICE_LOGPROBS
        && device.top.iter().zip(&host.top).all(|(a, b)| a.0 == b.0 && is_close(a.1, b.1))
}

fn check_backend(backend: &str, mut options: LoadOptions) {
    options.backend = Some(backend.into());
    options.context = Some(64);
    let model = Model::load_with(tiny("llama"), options).unwrap();
    let mut runner =
        TestRunner::new(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(24) });
    let outcome = runner.run(&(settings(), any::<bool>()), |(sampling, is_constrained)| {
        let device = generate(&model, &sampling, is_constrained, DEVICE_LOGPROBS);
        let host = generate(&model, &sampling, is_constrained, DEVICE_LOGPROBS + 1);
        // The first token is waited for, so the third step is the first that can overlap another.
        prop_assert_eq!(device.pipelined_steps, REPLY_TOKENS as u64 - 2);
        prop_assert_eq!(host.pipelined_steps, 0);
        prop_assert_eq!(device.tokens.len(), REPLY_TOKENS);
        prop_assert_eq!(device.tokens, host.tokens);
        for (device, host) in device.logprobs.iter().zip(&host.logprobs) {
            prop_assert!(are_close(device, host), "{device:?} is not {host:?}");
        }
        Ok(())
    });
    outcome.unwrap();
}

mod stand_in {
    use super::*;

    #[test]
    #[ignore = "needs x86-64 Linux and a C++ compiler"]
    fn the_device_draws_as_the_host_does() {
        check_backend("rocm", crate::stand_in_options());
    }
}

#[test]
#[ignore = "needs a Vulkan driver"]
fn the_device_draws_as_the_host_does_on_vulkan() {
    check_backend("vulkan", options());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn the_device_draws_as_the_host_does_on_cuda() {
    check_backend("cuda", LoadOptions::new(Settings::from_env()));
}
