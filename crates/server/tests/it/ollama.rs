//! Ollama's API. `checks/ollama_clients.py` runs its official clients.

use celer::{Catalog, CatalogOptions, Image};
use serde_json::{Value, json};

use crate::client::{each, joined, list, with};
use crate::fixture::*;

const API_CHAT: &str = "/api/chat";
const GENERATE: &str = "/api/generate";

fn saying(text: &str) -> Value {
    json!({"model": "any", "messages": [{"role": "user", "content": text}], "prompt": text, "stream": false})
}

/// A request streams unless it says otherwise.
#[track_caller]
fn lines(server: &Running, path: &str, body: &Value) -> Vec<Value> {
    let answer = server.call(path, &with(body, json!({"stream": null}))).answer();
    assert_eq!(
        (answer.status, &*answer.headers["content-type"]),
        (200, "application/x-ndjson"),
        "{}",
        answer.body
    );
    answer.body.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_chat_has_thinking_and_whole_calls_whether_or_not_it_streams() {
    let (server, script) = Running::scripted();
    let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": city_schema()}}]);
    let body = with(&saying("Hi"), json!({"tools": tools}));
    let functions = [(0, "Paris"), (1, "Oslo")]
        .map(|(index, city)| json!({"index": index, "name": "weather", "arguments": {"city": city}}));

    script.say(BUSY_REPLY);
    let whole = server.post(API_CHAT, &body);
    script.say(BUSY_REPLY);
    let stream = lines(&server, API_CHAT, &body);
    for parts in [std::slice::from_ref(&whole), &stream] {
        assert_eq!(joined(parts, "/message/thinking"), "Hmm, 社区.");
        assert_eq!(joined(parts, "/message/content").trim(), "Looking.");
        let calls = each(parts, "/message/tool_calls");
        assert_eq!(each(calls.iter().flat_map(list), "/function"), functions);
        let (last, earlier) = parts.split_last().unwrap();
        assert!(earlier.iter().all(|part| part["done"] == false && part["model"] == "owner/tiny"));
        assert!(last["done"] == true && last["done_reason"] == "stop");
        assert_eq!(last["prompt_eval_count"], script.heard().0.len());
        assert!(
            ["total_duration", "eval_duration", "eval_count"]
                .iter()
                .all(|name| last[name].as_u64() > Some(0))
        );
    }
}

#[test]
fn a_history_with_thinking_calls_and_results_reaches_the_prompt() {
    let (server, script) = Running::scripted();
    let call = json!({"function": {"name": "time", "arguments": {"zone": "UTC"}}});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "thinking": "Why?", "tool_calls": [call]},
        {"role": "tool", "tool_name": "time", "content": "noon"},
    ]);
    server.post(API_CHAT, &json!({"messages": messages, "tools": [call], "stream": false}));
    let (_, prompt) = script.heard();
    assert!(
        ["<think>Why?", r#"{"zone": "UTC"}"#, "noon"].iter().all(|text| prompt.contains(text)),
        "{prompt}"
    );
}

#[test]
fn think_format_and_options_take_effect() {
    let (server, script) = Running::scripted();
    for path in [API_CHAT, GENERATE] {
        let reply = |say: &str, more: Value| {
            script.say(say);
            let reply = server.post(path, &with(&saying("Hi"), more));
            (joined([&reply], "/message/content") + &joined([&reply], "/response"), reply)
        };
        reply("", json!({"think": false}));
        assert!(script.heard().1.ends_with("<think></think>"));
        assert!(
            reply("Hm</think>Yes", json!({"think": "high"})).1.to_string().contains(r#""thinking":"Hm""#)
        );

        let unasked = json!({"num_ctx": 4096, "mirostat": 1, "num_gpu": 99, "num_predict": -1});
        assert_eq!(reply("one. two", json!({"options": with(&unasked, json!({"stop": ["."]}))})).0, "one");
        let (_, cut) = reply(
            "a long reply",
            json!({"options": {"num_predict": 2}, "logprobs": true, "top_logprobs": 3}),
        );
        assert!(cut["done_reason"] == "length" && cut["eval_count"] == 2);
        assert_eq!([list(&cut["logprobs"]).len(), list(&cut["logprobs"][1]["top_logprobs"]).len()], [2, 3]);

        let (answer, _) = reply(r#"{"city":"Rome"}"#, json!({"format": city_schema(), "think": false}));
        assert!(
            ["Paris", "Oslo"]
                .contains(&serde_json::from_str::<Value>(&answer).unwrap()["city"].as_str().unwrap())
        );
        assert_eq!(reply("{}", json!({"format": "json", "think": false})).0, "{}");
    }
}

#[test]
fn generate_takes_a_system_prompt_raw_text_and_its_own_context() {
    let (server, script) = Running::scripted();
    script.say("Hello");
    let first = server.post(GENERATE, &with(&saying("Hi"), json!({"system": "Be brief."})));
    let (_, prompt) = script.heard();
    assert!(prompt.starts_with("<|im_start|>system\nBe brief.") && first["response"] == "Hello");
    script.say("Hello");
    assert_eq!(
        each(&lines(&server, GENERATE, &with(&saying("Hi"), json!({"system": "Be brief."}))), "/context"),
        [first["context"].clone()]
    );

    server.post(GENERATE, &with(&saying("More"), json!({"context": first["context"]})));
    assert!(script.heard().1.starts_with(&format!("{prompt}Hello<|im_end|><|im_start|>user\nMore")));
    let raw = server.post(GENERATE, &with(&saying("1, 2,"), json!({"raw": true})));
    assert!(script.heard().1 == "1, 2," && raw.get("context").is_none());
}

#[test]
fn a_last_turn_of_the_models_is_continued() {
    let (server, script) = Running::scripted();
    let turns = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]);
    server.post(API_CHAT, &json!({"messages": turns, "stream": false}));
    assert!(script.heard().1.ends_with("assistant\nWell,"));
}

#[test]
fn an_error_is_a_string_that_names_its_field() {
    let (server, script) = Running::scripted();
    for (path, more, status, word) in [
        (API_CHAT, json!({"model": "other/model"}), 404, "owner/tiny"),
        (API_CHAT, json!({"options": {"temperature": "hot"}}), 400, "options.temperature"),
        (API_CHAT, json!({"options": 5}), 400, "options"),
        (API_CHAT, json!({"format": "xml"}), 400, "format"),
        (API_CHAT, json!({"keep_alive": "soon"}), 400, "keep_alive"),
        (API_CHAT, json!({"messages": [{"role": "user", "images": ["AAAA"]}]}), 400, "messages[0].images[0]"),
        (GENERATE, json!({"template": "{{ .Prompt }}"}), 400, "template"),
        (GENERATE, json!({"context": [99999]}), 400, "context[0]"),
        (GENERATE, json!({"suffix": "end"}), 400, "fill-in-the-middle"),
        ("/api/embed", json!({"input": "a"}), 400, "can't"),
        ("/api/pull", json!({"model": "other/model"}), 404, "owner/tiny"),
        ("/api/create", json!({}), 404, "no route"),
    ] {
        let error = server.call(path, &with(&saying("Hi"), more)).answer().json(status)["error"].take();
        assert!(error.as_str().unwrap().contains(word), "{word} in {error}");
    }
    script.edit(|state| state.broken = true);
    assert!(lines(&server, API_CHAT, &saying("Hi")).last().unwrap()["error"].is_string());
}

#[test]
fn pictures_give_the_reply_that_they_give_in_openais_form() {
    let server = Running::of(load("../vision/qwen3_vl", |options| options.context = Some(1024)));
    let url = Image::open(tiny("../vision/pictures/wide.png")).unwrap().to_data_url();
    let parts = json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]);
    let expected = server.post(
        CHAT,
        &json!({"messages": [{"role": "user", "content": parts}], "max_tokens": 6, "temperature": 0}),
    );

    let images = json!([url.split_once(',').unwrap().1]);
    let turn = json!({"role": "user", "content": "What?", "images": images});
    let body = with(
        &saying("What?"),
        json!({"messages": [turn], "images": images, "options": {"num_predict": 6, "temperature": 0}}),
    );
    for (path, text) in [(API_CHAT, "/message/content"), (GENERATE, "/response")] {
        let reply = server.post(path, &body);
        assert_eq!(reply.pointer(text), expected.pointer("/choices/0/message/content"));
        assert_eq!(reply["prompt_eval_count"], expected["usage"]["prompt_tokens"]);
    }
}

#[test]
fn embeddings_have_length_one_and_long_texts_are_cut_unless_that_is_refused() {
    let server = Running::of(load("../pooled/bert", |options| options.context = None));
    let texts = ["The wheel".to_owned(), "word ".repeat(5000)];
    let reply = server.post("/api/embed", &json!({"input": texts}));
    let vectors: Vec<Vec<f32>> = serde_json::from_value(reply["embeddings"].clone()).unwrap();
    assert!(
        vectors.len() == 2
            && vectors.iter().all(|vector| (vector.iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-4)
    );
    server.call("/api/embed", &json!({"input": texts, "truncate": false})).answer().json(400);
    assert_eq!(server.post("/api/embed", &json!({"input": []}))["embeddings"], json!([]));
    let older = server.post("/api/embeddings", &json!({"prompt": texts[0]}))["embedding"].take();
    assert_eq!(
        serde_json::from_value::<Vec<f32>>(older).unwrap(),
        server.model().embed(&[&texts[0]]).unwrap()[0]
    );
}

#[test]
fn show_tells_what_a_model_can_do_without_loading_it() {
    let models = ["llama", "../vision/qwen3_vl", "../pooled/bert"].map(tiny);
    let server = Running::of_catalog(Catalog::of(&models, CatalogOptions::new(load_options())).unwrap());
    let [llama, seeing, bert] =
        ["llama", "qwen3_vl", "bert"].map(|name| server.post("/api/show", &json!({"model": name})));
    assert_eq!(llama["capabilities"], json!(["completion", "tools"]));
    assert!(list(&seeing["capabilities"]).contains(&json!("vision")));
    assert_eq!(bert["capabilities"], json!(["embedding"]));
    let info =
        ["general.architecture", "llama.context_length", "llama.embedding_length", "llama.block_count"];
    assert_eq!(json!(info.map(|key| &llama["model_info"][key])), json!(["llama", 256, 128, 3]));
    assert_eq!(llama["details"]["quantization_level"], "BF16");

    assert_eq!(
        each(list(&server.get("/api/tags").json(200)["models"]), "/model"),
        ["llama", "qwen3_vl", "bert"]
    );
    assert_eq!(server.post("/api/pull", &json!({"model": "bert"}))["status"], "success");
    assert_eq!(server.get("/api/ps").json(200), json!({"models": []}));
    let (reasoning, _) = Running::scripted();
    assert!(
        list(&reasoning.post("/api/show", &json!({"name": "tiny"}))["capabilities"])
            .contains(&json!("thinking"))
    );
}
