//! `embed`, and the other commands on models that embed or rerank.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::fixture::{Place, keys};

fn rows(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn cosine(a: &Value, b: &Value) -> f64 {
    let dot = |a: &Value, b: &Value| -> f64 {
        let pairs = a["embedding"].as_array().unwrap().iter().zip(b["embedding"].as_array().unwrap());
        pairs.map(|(a, b)| a.as_f64().unwrap() * b.as_f64().unwrap()).sum()
    };
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt()
}

#[test]
fn each_line_gives_a_row_however_the_file_was_saved() {
    let place = Place::with("../pooled/roberta");
    place.write("clean", "café\n\nthe wheel\n");
    let clean = place.run("embed -m model -f clean --dimensions 4").ok();
    let found = rows(&clean);
    assert_eq!(keys(&found[2]), ["index", "embedding", "tokens"]);
    assert_eq!((found.len(), &found[2]["index"], &found[1]["tokens"]), (3, &json!(2), &json!(2)));
    assert_eq!(found[0]["embedding"].as_array().unwrap().len(), 4);

    let windows = "\u{feff}café\r\n\r\nthe wheel";
    let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [windows.into(), wide, Vec::from("café\r\rthe wheel\r")] {
        place.write("saved", saved);
        assert_eq!(place.run("embed -m model -f saved --dimensions 4").ok(), clean);
    }
}

#[test]
fn a_bad_line_is_named_after_the_rows_before_it() {
    let place = Place::with("../pooled/bert");
    let good = "a\n".repeat(1500);
    place.write("long", good.clone() + &"a ".repeat(149) + "\nb\n");
    place.write("latin", [good.as_bytes(), b"caf\xe9\n"].concat());
    for (file, words) in
        [("long", "line 1501 has 151 tokens, over the model's limit of 150"), ("latin", "line 1501")]
    {
        let run = place.run(&format!("embed -m model -f {file}"));
        run.fails(1, &[words]);
        assert_eq!(rows(&run.stdout).last().unwrap()["index"], 1499);
    }
    assert_eq!(rows(&place.run("embed -m model -f long --truncate").ok()).len(), 1502);
}

#[test]
fn a_program_on_a_pipe_gets_each_answer_before_it_sends_more() {
    let place = Place::with("../pooled/bert");
    let mut child =
        place.command("embed -m model").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) =
        (child.stdin.take().unwrap(), BufReader::new(child.stdout.take().unwrap()).lines());
    for index in 0..2 {
        input.write_all(b"the wheel\n").unwrap();
        assert_eq!(rows(&output.next().unwrap().unwrap())[0]["index"], index);
    }
    drop(input);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_quantized_copy_keeps_its_pipeline() {
    for case in ["bert_dense", "mpnet", "nomic_bert", "modernbert", "qwen3_embedding", "embeddinggemma"] {
        let place = Place::with(&format!("../pooled/{case}"));
        place.write("text", "The wheel turns.");
        place.run("quantize -m model -o small --bits 8").ok();
        let [whole, on_load, stored] = ["model", "model --quantize 8", "small"]
            .map(|model| place.run(&format!("embed -f text -m {model}")).json());
        assert!(whole != stored && cosine(&whole, &stored) > 0.99, "{case}");
        assert!(cosine(&on_load, &stored) > 0.9999 && whole["tokens"] == stored["tokens"], "{case}");
    }
}

#[test]
fn a_config_as_nomic_publishes_it_means_the_same() {
    let place = Place::with("../pooled/nomic_bert");
    place.write("text", "The wheel turns.");
    let expected = place.run("embed -f text -m model").ok();
    place.edit("config.json", |config| {
        *config = json!({
            "model_type": "nomic_bert", "activation_function": "swiglu", "n_embd": 64, "n_head": 2, "n_inner": 64,
            "n_layer": 2, "n_positions": 8192, "max_trained_positions": 160, "layer_norm_epsilon": 0.01, "vocab_size": 320,
            "rotary_emb_base": 50, "rotary_emb_fraction": 1.0, "rotary_scaling_factor": null, "prenorm": false,
        });
    });
    assert_eq!(place.run("embed -f text -m model").ok(), expected);
}

#[test]
fn the_other_commands_take_an_encoder_or_say_why_not() {
    let place = Place::with("../pooled/bert");
    assert_eq!(place.run("inspect -m model --json").json()["kv_bytes_per_token"], 0);
    assert!(
        place.run("bench -m model --pp 150 --batch 3 --json").json()["prefill_tok_s"].as_f64().unwrap() > 0.0
    );
    for command in ["generate -p a", "generate --raw -p a", "chat"] {
        place.run(&format!("{command} -m model")).fails(1, &["the model can embed text"]);
    }
    place.run("logit-trace -m model --ids 1,2").fails(1, &["no logits"]);
    place.copy("llama", "chat");
    place.run("embed -m chat").fails(1, &["can generate text", "--task embed"]);
}
