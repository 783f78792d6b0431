//! A GGUF file works wherever a folder does.

use serde_json::json;

use super::{ASK, MODEL, converted, reply};

const REQUEST: &str = r#"{"messages": [{"role": "user", "content": "Hi"}]}"#;

#[test]
fn it_gives_the_prompt_and_the_reply_of_the_original() {
    let (place, _) = converted("tiny/llama");
    place.write("request.json", REQUEST);
    let expected = reply(&place, "-m model");
    assert_eq!(reply(&place, "-m model.gguf"), expected);
    assert_eq!(reply(&place, "-m model.gguf --raw"), reply(&place, "-m model --raw"));
    assert_eq!(reply(&place, "-m model --draft-model model.gguf"), expected);
    let [ours, theirs] =
        [MODEL, "model"].map(|model| place.run(&format!("template -m {model} --request request.json")).ok());
    assert_eq!(ours, theirs);
}

#[test]
fn its_own_types_give_its_size() {
    let (place, mut file) = converted("tiny/llama");
    for tensor in &mut file.tensors {
        if let Some([quantized, _]) = tensor.quantized(celer_gguf_fixtures::Tensor::Q8_0) {
            *tensor = quantized;
        }
    }
    place.write(MODEL, file.to_bytes());
    let [ours, theirs] =
        [MODEL, "model"].map(|model| place.run(&format!("inspect -m {model} --json")).json());
    assert_eq!(ours["parameters"], theirs["parameters"]);
    assert_eq!(ours["weight_bytes"], file.tensors.iter().map(|tensor| tensor.data.len()).sum::<usize>());
    place.run("bench -m model.gguf --synthetic --pp 8 --tg 2").ok();
}

#[test]
fn its_sampling_defaults_and_end_tokens_apply() {
    let (place, mut file) = converted("tiny/llama");
    let [_, ids] = reply(&place, "-m model");
    file.set("general.sampling.temp", 2.0).set("tokenizer.ggml.eom_token_id", ids[3].clone());
    place.write(MODEL, file.to_bytes());
    let ended = place.run("generate -m model.gguf -p Look -n 12 --seed 1 --json --precision f32").json();
    assert_eq!(ended["ids"].as_array().unwrap()[..3], ids.as_array().unwrap()[..3]);
    assert_eq!(ended["finish_reason"], "stop");
}

#[test]
fn a_template_can_be_given_for_any_model() {
    let (place, mut file) = converted("tiny/llama");
    file.keys.remove("tokenizer.chat_template");
    place.write(MODEL, file.to_bytes());
    place.write("request.json", REQUEST);
    for command in ["chat", "template --request request.json"] {
        place.run(&format!("{command} -m model.gguf")).fails(1, &["--chat-template FILE"]);
    }

    // As Notepad saves it.
    place.write("own.jinja", "\u{FEFF}{{ messages[0].content }}\r\n{{ eos_token }}");
    for model in ["model", MODEL] {
        let prompt =
            place.run(&format!("template -m {model} --request request.json --chat-template own.jinja")).ok();
        assert_eq!(prompt, "Hi\n<|im_end|>");
        let [ids, _] = reply(&place, &format!("-m {model} --chat-template own.jinja"));
        assert_eq!(ids.as_array().unwrap().last(), Some(&json!(2)));
    }
    place.write("go", "{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}");
    for (file, words) in [("absent", "does not exist"), ("go", "a Go template"), ("request.json", "no Jinja")]
    {
        place.run(&format!("{ASK} -m model.gguf --chat-template {file}")).fails(1, &[file, words]);
    }
}

#[test]
fn no_output_replaces_it() {
    let (place, file) = converted("tiny/llama");
    place.run("logit-trace -m model.gguf --ids 1,2 --dump model.gguf").fails(1, &["names an input"]);
    assert_eq!(place.read(MODEL), file.to_bytes());
}

#[test]
fn a_quantized_copy_has_its_tokenizer_and_its_pipeline() {
    let (place, _) = converted("pooled/embeddinggemma");
    place.run("quantize -m model.gguf -o copy --bits 8 --group-size 32").ok();
    let [theirs, ours] = [MODEL, "copy"].map(|model| {
        let model = celer::Model::load(place.path(model)).unwrap();
        model.embed(&["The wheel turns."]).unwrap().remove(0)
    });
    let cosine: f32 = ours.iter().zip(&theirs).map(|(a, b)| a * b).sum();
    assert!(cosine > 0.999, "{cosine}");
}
