//! Several models on one port: which one answers, and which stay in memory.

use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use celer::{Catalog, CatalogOptions};
use futures_util::FutureExt;
use serde_json::{Value, json};

use crate::client::{each, list, with};
use crate::fixture::*;

const EMBEDDINGS: &str = "/v1/embeddings";

fn catalog(cases: &[&str], change: impl FnOnce(&mut CatalogOptions)) -> celer::Result<Catalog> {
    let mut options = CatalogOptions::new(load_options());
    change(&mut options);
    Catalog::of(&Vec::from_iter(cases.iter().map(|case| tiny(case))), options)
}

fn loaded(server: &Running) -> Vec<Value> {
    each(list(&server.get("/api/ps").json(200)["models"]), "/name")
}

fn completing(model: &str) -> Value {
    json!({"model": model, "prompt": [5, 6, 7], "max_tokens": 6, "temperature": 0, "ignore_eos": true})
}

fn text(server: &Running, model: &str) -> Value {
    server.post(COMPLETIONS, &completing(model))["choices"][0]["text"].take()
}

/// A budget with room for one of these models at a time.
fn taking_turns(cases: &[&str]) -> Running {
    let bytes = |case: &&str| catalog(&[case], |_| {}).unwrap().loaded()[0].bytes;
    let largest = cases.iter().map(bytes).max();
    Running::of_catalog(catalog(cases, |options| options.memory = largest).unwrap())
}

#[test]
fn a_pipeline_loads_each_model_when_it_is_first_asked_for() {
    let server = Running::of_catalog(
        catalog(&["llama", "../pooled/bert", "../pooled/bert_reranker"], |_| {}).unwrap(),
    );
    let models = server.get("/v1/models").json(200)["data"].take();
    assert_eq!(each(list(&models), "/id"), ["llama", "bert", "bert_reranker"]);
    assert_eq!(each(list(&models), "/capabilities/0"), ["completion", "embedding", "rerank"]);
    assert_eq!(each(list(&models), "/loaded"), [false; 3]);

    // A model that can't do the task is refused before it is loaded.
    let refusal = server.call(CHAT, &with(&asking("Hi", 1), json!({"model": "bert"}))).answer().json(400);
    assert!(refusal.to_string().contains(EMBEDDINGS) && loaded(&server).is_empty(), "{refusal}");

    // Each task has one model, so a label will do.
    assert_eq!(
        server.post(EMBEDDINGS, &json!({"model": "text-embedding-3-small", "input": "a"}))["model"],
        "bert"
    );
    assert_eq!(loaded(&server), ["bert"]);
    assert_eq!(
        server.post("/v1/rerank", &json!({"query": "a", "documents": ["b"]}))["model"],
        "bert_reranker"
    );
    assert_eq!(
        server.post(CHAT, &with(&asking("Hi", 1), json!({"model": "LLAMA:latest"})))["model"],
        "llama"
    );
    assert_eq!(loaded(&server), ["bert", "bert_reranker", "llama"]);
    assert_eq!(server.get("/v1/models/llama").json(200)["max_model_len"], 256);
    assert_eq!(server.get("/props?model=bert").json(200)["model_alias"], "bert");
}

#[test]
fn a_name_that_could_mean_either_model_is_refused() {
    let server = Running::of_catalog(catalog(&["llama", "qwen2"], |_| {}).unwrap());
    for name in ["lama", "owner/other"] {
        let error = server.call(COMPLETIONS, &completing(name)).answer().json(404)["error"].take();
        assert!(
            error["code"] == "model_not_found" && error["message"].to_string().contains("llama, qwen2"),
            "{error}"
        );
    }
    assert!(loaded(&server).is_empty());
    assert_eq!(server.post(COMPLETIONS, &completing(""))["model"], "llama");
    assert_eq!(server.post(COMPLETIONS, &completing("tiny/qwen2"))["model"], "qwen2");
}

#[test]
fn an_idle_model_makes_room_and_its_totals_stay() {
    let server = taking_turns(&["llama", "qwen2"]);
    let first = text(&server, "llama");
    assert_ne!(text(&server, "qwen2"), first);
    assert_eq!(loaded(&server), ["qwen2"]);
    assert_eq!(text(&server, "llama"), first);
    assert_eq!(loaded(&server), ["llama"]);
    let metrics = server.get("/metrics").body;
    for line in [
        r#"celer_generated_tokens_total{model="llama"} 12"#,
        r#"celer_generated_tokens_total{model="qwen2"} 6"#,
        r#"celer_requests_total{model="llama",route="/v1/completions",status="200"} 2"#,
    ] {
        assert!(metrics.lines().any(|found| found == line), "{line} in {metrics}");
    }
}

#[test]
fn clients_of_models_that_take_turns_all_get_their_own_replies() {
    let names = ["llama", "qwen2", "qwen3"];
    let server = taking_turns(&names);
    let expected = names.map(|name| text(&server, name));
    thread::scope(|scope| {
        for client in 0..6 {
            let (server, expected) = (&server, &expected);
            scope.spawn(move || {
                for which in (client..client + 4).map(|turn| turn % names.len()) {
                    // One that leaves at once must not keep the others waiting.
                    server.call(COMPLETIONS, &completing(names[(which + 1) % names.len()])).hang_up();
                    assert_eq!(text(server, names[which]), expected[which]);
                    assert!(loaded(server).len() <= 1);
                }
            });
        }
    });
}

#[test]
fn a_model_that_is_held_stays_and_takes_no_newcomers_while_another_waits() {
    let bytes = catalog(&["llama"], |_| {}).unwrap().loaded()[0].bytes;
    let catalog = catalog(&["llama", "llama_lora"], |options| options.memory = Some(bytes)).unwrap();
    let [busy, waiting] = &catalog.list()[..] else { unreachable!() };
    let names = || Vec::from_iter(catalog.loaded().iter().map(|model| model.listed.name().to_owned()));
    let has_to_wait = |model| catalog.hold(model).wait_async().now_or_never().is_none();

    let held = catalog.hold(busy).wait().unwrap();
    let pending = catalog.hold(waiting);
    until(|| has_to_wait(busy));
    assert_eq!(names(), ["llama"]);
    drop(pending);
    until(|| !has_to_wait(busy));

    let pending = catalog.hold(waiting);
    drop(held);
    assert_eq!(pending.wait().unwrap().listed().name(), "llama_lora");
    assert_eq!(names(), ["llama_lora"]);
}

#[test]
fn keep_alive_loads_unloads_and_expires() {
    let server = Running::of_catalog(catalog(&["llama", "../pooled/bert"], |_| {}).unwrap());
    let reason = |path, body: Value| server.post(path, &body)["done_reason"].take();
    assert_eq!(reason("/api/generate", json!({"model": "llama", "keep_alive": 0})), "unload");
    assert!(!server.get("/metrics").body.contains("celer_steps_total"));
    assert_eq!(reason("/api/chat", json!({"model": "llama", "messages": []})), "load");
    assert_eq!(reason("/api/generate", json!({"model": "bert", "keep_alive": "1h"})), "load");
    let expiries = each(list(&server.get("/api/ps").json(200)["models"]), "/expires_at");
    assert!(expiries[0].as_str() > expiries[1].as_str());

    server.post("/api/embed", &json!({"model": "bert", "input": "a", "keep_alive": 0}));
    assert_eq!(loaded(&server), ["llama"]);
    let asked = json!({"model": "llama", "prompt": "Hi", "stream": false, "keep_alive": "20ms", "options": {"num_predict": 2}});
    assert_eq!(server.post("/api/generate", &asked)["eval_count"], 2);
    until(|| loaded(&server).is_empty());
    text(&server, "llama");
    assert_eq!(loaded(&server), ["llama"]);
}

#[test]
fn an_adapter_is_chosen_by_its_name_and_shares_no_prefix() {
    let folder = tiny("llama_lora/adapter");
    let named = |options: &mut CatalogOptions| {
        options.load.adapters = vec![("tuned".into(), folder.clone())];
        options.adjust = Arc::new(|prompter| prompter.sampling.top_k = 7);
    };
    let server = Running::of_catalog(catalog(&["llama_lora"], named).unwrap());
    let models = server.get("/v1/models").json(200)["data"].take();
    assert_eq!(
        json!([each(list(&models), "/id"), each(list(&models), "/parent")]),
        json!([["llama_lora", "tuned"], ["llama_lora"]])
    );

    let long = |model| with(&completing(model), json!({"prompt": Vec::from_iter(10..100), "logprobs": 1}));
    let [base, tuned, again] =
        ["llama_lora", "tuned", "tuned"].map(|model| server.post(COMPLETIONS, &long(model)));
    assert_eq!(each([&base, &tuned, &again], "/usage/prompt_tokens_details/cached_tokens"), [0, 0, 64]);
    let alone = Running::of(load("llama_lora", |options| options.adapter = Some(folder.clone())));
    let score = |reply: &Value| reply["choices"][0]["logprobs"]["token_logprobs"][0].as_f64().unwrap();
    assert!((score(&tuned) - score(&alone.post(COMPLETIONS, &long("")))).abs() < 1e-4);
    assert!(tuned["model"] == "tuned" && (score(&tuned) - score(&base)).abs() > 1e-2);
    assert_eq!(
        server.get("/props?model=tuned").json(200)["default_generation_settings"]["params"]["top_k"],
        7
    );
    // A misspelt adapter must not be answered by the base.
    server.call(COMPLETIONS, &completing("tunde")).answer().json(404);
}

#[test]
fn what_could_never_be_served_is_refused_at_the_start() {
    let refusal = |cases: &[&str], change: &dyn Fn(&mut CatalogOptions)| {
        format!("{:#}", catalog(cases, change).err().unwrap())
    };
    assert!(refusal(&["llama", "qwen2"], &|options| options.memory = Some(1000)).contains("--model-memory"));
    assert!(refusal(&["llama", "llama"], &|_| {}).contains("twice"));
    assert!(refusal(&["llama", "absent"], &|_| {}).contains("absent"));
    let clashing: Vec<(String, PathBuf)> = vec![("LLAMA_lora".into(), tiny("llama_lora/adapter"))];
    assert!(
        refusal(&["llama_lora"], &|options| options.load.adapters = clashing.clone())
            .contains("a model's name")
    );
}
