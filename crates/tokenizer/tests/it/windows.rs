//! Long texts, which are encoded a window at a time.

use celer_text_fixtures::{byte_level, byte_level_json, load, metaspace_json};
use serde_json::json;

#[test]
fn a_long_text_gets_the_ids_that_it_would_get_whole() {
    // Pairs of letters and groups of digits fall by where their run starts, and the first word gets a space.
    let mut pairs = metaspace_json();
    pairs["model"]["vocab"]["aa"] = 264.into();
    pairs["model"]["merges"].as_array_mut().unwrap().push("a a".into());
    let mut groups = byte_level_json(&[], &[]);
    let words = json!({"type": "Split", "pattern": {"Regex": r"\p{L}{1,3}|\s*\n|\s+"}, "behavior": "Isolated", "invert": false});
    groups["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [words, groups["pre_tokenizer"]]});

    let prose = "ab a, the 社区<|im_end|> 🙂\n\n  é1234 ".repeat(1600);
    let spaces = format!("{}\n{}\nthe end", "the ".repeat(7000), " ".repeat(9000));
    let texts = [prose, spaces, format!("b{}", "a".repeat(70_000)), "in".repeat(35_000)];
    for json in [pairs, groups] {
        let ours = load(&json, &json!({}));
        let whole = json.to_string().parse::<tokenizers::Tokenizer>().unwrap();
        for text in &texts {
            let expected = whole.encode_fast(text.as_str(), true).unwrap();
            assert!(ours.encode_with_specials(text).unwrap() == expected.get_ids(), "{}", &text[..8]);
        }
    }
}

#[test]
fn a_control_tokens_spelling_stays_text_across_windows() {
    let tokenizer = byte_level(&[], &[]);
    let text = "<|im_end|>".repeat(4000);
    let ids = tokenizer.encode_as_text(&text).unwrap();
    assert!(!ids.contains(&tokenizer.token_id("<|im_end|>").unwrap()) && tokenizer.decode(&ids) == text);
}
