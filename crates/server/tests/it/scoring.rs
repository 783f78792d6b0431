//! The log-probabilities of a prompt, on `/v1/completions`.

use celer::Logprobs;
use serde_json::{Value, json};

use crate::client::{each, joined, list, with};
use crate::fixture::{COMPLETIONS, Running, load};

const PROMPT: &str = "é the<|im_end|> engine";

/// The prompt's ids, and the log-probabilities of all but the first, from the model's logits.
fn expected(top: usize) -> (Vec<u32>, Vec<Logprobs>) {
    let loader = load("llama", |_| {});
    let ids = loader.prompter().unwrap().text(PROMPT).unwrap().prompt;
    let mut all = Vec::new();
    let visit = |_, position: usize, logits: Vec<f32>| {
        all.extend(ids.get(position + 1).map(|&id| Logprobs::of(&logits, id, top)));
        Ok(())
    };
    loader.engine().unwrap().score(&[&ids], 1, visit).unwrap();
    (ids, all)
}

fn float(number: &Value) -> f32 {
    number.as_f64().unwrap() as f32
}

#[test]
fn an_echoed_prompt_has_its_logprobs_and_offsets() {
    let (server, (ids, expected)) = (Running::tiny(), expected(1));
    for prompt in [json!(PROMPT), json!(ids)] {
        let answer = server
            .post(COMPLETIONS, &json!({"prompt": prompt, "echo": true, "logprobs": 1, "max_tokens": 0}));
        let (choice, logprobs) = (&answer["choices"][0], &answer["choices"][0]["logprobs"]);
        assert_eq!(
            (&choice["finish_reason"], &answer["usage"]["completion_tokens"]),
            (&json!("length"), &json!(0))
        );
        assert!(logprobs["token_logprobs"][0].is_null() && logprobs["top_logprobs"][0].is_null());
        let chosen = Vec::from_iter(list(&logprobs["token_logprobs"])[1..].iter().map(float));
        assert_eq!(chosen, Vec::from_iter(expected.iter().map(|logprobs| logprobs.chosen)));
        for (top, expected) in list(&logprobs["top_logprobs"])[1..].iter().zip(&expected) {
            assert_eq!(
                top.as_object().unwrap().values().map(float).reduce(f32::max),
                Some(expected.top[0].1)
            );
        }
        let last = list(&logprobs["text_offset"]).last().unwrap().as_u64().unwrap() as usize;
        let end: String = choice["text"].as_str().unwrap().chars().skip(last).collect();
        assert_eq!(end, list(&logprobs["tokens"])[ids.len() - 1]);
    }
}

#[test]
fn a_stream_and_a_batch_give_what_a_whole_reply_does() {
    let server = Running::tiny();
    let body = json!({"prompt": PROMPT, "echo": true, "logprobs": 2, "max_tokens": 3, "temperature": 0});
    let whole = server.post(COMPLETIONS, &body)["choices"][0].clone();
    let chunks = server.stream(COMPLETIONS, &body);
    assert_eq!(joined(&chunks, "/choices/0/text"), whole["text"]);
    for column in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
        let parts = each(&chunks, &format!("/choices/0/logprobs/{column}"));
        assert_eq!(Value::from_iter(parts.iter().flat_map(list).cloned()), whole["logprobs"][column]);
    }
    let batch = server.post(COMPLETIONS, &with(&body, json!({"prompt": [[7], PROMPT], "n": 2})));
    assert_eq!(batch["choices"][3]["logprobs"], whole["logprobs"]);
    assert_eq!(list(&batch["choices"][0]["logprobs"]["tokens"]).len(), 1 + 3);
}

/// lm-eval asks for one token, and drops the last entry.
#[test]
fn an_end_token_after_an_echo_keeps_its_entry() {
    let server = Running::tiny();
    let end = server.model().prompter().end_tokens[0].to_string();
    let body =
        json!({"prompt": [5, 6], "echo": true, "logprobs": 0, "max_tokens": 1, "logit_bias": {end: 100}});
    assert_eq!(list(&server.post(COMPLETIONS, &body)["choices"][0]["logprobs"]["token_logprobs"]).len(), 3);
}

#[test]
fn prompt_logprobs_are_keyed_by_id_and_have_ranks() {
    let (ids, expected) = expected(2);
    let answer =
        Running::tiny().post(COMPLETIONS, &json!({"prompt": PROMPT, "prompt_logprobs": 2, "max_tokens": 1}));
    let choice = &answer["choices"][0];
    let [first, entries @ ..] = list(&choice["prompt_logprobs"]) else { panic!("{choice}") };
    assert!(first.is_null() && choice["logprobs"].is_null() && entries.len() == expected.len());
    for ((entry, expected), id) in entries.iter().zip(expected).zip(&ids[1..]) {
        let (own, best) = (&entry[id.to_string()], &entry[expected.top[0].0.to_string()]);
        assert_eq!((float(&own["logprob"]), &own["rank"]), (expected.chosen, &json!(expected.rank)));
        assert!(best["rank"] == 1 && best["decoded_token"].is_string());
        assert_eq!(entry.as_object().unwrap().len(), if expected.rank <= 2 { 2 } else { 3 });
    }
}
