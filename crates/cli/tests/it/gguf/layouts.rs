//! Other ways in which llama.cpp's tools lay out the same model.

use celer_gguf_fixtures::{GgufFile, Tensor};

use super::{ASK, MODEL, assert_close, converted, logits, reply};
use crate::fixture::Place;

/// Writes the file in three parts, the first of which has no tensors.
fn write_split(place: &Place, file: &GgufFile) {
    let (first, second) = file.tensors.split_at(file.tensors.len() / 2);
    for (index, tensors) in [&[], first, second].into_iter().enumerate() {
        let mut part = GgufFile {
            tensors: tensors.to_vec(),
            ..if index == 0 { file.clone() } else { GgufFile::default() }
        };
        part.set("split.no", index).set("split.count", 3).set("split.tensors.count", file.tensors.len());
        place.write(&format!("tiny-0000{}-of-00003.gguf", index + 1), part.to_bytes());
    }
}

#[test]
fn any_part_of_a_split_file_stands_for_the_whole() {
    let (place, file) = converted("tiny/llama");
    write_split(&place, &file);
    for part in ["tiny-00001-of-00003.gguf", "tiny-00003-of-00003.gguf"] {
        assert_eq!(reply(&place, &format!("-m {part}")), reply(&place, "-m model"));
    }
    std::fs::remove_file(place.path("tiny-00002-of-00003.gguf")).unwrap();
    place.run("inspect -m tiny-00001-of-00003.gguf").fails(1, &["tiny-00002-of-00003.gguf is missing"]);
}

#[test]
fn fused_projections_are_cut_apart() {
    for case in ["tiny/llama", "tiny/qwen2", "tiny/gemma3_text"] {
        let (place, mut file) = converted(case);
        for (layer, leaf) in (0..4).flat_map(|layer| [(layer, "weight"), (layer, "bias")]) {
            let name = |module: &str| format!("blk.{layer}.attn_{module}.{leaf}");
            let parts =
                Vec::from_iter(["q", "k", "v"].into_iter().filter_map(|part| file.take_tensor(&name(part))));
            file.tensors.extend((!parts.is_empty()).then(|| Tensor::stacked(&name("qkv"), &parts)));
        }
        place.write("fused.gguf", file.to_bytes());
        assert_close(&logits(&place, "fused.gguf"), &logits(&place, MODEL), case);
    }
}

#[test]
fn an_older_qwen3_5_has_its_projections_apart() {
    let (place, mut file) = converted("tiny/qwen3_5_text");
    for (joined, rows, names) in
        [("attn_qkv_gate", 192, ["attn_qkv", "attn_gate"]), ("ssm_beta_alpha", 4, ["ssm_beta", "ssm_alpha"])]
    {
        let mut first = file.take_tensor(&format!("blk.0.{joined}.weight")).unwrap();
        let second = first.split_off(rows);
        let named = |(tensor, name)| Tensor { name: format!("blk.0.{name}.weight"), ..tensor };
        file.tensors.extend([first, second].into_iter().zip(names).map(named));
    }
    // Ollama's differ in these two ways too.
    file.respell("ssm_dt.bias", "ssm_dt").set("qwen35.attention.head_count_kv", [0, 2]);
    place.write("older.gguf", file.to_bytes());
    assert_close(&logits(&place, "older.gguf"), &logits(&place, MODEL), "the older layout");
}

#[test]
fn a_vision_tower_is_found_beside_its_model_or_named() {
    let (place, _) = converted("vision/idefics3");
    place.copy("../vision/pictures", "pictures");
    let [own, other] =
        ["idefics3", "gemma3"].map(|case| GgufFile::of_case(&format!("vision/{case}"), "mmproj.gguf"));
    place.write("elsewhere/tower.gguf", own.to_bytes());
    place.write("mmproj-a.gguf", other.to_bytes());
    let look = |model: &str| format!("-m {model} --image pictures/wide.png");
    let expected = reply(&place, &look("model"));

    place.run(&format!("{ASK} {}", look(MODEL))).fails(1, &["--mmproj"]);
    place.run(&format!("{ASK} {} --mmproj mmproj-a.gguf", look(MODEL))).fails(1, &["made for another model"]);
    place
        .run(&format!("{ASK} {} --mmproj mmproj-a.gguf", look("model")))
        .fails(1, &["goes with a GGUF model"]);
    place.run("inspect -m mmproj-a.gguf").fails(1, &["only a vision tower"]);
    assert_eq!(reply(&place, &format!("{} --mmproj elsewhere/tower.gguf", look(MODEL))), expected);
    place.write("mmproj-b.gguf", own.to_bytes());
    assert_eq!(reply(&place, &look(MODEL)), expected);
}
