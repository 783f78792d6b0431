//! Which weights are marked for FP8 inputs.

use celer_checkpoint::{BindOptions, Checkpoint, Mode, Quantization};
use celer_core::{Format, Quantized, Weight};
use serde_json::{Value, json};

use crate::sample::{Sample, errors};

fn fp8() -> Option<Quantization> {
    Some(Quantization::new(Mode::Fp8, None, None).unwrap())
}

/// The weights that are marked. Synthetic ones must be the same, in the same formats.
fn marked(sample: &Sample) -> Vec<Weight> {
    let [stored, synthetic] = [false, true].map(|synthetic| {
        let checkpoint = Checkpoint::open(&sample.folder).unwrap();
        let mut module = checkpoint.describe().unwrap();
        let options = BindOptions { synthetic, quantize: sample.options.quantize, ..BindOptions::default() };
        checkpoint.bind(&mut module, &options).unwrap();
        let weights = module.declared().iter().map(|&(param, _)| module.weight(param).unwrap().clone());
        Vec::from_iter(
            weights.filter(|weight| {
                matches!(weight.format, Format::Quantized(Quantized { fp8_inputs: true, .. }))
            }),
        )
    });
    let layout = |weight: &Weight| (weight.rows, weight.cols, weight.format);
    assert_eq!(Vec::from_iter(stored.iter().map(layout)), Vec::from_iter(synthetic.iter().map(layout)));
    stored
}

fn compressed_tensors(input_activations: Value) -> Value {
    let weights = json!({"type": "float", "num_bits": 8, "block_structure": [128, 128]});
    json!({"quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"weights": weights, "input_activations": input_activations}},
    }})
}

#[test]
fn only_a_checkpoint_that_asks_for_fp8_inputs_gets_them() {
    for (case, is_marked) in [("llama_fp8", true), ("mlx_llama_mxfp8", false), ("llama", false)] {
        assert_eq!(!marked(&Sample::of(case)).is_empty(), is_marked, "{case}");
    }
    for (inputs, is_marked) in [
        (json!({"type": "float", "num_bits": 8, "dynamic": true}), true),
        (json!({"type": "int", "num_bits": 8}), false),
        (Value::Null, false),
    ] {
        let sample = Sample::of("llama_fp8");
        sample.set(compressed_tensors(inputs.clone()));
        assert_eq!(!marked(&sample).is_empty(), is_marked, "{inputs}");
    }
}

#[test]
fn asking_for_fp8_keeps_the_values_of_fp8_weights() {
    let mut sample = Sample::of("llama_fp8");
    sample.set(compressed_tensors(Value::Null));
    sample.options.quantize = fp8();
    assert!(!marked(&sample).is_empty());
    sample.gives_the_reference();
}

#[test]
fn quantizing_to_fp8_takes_only_the_layers_projections() {
    for case in ["llama", "qwen3_moe"] {
        let mut sample = Sample::of(case);
        sample.options.quantize = fp8();
        let weights = marked(&sample);
        assert!(
            !weights.is_empty() && weights.iter().all(|weight| weight.name.contains("_proj")),
            "{weights:?}"
        );
        let error = errors(&sample.logits(), &sample.expected())[24];
        assert!(error > 1e-3 && error < 0.15, "{case} has a median error of {error}");
    }
}
