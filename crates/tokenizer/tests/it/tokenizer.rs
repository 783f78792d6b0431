//! Encoding, streaming decoding and stop strings.

use celer_text_fixtures::{
    assert_fails, byte_level, byte_level_json, folder, load, metaspace, metaspace_json, path, read_json,
};
use celer_tokenizer::{Detokenizer, StopStrings, Tokenizer};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_json::json;

#[test]
fn only_a_raw_prompt_gets_a_bos_and_never_two() {
    let tokenizer = metaspace();
    assert_eq!(tokenizer.bos(), Some(1));
    assert_eq!(tokenizer.encode("ab").unwrap(), [7]);
    assert_eq!(tokenizer.encode("<s> ab").unwrap(), [1, 7]);
    assert_eq!(tokenizer.encode_with_specials("ab").unwrap(), [1, 7]);
    assert_eq!(tokenizer.encode_with_specials("<s> ab").unwrap(), [1, 7]);
    assert_eq!(byte_level(&[], &[]).encode_with_specials("<|im_end|><|im_end|>").unwrap(), [2, 2]);
}

#[test]
fn saved_truncation_and_padding_are_ignored() {
    let mut json = metaspace_json();
    json["truncation"] =
        json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    json["padding"] = json!({"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": null,
                             "pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"});
    assert_eq!(load(&json, &json!({})).encode("ab ab ab ab").unwrap(), [7; 4]);
}

#[test]
fn end_tokens_include_the_turn_ender() {
    let ends = |special: &[&str]| {
        let tokenizer = load(&byte_level_json(special, &[]), &json!({"eos_token": {"content": "<eos>"}}));
        let spell = |&id: &u32| String::from_utf8_lossy(tokenizer.token_bytes(id)).into_owned();
        tokenizer.end_tokens().iter().map(spell).collect::<Vec<_>>()
    };
    assert_eq!(
        ends(&["<eos>", "<start_of_turn>", "<end_of_turn>"]),
        ["<|im_end|>", "<eos>", "<end_of_turn>"]
    );
    assert_eq!(ends(&["<|end|>"]), ["<|im_end|>", "<|end|>"]);
    assert_eq!(ends(&["<|end|>", "<|channel|>", "<|call|>"]), ["<|im_end|>", "<|call|>"]);
}

#[test]
fn tokens_that_only_the_config_lists_keep_their_ids() {
    let listed = json!({"264": {"content": "<a>", "special": true}, "267": {"content": "<b>"}});
    let tokenizer = load(&metaspace_json(), &json!({"added_tokens_decoder": listed}));
    assert_eq!(tokenizer.encode("<a><b>").unwrap(), [264, 267]);
    assert_eq!(tokenizer.decode(&[264, 265, 267]), "<b>");
}

#[test]
fn a_sentencepiece_model_gives_the_ids_of_transformers() {
    let data = path("crates/tokenizer/tests/data");
    let reference = read_json(&data.join("sentencepiece.json"));
    for case in reference["cases"].as_array().unwrap() {
        let dir = folder(&[]);
        std::fs::copy(data.join(case["model"].as_str().unwrap()), dir.path().join("tokenizer.model"))
            .unwrap();
        for (name, content) in case["files"].as_object().unwrap() {
            std::fs::write(dir.path().join(name), content.to_string()).unwrap();
        }
        let tokenizer = Tokenizer::load(&dir).unwrap();
        for (index, text) in reference["texts"].as_array().unwrap().iter().enumerate() {
            let ids = tokenizer.encode_with_specials(text.as_str().unwrap()).unwrap();
            let mut expected: Vec<u32> = serde_json::from_value(case["ids"][index].clone()).unwrap();
            // The one difference, on purpose: transformers doubles a BOS that the text spells.
            if expected.starts_with(&[1, 1]) {
                expected.remove(0);
            }
            assert_eq!(ids, expected, "{text} with {}", case["files"]);
            assert_eq!(tokenizer.decode(&ids), case["decoded"][index], "{text} with {}", case["files"]);
        }
    }
}

#[test]
fn a_damaged_sentencepiece_model_never_panics() {
    let dir = folder(&[("tokenizer.model", "IQ== 0\nIg== 1\n")]);
    assert_fails(Tokenizer::load(&dir), "not a SentencePiece model");
    let bytes = include_bytes!("../data/unigram.model");
    // One more piece, of 600 bytes: each of the two lengths is a varint.
    let long = [&bytes[..], &[0x0A, 0xDB, 0x04, 0x0A, 0xD8, 0x04], &[b'a'; 600]].concat();
    std::fs::write(dir.path().join("tokenizer.model"), long).unwrap();
    assert_fails(Tokenizer::load(&dir), "over the limit of 512 bytes");
    for at in (0..bytes.len()).step_by(7) {
        std::fs::write(dir.path().join("tokenizer.model"), &bytes[..at]).unwrap();
        assert_fails(Tokenizer::load(&dir), "tokenizer.model");
    }
}

#[test]
fn a_damaged_character_map_is_an_error() {
    let dir = folder(&[]);
    let bytes = include_bytes!("../data/unigram.model");
    let root = bytes.windows(4).position(|size| size == 1024_u32.to_le_bytes()).unwrap() + 4;
    let mut damaged = bytes.to_vec();
    damaged[root + 3] = 0x7F;
    std::fs::write(dir.path().join("tokenizer.model"), damaged).unwrap();
    assert_fails(Tokenizer::load(&dir), "character map");

    // In base 64, a trie with no units, and then one that is cut short.
    for map in ["AAAAAA==", "BAAAAA=="] {
        let mut file = metaspace_json();
        file["normalizer"] = json!({"type": "Precompiled", "precompiled_charsmap": map});
        let tokenizer = Tokenizer::load(folder(&[("tokenizer.json", &file.to_string())]));
        assert_fails(tokenizer.and_then(|tokenizer| tokenizer.encode("a")), "is damaged");
    }
}

#[test]
fn damaged_tokenizers_are_refused_by_name() {
    let mut huge = metaspace_json();
    huge["model"]["vocab"]["z"] = json!(4_000_000_000_u32);
    let mut speech = metaspace_json();
    speech["decoder"] =
        json!({"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": true});
    let mut doubling = metaspace_json();
    let double = json!({"type": "Replace", "pattern": {"String": "a"}, "content": "aa"});
    doubling["decoder"]["decoders"] = vec![double; 60].into();
    for (content, expected) in [
        (&*doubling.to_string(), "lengthens tokens"),
        ("{\"model\": ", "tokenizer.json"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (&huge.to_string(), "token ids"),
        (&speech.to_string(), "CTC"),
    ] {
        assert_fails(Tokenizer::load(folder(&[("tokenizer.json", content)])), expected);
    }
    assert_fails(Tokenizer::load(folder(&[])), "has no tokenizer.json");

    let spread: serde_json::Map<_, _> = (1..9999).map(|n| (format!("<{n}>"), json!(n * 9999))).collect();
    let files = [metaspace_json(), spread.into()].map(|content| content.to_string());
    let dir = folder(&[("tokenizer.json", &files[0]), ("added_tokens.json", &files[1])]);
    assert_fails(Tokenizer::load(dir), "far past the vocabulary");
}

#[test]
fn a_character_split_across_tokens_arrives_whole() {
    for tokenizer in [byte_level(&[], &[]), metaspace()] {
        let mut stream = Detokenizer::new(&tokenizer);
        let pieces = tokenizer.encode("社ď😀").unwrap().into_iter().map(|id| stream.push(id));
        assert_eq!(pieces.filter(|piece| !piece.is_empty()).collect::<Vec<_>>(), ["社", "ď", "😀"]);
    }
}

#[test]
fn the_first_space_is_kept_only_when_continuing() {
    let tokenizer = metaspace();
    let text = |mut stream: Detokenizer| [1, 7, 6, 2, 9999].map(|id| stream.push(id)).concat();
    assert_eq!(text(Detokenizer::new(&tokenizer)), "ab a");
    assert_eq!(text(Detokenizer::new(&tokenizer).continuing()), " ab a");
    assert_eq!(text(Detokenizer::new(&tokenizer).keep_special()), "<s> ab a</s>");
}

#[test]
fn any_tokens_decode_as_the_library_decodes_them() {
    let json = byte_level_json(&["<｜a▁b｜>"], &["<think>"]);
    let ours = load(&json, &json!({}));
    let library = json.to_string().parse::<tokenizers::Tokenizer>().unwrap();
    proptest!(|(ids in vec(0..325_u32, 0..40))| {
        prop_assert_eq!(ours.decode(&ids), library.decode(&ids, true).unwrap());
    });
}

#[test]
fn any_text_survives_a_round_trip() {
    let tokenizers = [byte_level(&[], &[]), metaspace()];
    proptest!(|(text in "[^ ▁][^▁]{0,30}")| for tokenizer in &tokenizers {
        prop_assert_eq!(&tokenizer.decode(&tokenizer.encode(&text).unwrap()), &text);
    });
}

#[test]
fn a_stop_string_is_withheld_across_pieces() {
    let mut stops = StopStrings::new(["DEFGHIJ", ""]);
    assert_eq!(
        ["ABCD", "EFx", "DEFG", "HIJK", "L"].map(|piece| stops.push(piece)),
        ["ABC", "DEFx", "", "", ""]
    );
    assert_eq!((stops.finish().as_str(), stops.matched()), ("", Some("DEFGHIJ")));

    let mut stops = StopStrings::new(["é!"]);
    assert_eq!([stops.push("café"), stops.finish()], ["caf", "é"]);
    assert_eq!(stops.matched(), None);
}

proptest! {
    #[test]
    fn stop_strings_cut_the_same_for_any_split(pieces in vec("[abé]{0,4}", 0..8), stops in vec("[abé]{1,4}", 0..4)) {
        let text = pieces.concat();
        let mut prefixes = (0..=text.len()).filter_map(|end| text.get(..end));
        let cut = prefixes.find_map(|head| stops.iter().filter_map(|stop| head.strip_suffix(stop)).min());

        let mut stream = StopStrings::new(&stops);
        let shown: String = pieces.iter().map(|piece| stream.push(piece)).collect();
        prop_assert_eq!(shown + &stream.finish(), cut.unwrap_or(&text));
        prop_assert_eq!(stream.matched().is_some(), cut.is_some());
    }
}
