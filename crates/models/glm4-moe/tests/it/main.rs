//! Holds this family against its reference logits.

use celer::{LoadOptions, Loader, Precision, Result, Settings};
use safetensors::SafeTensors;

const CASE: &str = "../../../testdata/oracle/tiny/glm4_moe";

#[test]
fn logits_match_the_reference() -> Result<()> {
    let file = std::fs::read(format!("{CASE}/expected.safetensors"))?;
    let file = SafeTensors::deserialize(&file)?;
    let words = |name| file.tensor(name).map(|tensor| tensor.data().as_chunks::<4>().0.iter().copied());
    let tokens: Vec<_> = words("tokens")?.map(u32::from_le_bytes).collect();
    let expected: Vec<_> = words("logits")?.map(f32::from_le_bytes).collect();

    let mut options = LoadOptions::new(Settings::default());
    (options.backend, options.precision) = (Some("cpu".into()), Precision::F32);
    options.score_width = tokens.len();
    Loader::open(CASE, options)?.engine()?.score(&[&tokens], tokens.len(), |_, position, logits| {
        let expected = &expected[position * logits.len()..][..logits.len()];
        let distance: f32 = logits.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        let error = (distance / expected.iter().map(|b| b * b).sum::<f32>()).sqrt();
        assert!(error <= 1e-4, "the error at position {position} is {error}");
        Ok(())
    })
}
