//! Clients that leave or stall, a full queue, an engine that fails and a server that stops.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use celer::Stats;
use serde_json::{Value, json};

use crate::client::{PATIENCE, each, joined, with};
use crate::fixture::*;
use crate::script::Script;

/// Its prompt takes three steps.
fn long_request(path: &str, streams: bool) -> Value {
    with(&asking_at(path, &"7".repeat(150), 1000), json!({"ignore_eos": true, "stream": streams}))
}

fn stick_at(script: &Script, step: usize) {
    script.edit(|state| (state.steps, state.stuck_at) = (0, Some(step)));
}

fn release(script: &Script) {
    script.edit(|state| state.stuck_at = None);
}

#[test]
fn a_client_that_leaves_costs_no_further_step() {
    let (server, script) = Running::scripted();
    let (in_prefill, in_decode) = (2, 9);
    for (path, streams) in GENERATING.into_iter().flat_map(|path| [(path, false), (path, true)]) {
        for step in [in_prefill, in_decode] {
            stick_at(&script, step);
            let running = server.call(path, &long_request(path, streams));
            script.wait_until(|state| state.steps == step);
            let queued = server.call(path, &long_request(path, streams));
            server.wait_for_load(2);
            queued.hang_up();
            running.hang_up();
            // One thread serves every connection and owns its replies, so by this answer it has dropped those.
            server.get("/health");
            release(&script);
            server.wait_for_load(0);
            assert_eq!(script.edit(|state| state.steps), step, "{path}, streamed: {streams}");
            assert_eq!(server.metric("kv_blocks_used"), 0.0);
        }
    }
    server.post(CHAT, &asking("Still there?", 1));
}

#[test]
fn a_reader_that_stalls_delays_nobody_and_loses_nothing() {
    let (server, _) = Running::scripted_with(|options| options.queue = 3);
    // Megabytes, which is more than the sockets hold.
    let heavy = json!({"n": 4, "logprobs": true, "top_logprobs": 20, "logit_bias": {"77": 100}});
    let mut stalled = server.call(CHAT, &with(&long_request(CHAT, true), heavy));
    let head = stalled.head();
    server.wait_for_load(0);
    server.post(CHAT, &with(&asking("Hi", 1), json!({"n": 4})));
    assert_eq!(joined(&stalled.rest(head).events(), "/choices/0/delta/content").len(), 4000);
}

#[test]
fn a_stream_has_headers_and_events_while_the_model_is_silent() {
    let (server, script) = Running::scripted_with(|options| options.keep_alive = Duration::from_millis(5));
    for (path, event) in [
        (CHAT, r#""delta":{}"#),
        (RESPONSES, "event: response.in_progress"),
        (MESSAGES, "event: ping"),
        (COMPLETIONS, ""),
        (LLAMA, ""),
    ] {
        stick_at(&script, 1);
        let mut call = server.call(path, &with(&asking_at(path, "Hi", 1), json!({"stream": true})));
        let head = call.head();
        let comments = std::iter::repeat_with(|| call.chunk()).filter(|chunk| chunk.starts_with(':'));
        for chunk in Vec::from_iter(comments.take(2)) {
            let rest = chunk.strip_prefix(": keep-alive\n\n").unwrap();
            assert!(rest.contains(event) && rest.is_empty() == event.is_empty(), "{path}: {chunk}");
        }
        release(&script);
        assert!(!call.rest(head).events().is_empty());
    }
}

#[test]
fn a_full_queue_refuses_until_there_is_room() {
    let (server, script) = Running::scripted_with(|options| (options.queue, options.max_tokens) = (2, 5));
    stick_at(&script, 2);
    let calls = [(); 3].map(|()| server.call(CHAT, &long_request(CHAT, false)));
    script.wait_until(|state| state.steps == 2);
    server.wait_for_load(3);
    assert_eq!(server.metrics(["requests_running", "requests_waiting"]), [1.0, 2.0]);
    for path in GENERATING {
        let answer = server.call(path, &long_request(path, true)).answer();
        assert_eq!(answer.json(429)["error"]["type"], "rate_limit_error");
        assert_eq!(answer.headers["retry-after"], "1");
    }
    assert_eq!(server.get("/health").json(200), json!({"status": "ok"}));
    release(&script);
    assert_eq!(each(&calls.map(|call| call.answer().json(200)), "/usage/completion_tokens"), [5; 3]);

    let names = [
        "requests_refused_total",
        "generated_tokens_total",
        "time_to_first_token_seconds_count",
        "time_between_tokens_seconds_count",
    ];
    assert_eq!(server.metrics(names), [5.0, 15.0, 3.0, 12.0]);
    server.post(CHAT, &asking("Hi", 1));
}

#[test]
fn a_failed_engine_ends_its_requests_with_an_error_and_fails_health() {
    let (server, script) = Running::scripted();
    stick_at(&script, 5);
    let streams = GENERATING.map(|path| server.call(path, &long_request(path, true)));
    let whole = server.call(CHAT, &long_request(CHAT, false));
    server.wait_for_load(6);
    script.edit(|state| (state.broken, state.stuck_at) = (true, None));
    whole.answer().json(500);
    for stream in streams {
        let last = stream.answer().events().pop().unwrap();
        let error = last.get("error").unwrap_or(&last["response"]["error"]);
        assert!(error["message"].is_string(), "{last}");
    }
    server.get("/health").json(503);
    server.call(CHAT, &asking("Hi", 1)).answer().json(503);
}

#[test]
fn stopping_finishes_running_and_queued_requests() {
    let (mut server, script) = Running::scripted();
    stick_at(&script, 5);
    let mut idle = TcpStream::connect(server.address).unwrap();
    let [streamed, whole] = [true, false].map(|streams| server.call(CHAT, &long_request(CHAT, streams)));
    server.wait_for_load(2);
    server.begin_to_stop();
    idle.set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(idle.read(&mut [0]).unwrap(), 0, "an idle connection is closed at once");
    assert!(!server.has_stopped());
    release(&script);
    assert_eq!(each(&streamed.answer().events(), "/choices/0/finish_reason"), ["length"]);
    assert_eq!(whole.answer().json(200)["usage"]["completion_tokens"], 1000);
    until(|| server.has_stopped());
}

#[test]
fn stopping_waits_no_longer_than_it_is_allowed_to() {
    let (mut server, script) = Running::scripted_with(|options| options.drain_timeout = Duration::ZERO);
    stick_at(&script, 1);
    let _stuck = server.call(CHAT, &long_request(CHAT, false));
    script.wait_until(|state| state.steps == 1);
    server.begin_to_stop();
    until(|| server.has_stopped());
    release(&script);
    until(|| matches!(server.model().stats(), Stats { running: 0, waiting: 0, .. }));
    assert_eq!(server.model().stats().steps, 1);
}

#[test]
fn metrics_have_the_names_and_types_that_scrapers_expect() {
    let (server, _) = Running::scripted();
    server.get("/absent");
    let answer = server.get("/metrics");
    assert_eq!(answer.headers["content-type"], "text/plain; version=0.0.4; charset=utf-8");
    let mut types = Vec::from_iter(answer.body.lines().filter_map(|line| line.strip_prefix("# TYPE celer_")));
    types.sort_unstable();
    let expected = [
        "accepted_tokens_total counter",
        "cached_tokens_total counter",
        "drafted_tokens_total counter",
        "generated_tokens_total counter",
        "kv_blocks gauge",
        "kv_blocks_used gauge",
        "model_memory_bytes gauge",
        "preemptions_total counter",
        "prompt_tokens_total counter",
        "request_duration_seconds histogram",
        "request_memory_bytes gauge",
        "requests_failed_total counter",
        "requests_refused_total counter",
        "requests_running gauge",
        "requests_total counter",
        "requests_waiting gauge",
        "steps_total counter",
        "time_between_tokens_seconds histogram",
        "time_to_first_token_seconds histogram",
    ];
    assert_eq!(types, expected);
    assert!(answer.body.contains(r#"celer_requests_total{model="",route="other",status="404"} 1"#));
    for bound in ["0.001", "2.5", "120", "+Inf"] {
        assert!(answer.body.contains(&format!(
            "celer_time_to_first_token_seconds_bucket{{model=\"owner/tiny\",le=\"{bound}\"}} 0\n"
        )));
    }
}
