//! Pictures in `generate`, `chat`, `bench` and `quantize`.

use std::fs::{self, File};

use celer::Image;
use serde_json::{Value, json};

use crate::fixture::{Place, Run, tiny, vision_cases};

/// Greedy replies would show little, since a random model with tied embeddings repeats its last token.
const ASK: &str = "generate -p Look -n 12 --temp 2 --seed 1 --ignore-eos --json";

/// It has the reference pictures in `pictures`.
fn place(case: &str) -> Place {
    let place = Place::with(&format!("../vision/{case}"));
    place.copy("../vision/pictures", "pictures");
    place
}

fn prompt_and_reply(run: Run) -> [Value; 2] {
    let reply = run.json();
    [reply["prompt_ids"].clone(), reply["ids"].clone()]
}

fn length(ids: &Value) -> usize {
    ids.as_array().unwrap().len()
}

#[test]
fn a_flag_and_a_request_file_show_the_same_pictures() {
    let place = place("idefics3");
    let expected = prompt_and_reply(
        place.run(&format!("{ASK} -m model --image pictures/wide.png --image pictures/strip.png")),
    );
    let strip = Image::open(place.path("pictures/strip.png")).unwrap().to_data_url();
    let content = json!([
        {"type": "image", "path": "wide.png"},
        {"type": "image_url", "image_url": {"url": strip}},
        {"type": "text", "text": "Look"},
    ]);
    // A path starts from the file that has it.
    place.write("pictures/ask.json", json!({"messages": [{"role": "user", "content": content}]}).to_string());
    let from_file = place
        .run("generate -m model --request pictures/ask.json -n 12 --temp 2 --seed 1 --ignore-eos --json");
    assert_eq!(prompt_and_reply(from_file), expected);
}

#[test]
fn image_tokens_shrink_a_picture() {
    let place = place("qwen3_vl");
    let tokens = |flags: &str| length(&place.run(&format!("{ASK} -m model {flags}")).json()["prompt_ids"]);
    // Two tokens stand around the picture's own.
    let text = tokens("") + 2;
    assert_eq!(tokens("--image pictures/wide.png") - text, 32);
    assert!((6..=10).contains(&(tokens("--image pictures/wide.png --image-tokens 10") - text)));
}

#[test]
fn a_chat_takes_a_picture_for_its_next_message() {
    let place = place("smolvlm");
    place.write("a picture.png", place.read("pictures/wide.png"));
    let chat = |flags: &str, input: &str| {
        place.write("input", input);
        let mut command = place.command(&format!("chat -m model -n 8 {flags}"));
        Run::of(command.stdin(File::open(place.path("input")).unwrap()))
    };
    let expected = chat("--image pictures/wide.png", "Look\nAgain\n").ok();
    // A terminal spells a dropped file in either of the last two ways.
    for path in ["a picture.png", "'a picture.png'", "a\\ picture.png "] {
        assert_eq!(chat("", &format!("/image {path}\nLook\nAgain\n")).ok(), expected, "{path}");
    }
    let blind = chat("", "Look\nAgain\n").ok();
    assert_ne!(blind, expected);
    assert_eq!(chat("", "/image a picture.png\n/clear\nLook\nAgain\n").ok(), blind);
    chat("", "/image nonesuch.png\n").fails(1, &["nonesuch.png"]);
}

#[test]
fn a_picture_that_cannot_be_used_is_named() {
    let place = place("mistral3");
    let whole = place.read("pictures/wide.png");
    place.write("cut.png", &whole[..whole.len() / 2]);
    place
        .run(&format!("{ASK} -m model --image pictures/wide.png --image cut.png"))
        .fails(1, &["image 2", "cut short"]);
    place.run(&format!("{ASK} -m model --image model/config.json")).fails(1, &["config.json", "not a PNG"]);
    place.copy("llama", "blind");
    place.run(&format!("{ASK} -m blind --image pictures/wide.png")).fails(1, &["reads only text"]);
}

#[test]
fn without_its_processor_config_a_model_reads_text_as_before() {
    let place = place("qwen3_5");
    let expected = prompt_and_reply(place.run(&format!("{ASK} -m model")));
    fs::remove_file(place.path("model/processor_config.json")).unwrap();
    assert_eq!(prompt_and_reply(place.run(&format!("{ASK} -m model"))), expected);
    let run = place.run(&format!("{ASK} -m model --image pictures/wide.png"));
    run.fails(1, &["reads only text"]);
    assert!(run.stderr.contains("has no preprocessor_config.json"), "{run:?}");
}

#[test]
fn a_quantized_copy_still_sees() {
    for case in vision_cases() {
        let place = place(&case);
        place.run("quantize -m model -o copy --bits 8").ok();
        let ask = |model: &str| {
            prompt_and_reply(
                place.run(&format!("{ASK} --precision f32 --image pictures/wide.png -m {model}")),
            )
        };
        assert_eq!(ask("copy"), ask("model --quantize 8"), "{case}");
    }
}

#[test]
fn bench_times_the_first_token_after_a_picture() {
    let place = place("qwen3_vl");
    place.write("shape.json", fs::read(tiny("../vision/qwen3_vl/config.json")).unwrap());
    let bench = "bench --image pictures/wide.png --pp 8 --tg 2 --runs 2 --batch 2 --json";
    let figures = place.run(&format!("{bench} -m model")).json();
    assert!(figures["image_tokens"] == 32 && figures["first_token_ms"].as_f64() > Some(0.0), "{figures}");
    let synthetic = place.run(&format!("{bench} -m shape.json --synthetic --image-tokens 20")).json();
    assert!((1..=20).contains(&synthetic["image_tokens"].as_u64().unwrap()), "{synthetic}");
}
