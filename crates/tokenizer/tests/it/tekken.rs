//! Mistral's `tekken.json`, against what mistral-common does with it.

use celer_text_fixtures::tekken::{self, recordings};
use celer_text_fixtures::{assert_fails, metaspace_json};
use celer_tokenizer::tekken::Settings;
use celer_tokenizer::{Detokenizer, Tokenizer};
use serde_json::{Value, json};

#[test]
fn every_version_gives_the_ids_of_mistral_common() {
    for recording in recordings() {
        let tokenizer = Tokenizer::load(tekken::folder(&recording.file)).unwrap();
        assert_eq!(tokenizer.vocab_size(), recording.vocab_size);
        assert_eq!((tokenizer.bos(), tokenizer.end_tokens()), (Some(1), &[2][..]));
        for (id, spelling) in (0..).zip(&recording.special_tokens) {
            assert_eq!(tokenizer.encode(spelling).unwrap(), [id]);
            assert_eq!(tokenizer.token_bytes(id), spelling.as_bytes());
            assert!(tokenizer.is_special(id));
        }
        for (text, ids) in &recording.texts {
            assert_eq!(tokenizer.encode_with_specials(text).unwrap(), *ids, "{text:?}");
            assert_eq!(tokenizer.decode(ids), *text);
        }
    }
}

#[test]
fn bytes_follow_the_special_tokens_and_are_streamed_as_whole_characters() {
    let tokenizer = Tokenizer::load(tekken::folder(&tekken::file(13))).unwrap();
    let id_of = |byte: u8| 32 + u32::from(byte);
    for byte in 0..=u8::MAX {
        assert_eq!(tokenizer.token_bytes(id_of(byte)), [byte]);
    }
    let mut stream = Detokenizer::new(&tokenizer);
    assert_eq!(Vec::from_iter(" 社".bytes().map(|byte| stream.push(id_of(byte)))), [" ", "", "", "社"]);
}

#[test]
fn other_files_in_the_folder_have_the_last_word() {
    let dir = tekken::folder(&tekken::file(13));
    std::fs::write(dir.path().join("tokenizer_config.json"), r#"{"add_bos_token": false}"#).unwrap();
    assert_eq!(Tokenizer::load(&dir).unwrap().encode_with_specials("[INST]").unwrap(), [3]);

    std::fs::write(dir.path().join("tokenizer.json"), metaspace_json().to_string()).unwrap();
    assert_eq!(Tokenizer::load(&dir).unwrap().encode("ab").unwrap(), [7]);
    assert!(Settings::load(dir.path()).unwrap().is_none());
}

#[test]
fn a_damaged_file_is_refused_with_the_reason() {
    let intact = tekken::file(13);
    for (place, value, reason) in [
        ("/config", json!({}), "missing field `pattern`"),
        ("/config/version", json!("latest"), "its version is \"latest\""),
        ("/config/pattern", json!("("), "its pattern is not a regular expression"),
        ("/config/default_vocab_size", json!(3), "default_vocab_size is 3, but it needs at least 288"),
        ("/config/default_vocab_size", json!(u64::MAX), "and has 400"),
        ("/config/default_num_special_tokens", json!(3), "must be from 24 to"),
        ("/config/default_num_special_tokens", json!(u64::MAX), "must be from 24 to"),
        ("/special_tokens", Value::Null, "no special_tokens, which version 13 must list"),
        ("/special_tokens/1/token_str", json!("<bos>"), "it has no <s>"),
        ("/special_tokens/4/token_str", json!("[INST]"), "its token 4 repeats an earlier one"),
        ("/special_tokens/4/token_str", json!(""), "its token 4 is empty"),
        ("/special_tokens/4/rank", json!(9), "special_tokens[4] has the rank 9"),
        ("/vocab/0/token_bytes", json!("YQ=="), "vocab[0] is damaged: it must be the single byte 0"),
        ("/vocab/300/rank", json!(7), "vocab[300] is damaged: it has the rank 7"),
        ("/vocab/300/token_bytes", json!("?"), "not base64"),
        ("/vocab/300/token_bytes", json!(""), "must have 1 to 512 bytes"),
        ("/vocab/300/token_bytes", json!("YWFh".repeat(200)), "must have 1 to 512 bytes"),
        ("/vocab/300/token_bytes", json!("YQ=="), "its token 332 repeats an earlier one"),
    ] {
        let mut file = intact.clone();
        *file.pointer_mut(place).unwrap() = value;
        assert_fails(Tokenizer::load(tekken::folder(&file)), reason);
    }
    let cut = celer_text_fixtures::folder(&[("tekken.json", &intact.to_string()[..1000])]);
    assert_fails(Tokenizer::load(&cut), "tekken.json: it is cut short or not a Tekken file: EOF");
    assert_fails(Settings::load(cut.path()), "tekken.json: it is cut short or not a Tekken file: EOF");
}
