//! Models in GGUF files.

mod commands;
mod families;
mod layouts;
mod ollama;
mod refusals;
mod tokenizers;

use celer_cli::formats::Logits;
use celer_gguf_fixtures::GgufFile;
use serde_json::Value;

use crate::fixture::Place;

const MODEL: &str = "model.gguf";
/// Greedy replies would show little, since a random model with tied embeddings repeats its last token.
const ASK: &str = "generate -p Look -n 12 --temp 2 --seed 1 --ignore-eos --json --precision f32";

/// A place with a reference checkpoint in `model` and its conversion in [`MODEL`], and that file.
fn converted(case: &str) -> (Place, GgufFile) {
    let (place, file) = (Place::with(&format!("../{case}")), GgufFile::of_case(case, MODEL));
    place.write(MODEL, file.to_bytes());
    (place, file)
}

/// The prompt's ids and the reply's.
fn reply(place: &Place, flags: &str) -> [Value; 2] {
    let reply = place.run(&format!("{ASK} {flags}")).json();
    [reply["prompt_ids"].clone(), reply["ids"].clone()]
}

fn logits(place: &Place, model: &str) -> Vec<f32> {
    let ids = Vec::from_iter((0..24).map(|place| (place * 37 % 250).to_string())).join(",");
    place.run(&format!("logit-trace -m {model} --ids {ids} --precision f32 --dump logits")).ok();
    Logits::read(&place.path("logits")).unwrap().rows.concat()
}

/// The length of the difference, as a share of the expected length.
fn error_of(ours: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(ours.len(), expected.len());
    let difference: f32 = ours.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (difference / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

/// Within the tolerance for f32.
#[track_caller]
fn assert_close(ours: &[f32], expected: &[f32], what: &str) {
    let error = error_of(ours, expected);
    assert!(error < 1e-4, "{what} has an error of {error}");
}
