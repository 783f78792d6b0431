//! Tokenizers that are rebuilt from a file's metadata.

use celer::Tokenizer;
use celer_gguf_fixtures::{GgufFile, stored};
use serde_json::{Value, json};

use super::{MODEL, converted};
use crate::fixture::Place;

fn reference() -> (Vec<String>, Vec<Value>) {
    let mut file: Value = serde_json::from_slice(&std::fs::read(stored("token_ids.json")).unwrap()).unwrap();
    (
        serde_json::from_value(file["texts"].take()).unwrap(),
        serde_json::from_value(file["cases"].take()).unwrap(),
    )
}

fn load(place: &Place, file: &GgufFile) -> Tokenizer {
    place.write(MODEL, file.to_bytes());
    Tokenizer::load(place.path(MODEL)).unwrap()
}

#[test]
fn every_kind_and_every_pre_tokenizer_gives_the_ids_of_llama_cpp() {
    let (place, (texts, cases)) = (Place::with("llama"), reference());
    for case in cases {
        let mut file = GgufFile::read(&stored(case["file"].as_str().unwrap()));
        for pre in case["pre"].as_array().unwrap() {
            let tokenizer = load(&place, file.set("tokenizer.ggml.pre", pre.clone()));
            for (text, expected) in texts.iter().zip(case["ids"].as_array().unwrap()) {
                let mut ids = tokenizer.encode(text).unwrap();
                let (framed, _) = tokenizer.frame().unwrap().around(&[&ids]);
                assert_eq!(json!(framed), *expected, "{pre} of {} on {text:?}", case["file"]);
                ids.retain(|&id| !tokenizer.is_special(id));
                assert!(text.contains("<s>") || tokenizer.decode(&ids) == *text, "{pre} on {text:?}");
            }
        }
    }
}

#[test]
fn a_conversion_gives_the_ids_of_its_original() {
    let (mut texts, _) = reference();
    texts.extend(["<|im_end|> [SEP] the WHEEL </s>Turns", "", "\u{0}\u{200b}İ ﬁ\u{a0}"].map(String::from));
    for case in ["tiny/llama", "pooled/nomic_bert", "pooled/xlm_roberta", "pooled/qwen3_embedding"] {
        let (place, _) = converted(case);
        let [ours, theirs] = [MODEL, "model"].map(|model| Tokenizer::load(place.path(model)).unwrap());
        for text in &texts {
            for encode in [Tokenizer::encode_with_specials, Tokenizer::encode_as_text] {
                assert_eq!(
                    encode(&ours, text).unwrap(),
                    encode(&theirs, text).unwrap(),
                    "{case} on {text:?}"
                );
            }
        }
    }
}

#[test]
fn the_settings_of_a_byte_level_tokenizer_apply() {
    let (place, mut file) = (Place::with("llama"), GgufFile::read(&stored("gpt2.gguf")));
    for (key, item) in [("tokens", json!("unmerged")), ("token_type", json!(1))] {
        file.keys[&format!("tokenizer.ggml.{key}")].as_array_mut().unwrap().push(item);
    }
    let plain = load(&place, &file);
    assert!(plain.encode("unmerged").unwrap().len() > 1);
    assert_ne!(plain.encode("e\u{301}").unwrap(), plain.encode("é").unwrap());

    file.set("tokenizer.ggml.pre", "llama-bpe").set("tokenizer.ggml.add_bos_token", false);
    let changed = load(&place, file.set("tokenizer.ggml.normalizer.nfc", true));
    assert_eq!(changed.encode_with_specials("unmerged").unwrap(), [changed.token_id("unmerged").unwrap()]);
    assert_eq!(changed.encode("e\u{301}").unwrap(), changed.encode("é").unwrap());
}

#[test]
fn granite_does_not_split_digits_off_as_its_stated_pre_tokenizer_would() {
    let (place, mut file) = (Place::with("llama"), GgufFile::read(&stored("gpt2.gguf")));
    let ids = |file: &GgufFile| load(&place, file).encode("a  1234567").unwrap();
    let (plain, stated) = (ids(&file), ids(file.set("tokenizer.ggml.pre", "refact")));
    assert_ne!(stated, plain);
    assert_eq!(ids(file.set("general.architecture", "granitemoe")), plain);
}
