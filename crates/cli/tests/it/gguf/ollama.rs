//! Models in Ollama's store, and the ways in which its own converter differs.

use celer_gguf_fixtures::GgufFile;
use serde_json::json;

use super::{ASK, MODEL, assert_close, converted, logits, reply};
use crate::fixture::{Place, Run};

/// Adds a model with these layers. A digest need only be unique.
fn add(place: &Place, manifest: &str, layers: &[(&str, Vec<u8>)]) {
    let entries = layers.iter().map(|(kind, content)| {
        let hex = format!("{:064x}", content.len());
        place.write(&format!("store/blobs/sha256-{hex}"), content);
        json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hex}")})
    });
    let layers = Vec::from_iter(entries);
    place.write(&format!("store/manifests/ollama.example/{manifest}"), json!({"layers": layers}).to_string());
}

fn run(place: &Place, args: &str) -> Run {
    Run::of(place.command(args).env("OLLAMA_MODELS", place.path("store")))
}

#[test]
fn a_model_runs_by_its_name_with_its_parameters_and_its_tower() {
    let (place, file) = converted("vision/idefics3");
    place.copy("../vision/pictures", "pictures");
    let tower = GgufFile::of_case("vision/idefics3", "mmproj.gguf").to_bytes();
    let parameters = json!({"temperature": 2, "stop": ["User:"]}).to_string().into();
    add(
        &place,
        "library/tiny/latest",
        &[("model", file.to_bytes()), ("projector", tower), ("params", parameters)],
    );
    let [_, expected] = reply(&place, "-m model --image pictures/wide.png");
    let ask = ASK.replace("--temp 2", "--image pictures/wide.png");
    assert_eq!(run(&place, &format!("{ask} -m ollama:tiny")).json()["ids"], expected);
    assert!(run(&place, "list").ok().starts_with("ollama:tiny:latest  "));
}

#[test]
fn a_go_template_is_not_taken_for_jinja() {
    let (place, mut file) = converted("tiny/llama");
    file.keys.remove("tokenizer.chat_template");
    add(&place, "owner/tiny/small", &[("model", file.to_bytes()), ("template", "{{ .Prompt }}".into())]);
    let ask = format!("{ASK} -m ollama:owner/tiny:small");
    run(&place, &ask).fails(1, &["--chat-template FILE"]);
    let with_template = run(&place, &format!("{ask} --chat-template model/chat_template.jinja")).json();
    assert_eq!(with_template["ids"], reply(&place, "-m model")[1]);
}

#[test]
fn its_gpt_oss_has_other_names_and_no_scaling_type() {
    let (place, mut file) = converted("tiny/gpt_oss_mxfp4");
    file.keys.remove("gpt-oss.rope.scaling.type").unwrap();
    file.set("general.architecture", "gptoss").set("tokenizer.ggml.pre", "default");
    for (from, to) in [
        ("gpt-oss.", "gptoss."),
        ("attn_output", "attn_out"),
        ("post_attention_norm", "ffn_norm"),
        ("attn_sinks.weight", "attn_sinks"),
    ] {
        file.respell(from, to);
    }
    place.write("theirs.gguf", file.to_bytes());
    assert_close(&logits(&place, "theirs.gguf"), &logits(&place, MODEL), "gptoss");
    place.run(&format!("{ASK} -m theirs.gguf")).ok();
}

#[test]
fn its_gemma3_holds_its_tower_and_has_no_row_for_a_picture() {
    let (place, mut file) = converted("vision/gemma3");
    place.copy("../vision/pictures", "pictures");
    // The placeholder trades places with the last token, so that it alone is past the table's end.
    let tokens = file.keys["tokenizer.ggml.tokens"].as_array_mut().unwrap();
    let (placeholder, last) =
        (tokens.iter().position(|token| token == "<image_soft_token>").unwrap(), tokens.len() - 1);
    tokens.swap(placeholder, last);
    file.set("tokenizer.ggml.suppress_tokens", [last]);
    let mut tower = GgufFile::of_case("vision/gemma3", "mmproj.gguf");
    place.write(MODEL, file.to_bytes());
    place.write("mmproj.gguf", tower.to_bytes());

    file.keys.remove("tokenizer.ggml.suppress_tokens");
    file.tensor("token_embd.weight").split_off(last);
    tower.keys.retain(|key, _| key.starts_with("clip.vision."));
    for (from, to) in
        [("clip.", "gemma3."), ("v.patch_embd", "v.patch_embedding"), ("v.post_ln", "v.post_layernorm")]
    {
        tower.respell(from, to);
    }
    file.keys.extend(tower.keys);
    file.tensors.extend(tower.tensors);
    place.write("alone/theirs.gguf", file.to_bytes());
    let [ours, theirs] = ["alone/theirs.gguf", MODEL]
        .map(|model| reply(&place, &format!("-m {model} --image pictures/wide.png")));
    assert_eq!(ours, theirs);
}
