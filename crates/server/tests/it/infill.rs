//! Fill-in-the-middle, on each of the routes that have it.

use std::fs;

use celer::Tokenizer;
use serde_json::{Value, json};

use crate::client::with;
use crate::fixture::*;
use crate::script::{CONTEXT, Script};

const QWEN: [&str; 4] = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"];

/// A scripted model whose last tokens are these. As in Qwen's tokenizers, they are not marked as special.
fn with_tokens(spellings: &[&str]) -> (Running, Script) {
    let mut file: Value = serde_json::from_slice(&fs::read(tiny("llama/tokenizer.json")).unwrap()).unwrap();
    let first = file["model"]["vocab"].as_object().unwrap().len() - spellings.len();
    file["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64() < Some(first as u64));
    let merges = file["model"]["merges"].as_array_mut().unwrap();
    merges.truncate(merges.len() - spellings.len());
    for (id, spelling) in (first..).zip(spellings) {
        let token = with(&file["added_tokens"][0], json!({"id": id, "content": spelling, "special": false}));
        file["added_tokens"].as_array_mut().unwrap().push(token);
    }
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("tokenizer.json"), file.to_string()).unwrap();
    let script = Script::with_tokenizer(Tokenizer::load(folder.path()).unwrap());
    (Running::start(script.model(1), |options| options.parallel = 1), script)
}

fn gap(prefix: &str, suffix: &str) -> Value {
    json!({"input_prefix": prefix, "input_suffix": suffix})
}

#[test]
fn every_route_gives_the_same_prompt_and_stops_at_the_end_of_the_gap() {
    let (server, script) = with_tokens(&QWEN);
    let (prefix, suffix) = ("say('<|fim_middle|>", "<|im_end|>')");
    let beside_prompt = json!({"prompt": prefix, "suffix": suffix, "stream": false});
    for (path, body, text) in [
        (COMPLETIONS, &beside_prompt, "/choices/0/text"),
        ("/api/generate", &beside_prompt, "/response"),
        ("/infill", &gap(prefix, suffix), "/content"),
    ] {
        script.say(" x<|file_sep|>other");
        assert_eq!(server.post(path, body).pointer(text).unwrap(), " x", "{path}");
        let (ids, prompt) = script.heard();
        assert_eq!(prompt, format!("<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>"));
        // What the file spells is only text.
        assert_eq!(Vec::from_iter(ids.into_iter().filter(|id| !(3..316).contains(id))), [316, 317, 318]);
    }
    assert!(
        server.post("/api/show", &json!({"model": "any"}))["capabilities"].to_string().contains("insert")
    );
}

#[test]
fn mistrals_models_read_the_suffix_first() {
    let (server, script) = with_tokens(&["[PREFIX]", "[MIDDLE]", "[SUFFIX]"]);
    server.post("/infill", &gap("before", "after"));
    assert_eq!(script.heard().1, "[SUFFIX]after[PREFIX]before");
}

#[test]
fn a_plugins_request_keeps_its_newest_snippets_and_its_indentation() {
    let (server, script) = with_tokens(&QWEN);
    let snippets =
        json!([{"filename": "old.py", "text": "§".repeat(CONTEXT)}, {"filename": "new.py", "text": "b = 2"}]);
    let more = json!({
        "input_extra": snippets, "prompt": "    return", "n_indent": 4, "n_predict": 64, "t_max_prompt_ms": 500,
        "t_max_predict_ms": 250, "samplers": ["top_k", "top_p", "infill"], "response_fields": ["content"],
    });
    script.say(" (\n\n    b)\nprint(1)");
    assert_eq!(
        server.post("/infill", &with(&gap("def f():\n", "\n"), more)),
        json!({"content": " (\n\n    b)\n"})
    );
    let prompt = "<|file_sep|>new.py\nb = 2\n<|file_sep|>\n<|fim_prefix|>def f():\n    return<|fim_suffix|>\n<|fim_middle|>";
    assert_eq!(script.heard().1, prompt);

    let refusal = server.call("/infill", &gap(&"§".repeat(CONTEXT), "")).answer().json(400);
    assert_eq!(refusal["error"]["type"], "exceed_context_size_error");
    let refusal = Running::tiny().call("/infill", &gap("a", "b")).answer().json(400);
    assert!(refusal.to_string().contains("no fill-in-the-middle tokens"));
}
