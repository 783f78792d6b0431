//! That no request takes more memory than it has reserved, and no client holds on to the server for ever.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::client::{Call, PATIENCE, each, list, with};
use crate::fixture::*;

/// The least budget. One request's replies may take 36 MiB of it, all uploads 13.5 MiB, and 384 connections are open.
fn small_server() -> Running {
    Running::scripted_with(|options| (options.request_memory, options.queue) = (Some(0), 128)).0
}

fn scored(path: &str, more: Value) -> Value {
    let scores = json!({"logprobs": true, "top_logprobs": 20, "n_probs": 20, "logit_bias": {"77": 100}});
    let count = json!({"logprobs": if path == COMPLETIONS { json!(20) } else { json!(true) }});
    with(&with(&with(&asking_at(path, "Hi", 1000), scores), count), more)
}

#[test]
fn replies_that_could_never_fit_are_refused_before_any_step() {
    let server = small_server();
    for path in [CHAT, COMPLETIONS, LLAMA, RESPONSES] {
        let refusal = server.call(path, &scored(path, json!({"n": 128}))).answer().json(400);
        assert!(refusal["error"]["message"].as_str().unwrap().contains("MiB of memory"), "{refusal}");
    }
    assert_eq!(server.metrics(["steps_total", "request_memory_bytes"]), [0.0, 0.0]);
}

#[test]
fn replies_with_no_limit_end_where_their_memory_does() {
    let server = small_server();
    let reply = server.post(
        LLAMA,
        &scored(LLAMA, json!({"n": 8, "max_tokens": null, "response_fields": ["tokens_predicted"]})),
    );
    let lengths = each(list(&reply), "/tokens_predicted");
    assert!(
        lengths.len() == 8 && lengths.iter().all(|length| (700..900).contains(&length.as_u64().unwrap())),
        "{reply}"
    );
    until(|| server.metric("request_memory_bytes") == 0.0);
}

#[test]
fn a_large_request_meets_a_429_while_others_hold_the_memory_and_a_small_one_does_not() {
    let (server, script) = Running::scripted_with(|options| options.request_memory = Some(0));
    script.edit(|state| state.stuck_at = Some(1));
    let large = scored(CHAT, json!({"n": 4, "ignore_eos": true}));
    let holder = server.call(CHAT, &large);
    server.wait_for_load(4);
    assert_eq!(server.call(CHAT, &large).answer().headers["retry-after"], "1");
    let small = server.call(CHAT, &asking("Hi", 1));
    server.wait_for_load(5);
    holder.hang_up();
    script.edit(|state| state.stuck_at = None);
    small.answer().json(200);
    until(|| server.metric("request_memory_bytes") == 0.0);
}

#[test]
fn a_small_body_of_very_many_values_is_refused_before_it_is_parsed() {
    let body = format!(r#"{{"content": "Hi", "ignored": [{}[]]}}"#, "[],".repeat(300_000));
    let refusal = small_server().request("POST /tokenize", &[], body).json(413);
    assert!(refusal["error"]["message"].as_str().unwrap().contains("memory"), "{refusal}");
}

#[test]
fn unfinished_uploads_fill_only_their_share() {
    let server = small_server();
    let upload =
        || Call::send(server.address, "POST /tokenize", &["content-length: 8000000"], &vec![b' '; 7_000_000]);
    let _stalled = [upload(), upload()];
    until(|| server.metric("request_memory_bytes") == 14e6);
    upload().answer().json(429);
    server.post(CHAT, &asking("Hi", 1));
}

#[test]
fn clients_that_stall_are_cut_off() {
    let (server, _) = Running::scripted_with(|options| options.stall_timeout = Duration::from_millis(300));
    Call::send(server.address, "POST /tokenize", &["content-length: 9"], b"{").answer().json(408);
    // Megabytes, which is more than the sockets hold.
    for streams in [true, false] {
        let mut unread = server.call(CHAT, &scored(CHAT, json!({"n": 6, "stream": streams})));
        unread.head();
        until(|| server.metrics(["request_memory_bytes", "requests_running"]) == [0.0, 0.0]);
    }
}

#[test]
fn at_the_limit_of_connections_the_quietest_gives_way_and_a_waiting_request_does_not() {
    let (server, script) =
        Running::scripted_with(|options| (options.request_memory, options.queue) = (Some(0), 8));
    script.edit(|state| state.stuck_at = Some(1));
    let waiting = server.call(CHAT, &asking("Hi", 1));
    server.wait_for_load(1);
    let mut idle = Vec::from_iter((0..400).map(|_| TcpStream::connect(server.address).unwrap()));
    server.get("/health").json(200);
    idle[0].set_read_timeout(Some(PATIENCE)).unwrap();
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    idle[399].write_all(b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n").unwrap();
    assert_eq!(idle[399].read(&mut [0]).unwrap(), 1);
    script.edit(|state| state.stuck_at = None);
    waiting.answer().json(200);
}
