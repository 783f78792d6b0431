//! API keys, and pages of other sites.

use celer_server::{ApiKey, Origin};

use crate::fixture::*;

#[test]
fn a_key_guards_all_but_health() {
    let keys = ["first", "second"].map(|key| key.parse().unwrap());
    let (server, _) = Running::scripted_with(|options| options.api_keys = keys.into());
    let posts = GENERATING.iter().chain(&["/tokenize"]).map(|path| format!("POST {path}"));
    let gets =
        ["/", "/v1/models", "/props", "/metrics", "/version", "/absent"].map(|path| format!("GET {path}"));
    for line in posts.chain(gets) {
        for wrong in ["accept: */*", "authorization: Bearer firs", "authorization: first", "x-api-key: "] {
            assert_eq!(server.request(&line, &[wrong], "").status, 401, "{line} with {wrong}");
        }
        for right in ["authorization: Bearer first", "authorization: bearer second", "x-api-key: first"] {
            assert_ne!(server.request(&line, &[right], "").status, 401, "{line} with {right}");
        }
    }
    assert_eq!(server.get("/health").status, 200);
    assert_eq!(
        server.request("POST /v1/messages", &[], vec![0; 4 << 20]).json(401)["error"]["type"],
        "authentication_error"
    );
    assert!(server.get("/").body.contains("API key"), "the page asks for it");
}

#[test]
fn a_key_is_never_empty_or_printed() {
    assert!(["", " ", "clé"].iter().all(|key| key.parse::<ApiKey>().is_err()));
    assert!(!format!("{:?}", "secret".parse::<ApiKey>().unwrap()).contains("secret"));
}

#[test]
fn another_site_is_refused_before_the_model_runs() {
    let (server, script) = Running::scripted();
    let line = &format!("POST {CHAT}");
    let body = &asking("Hi", 1).to_string();
    let strangers: [&[&str]; 5] = [
        &["origin: https://other.example", "content-type: text/plain"],
        &["origin: null"],
        &["origin: http://localhost:3000", "host: localhost:8080"],
        // A site that has pointed its own name at this machine.
        &["origin: http://other.example:8080", "host: other.example:8080"],
        &["host: localhost.other.example"],
    ];
    for headers in strangers {
        for line in [line, "OPTIONS /v1/chat/completions", "GET /props"] {
            let answer = server.request(line, headers, body);
            assert!(answer.status == 403 && answer.body.contains("--allow-origin"), "{headers:?}");
            assert!(!answer.headers.contains_key("access-control-allow-origin"));
        }
    }
    assert_eq!(script.edit(|state| state.steps), 0);
    for host in ["localhost:8080", "127.0.0.1:8080", "[::1]:8080", "host.docker.internal:8080"] {
        server.request(line, &[&format!("host: {host}"), &format!("origin: http://{host}")], body).json(200);
    }
}

#[test]
fn an_allowed_site_gets_its_preflight_and_can_read_errors() {
    let (server, _) = Running::scripted_with(|options| {
        options.origins = vec!["https://Chat.example:443/".parse().unwrap()];
        options.api_keys = vec!["key".parse().unwrap()];
    });
    let origin = "origin: https://chat.example";
    let preflight =
        server.request("OPTIONS /v1/models", &[origin, "access-control-request-headers: x-api-key"], "");
    assert_eq!((preflight.status, &*preflight.headers["access-control-allow-headers"]), (204, "x-api-key"));
    for (key, status) in [("x-api-key: key", 200), ("x-api-key: wrong", 401)] {
        let answer = server.request("GET /v1/models", &[origin, key], "");
        assert_eq!(
            (answer.status, &*answer.headers["access-control-allow-origin"]),
            (status, "https://chat.example")
        );
    }
    server.request("GET /v1/models", &["origin: http://chat.example", "x-api-key: key"], "").json(403);
    assert!(
        ["chat.example", "https://*.example", "https://a/b"]
            .iter()
            .all(|text| text.parse::<Origin>().is_err())
    );
}
