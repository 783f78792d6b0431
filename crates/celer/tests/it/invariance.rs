//! On the CPU a row's bytes never depend on widths, threads, neighbours, cache hits or drafts.

use std::sync::{Arc, mpsc};

use celer::{Constraint, LoadOptions, Loader, Model, Piece, Result, Speculation, Usage};

use crate::{logits, options, prompt, tiny};

/// Dense, quantized, windowed, with experts, with each kind of recurrent state, latent, with a short limit, with shared
/// caches, and with each kind of sparse attention.
const KINDS: [&str; 13] = [
    "llama",
    "mlx_qwen2_q4",
    "gemma3_text",
    "mlx_gpt_oss_mxfp4",
    "qwen3_5_text",
    "nemotron_h",
    "lfm2",
    "deepseek_v3",
    "phi3_long",
    "gemma4_text",
    "glm_moe_dsa",
    "deepseek_v4",
    "qwen4_exp",
];

#[test]
fn logits_keep_their_bytes_across_widths_threads_and_neighbours() {
    let tokens = prompt(0, 70);
    let before = prompt(1, 9);
    let after = prompt(2, 50);
    for case in KINDS {
        let engine = |threads| {
            let mut options = options();
            options.threads = Some(threads);
            options.score_width = 128;
            Loader::open(tiny(case), options).unwrap().engine().unwrap()
        };
        let (mut one, mut two) = (engine(1), engine(2));
        let expected = logits(&mut one, &[&tokens], 1);
        assert!(logits(&mut one, &[&tokens], 70) == expected, "{case} at width 70");
        assert!(logits(&mut two, &[&tokens], 3) == expected, "{case} on two threads");
        assert!(logits(&mut two, &[&tokens, &before, &after], 33) == expected, "{case} in a batch");
    }
}

/// Keeps the engine from taking any later request until the sender is dropped.
struct Hold(mpsc::Receiver<()>);

impl Constraint for Hold {
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        _ = self.0.recv();
        Ok(None)
    }

    fn accept(&mut self, _: u32) -> Result<()> {
        Ok(())
    }
}

/// Starts all the prompts before one step, and gives each one's pieces, with their log-probabilities.
fn replies(model: &Model, prompts: &[Vec<u32>]) -> Vec<(Vec<Piece>, Usage)> {
    let (holding, held) = mpsc::channel();
    let mut blocker = model.prompter().tokens(vec![3]);
    blocker.max_tokens = 0;
    blocker.constraint = Some(Box::new(Hold(held)));
    model.generate(blocker).unwrap();
    let start = |prompt: &Vec<u32>| {
        let mut request = model.prompter().tokens(prompt.clone());
        request.max_tokens = 24;
        request.ignore_eos = true;
        request.logprobs = Some(2);
        model.generate(request).unwrap()
    };
    let running: Vec<_> = prompts.iter().map(start).collect();
    drop(holding);
    running
        .into_iter()
        .map(|mut reply| (reply.by_ref().map(Result::unwrap).collect(), reply.usage()))
        .collect()
}

fn load(case: &str, change: impl FnOnce(&mut LoadOptions)) -> Model {
    let mut options = options();
    change(&mut options);
    Model::load_with(tiny(case), options).unwrap()
}

#[test]
fn a_cache_hit_gives_a_cold_runs_reply() {
    let prompts =
        [prompt(0, 90), prompt(0, 90), prompt(0, 64), [prompt(0, 70), prompt(1, 9)].concat(), prompt(0, 20)];
    for case in KINDS {
        let cold = load(case, |options| options.prefix_cache = false);
        let warm = load(case, |_| ());
        let found = replies(&warm, &prompts);
        for ((expected, _), (pieces, _)) in replies(&cold, &prompts).iter().zip(&found) {
            assert_eq!(pieces, expected, "{case}");
        }
        assert_eq!((found[1].1.cached_tokens, found[3].1.cached_tokens), (64, 64), "{case}");
    }
}

#[test]
fn drafting_changes_no_piece() {
    let prompts = [[prompt(0, 9), prompt(0, 9), prompt(0, 4)].concat(), prompt(1, 40)];
    for case in KINDS {
        let expected = replies(&load(case, |_| ()), &prompts);
        // A 3-bit copy of the model gives draft tokens that are rejected. It may be too far from a random model for any
        // to be accepted, so a 6-bit copy gives those.
        let copy = |bits| Speculation::DraftModel {
            model: tiny(case),
            quantize: Some(celer::Quantization::affine(bits).unwrap()),
        };
        for (speculation, must_hit) in [(Speculation::PromptLookup, false), (copy(3), false), (copy(6), true)]
        {
            let model = load(case, |options| options.speculation = Some(speculation));
            for ((pieces, _), (expected, _)) in replies(&model, &prompts).iter().zip(&expected) {
                assert_eq!(pieces, expected, "{case}");
            }
            assert!(!must_hit || model.stats().accepted_tokens > 0, "{case}");
        }
    }
}
