//! What llama.cpp's converter makes of each family.

use celer_gguf_fixtures::{GgufFile, Tensor, cases, unpack};

use super::{MODEL, assert_close, error_of, logits};
use crate::fixture::Place;

fn every_conversion_gives_its_reference_results(precision: &str) {
    let place = Place::with("llama");
    cases().iter().for_each(|case| _ = unpack(case, &place.path("oracle")));
    let report =
        place.run(&format!("doctor --oracle oracle --filter oracle --quick --precision {precision}")).ok();
    assert_eq!(report.matches("ok      oracle/").count(), cases().len(), "{report}");
}

#[test]
fn every_conversion_gives_its_reference_results_in_f32() {
    every_conversion_gives_its_reference_results("f32");
}

#[test]
fn every_conversion_gives_its_reference_results_on_the_fast_path() {
    every_conversion_gives_its_reference_results("fast");
}

/// A mix gives neighbours different types, even where the family has them as one matrix.
#[test]
fn a_mix_of_types_gives_the_logits_of_its_values() {
    let place = Place::with("llama");
    for case in cases().iter().filter(|case| case.starts_with("tiny/")) {
        let mut mixed = GgufFile::of_case(case, MODEL);
        let mut dense = mixed.clone();
        let types = [Tensor::Q8_0, Tensor::Q4_0].into_iter().cycle();
        for ((tensor, twin), kind) in mixed.tensors.iter_mut().zip(&mut dense.tensors).zip(types) {
            if let Some(both) = tensor.quantized(kind) {
                [*tensor, *twin] = both;
            }
        }
        assert!(mixed.tensors.iter().any(|tensor| tensor.type_number == Tensor::Q4_0), "{case}");
        place.write("mixed.gguf", mixed.to_bytes());
        place.write("dense.gguf", dense.to_bytes());
        assert_close(&logits(&place, "mixed.gguf"), &logits(&place, "dense.gguf"), case);
    }
}

/// A quantized copy is a folder, with a config and a tokenizer that transformers would read.
#[test]
fn every_conversion_can_be_quantized() {
    let place = Place::with("llama");
    for case in cases() {
        unpack(&case, &place.path("oracle"));
        let (model, copy) = (format!("oracle/{case}/{MODEL}"), case.replace('/', "-"));
        place.run(&format!("quantize -m {model} -o {copy} --bits 8")).ok();
        if case.starts_with("pooled/") {
            place.run(&format!("inspect -m {copy} --plan")).ok();
        } else {
            // The copy has bf16 scales for the matrices that the file has in f32, so the two are not quite the same.
            let error = error_of(&logits(&place, &copy), &logits(&place, &format!("{model} --quantize 8")));
            assert!(error < 0.04, "{case} has an error of {error}");
        }
    }
}
