//! Published models against what transformers computes for them.

use celer::{ChatRequest, LoadOptions, Loader, Logprobs, Model, Precision, Settings};
use serde_json::{Value, from_value};

use crate::{logits, oracle};

struct Step {
    ids: Vec<u32>,
    logprobs: Vec<f32>,
}

struct Conversation {
    request: ChatRequest,
    prompt_ids: Vec<u32>,
    greedy_ids: Vec<u32>,
    steps: Vec<Step>,
}

fn open(name: &str, precision: Precision) -> (Loader, Value, Vec<Conversation>) {
    let file: Value =
        serde_json::from_slice(&std::fs::read(oracle().join("real").join(name)).unwrap()).unwrap();
    let mut options = LoadOptions::new(Settings::from_env());
    options.precision = precision;
    options.context = Some(2048);
    options.score_width = 64;
    let model = format!("{}@{}", file["model"].as_str().unwrap(), file["revision"].as_str().unwrap());
    let step = |step: &Value| Step {
        ids: from_value(step["ids"].clone()).unwrap(),
        logprobs: from_value(step["logprobs"].clone()).unwrap(),
    };
    let conversations = file["conversations"].as_array().unwrap().iter().map(|entry| Conversation {
        request: from_value(entry.clone()).unwrap(),
        prompt_ids: from_value(entry["prompt_ids"].clone()).unwrap(),
        greedy_ids: from_value(entry["greedy_ids"].clone()).unwrap(),
        steps: entry["top5"].as_array().unwrap().iter().map(step).collect(),
    });
    (Loader::open(model, options).unwrap(), file["date"].clone(), conversations.collect())
}

fn matches_in_f32(name: &str) {
    let (loader, date, conversations) = open(name, Precision::F32);
    let mut prompter = loader.prompter().unwrap();
    prompter.template =
        prompter.template.map(|template| template.with_date(date.as_str().map(|date| date.parse().unwrap())));
    let model = Model::start(prompter, loader.engine().unwrap()).unwrap();
    for Conversation { request, prompt_ids, greedy_ids, steps } in conversations {
        let mut request = model.prompter().chat_verbatim(&request).unwrap();
        assert_eq!(request.prompt, prompt_ids);
        request.max_tokens = greedy_ids.len();
        request.ignore_eos = true;
        request.logprobs = Some(5);
        request.sampling = Default::default();
        let pieces: Vec<_> = model.generate(request).unwrap().map(Result::unwrap).collect();
        assert_eq!(pieces.iter().filter_map(|piece| piece.token).collect::<Vec<_>>(), greedy_ids);
        for (piece, step) in pieces.into_iter().zip(steps) {
            for ((_, ours), theirs) in piece.logprobs.unwrap().top.into_iter().zip(step.logprobs) {
                assert!((ours - theirs).abs() <= 1e-3, "{ours} against {theirs}");
            }
        }
    }
}

fn is_close_on_the_fast_path(name: &str) {
    let (loader, _, conversations) = open(name, Precision::Fast);
    let mut engine = loader.engine().unwrap();
    let mut differences = Vec::new();
    for Conversation { prompt_ids, greedy_ids, steps, .. } in conversations {
        let rows = logits(&mut engine, &[&[&prompt_ids[..], &greedy_ids].concat()], 64);
        for (row, Step { ids, logprobs }) in rows[prompt_ids.len() - 1..].iter().zip(steps) {
            let ours = |id| Logprobs::of(row, id, 1);
            assert!(logprobs[0] - logprobs[1] <= 0.5 || ours(0).top[0].0 == ids[0]);
            differences
                .extend(ids.into_iter().zip(logprobs).map(|(id, theirs)| (ours(id).chosen - theirs).abs()));
        }
    }
    let mean = differences.iter().sum::<f32>() / differences.len() as f32;
    println!("{name}: the mean log-probability difference is {mean}");
    assert!(mean <= 0.3);
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolLM2-135M-Instruct"]
fn smollm2_matches_transformers() {
    matches_in_f32("SmolLM2-135M-Instruct.json");
    is_close_on_the_fast_path("SmolLM2-135M-Instruct.json");
}

#[test]
#[ignore = "needs ibm-granite/granite-3.1-1b-a400m-instruct"]
fn granite_matches_transformers() {
    matches_in_f32("granite-3.1-1b-a400m-instruct.json");
    is_close_on_the_fast_path("granite-3.1-1b-a400m-instruct.json");
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolVLM-256M-Instruct"]
fn smolvlm_matches_transformers() {
    matches_in_f32("SmolVLM-256M-Instruct.json");
}
