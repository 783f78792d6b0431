//! How the chat page and its files are served. `checks/page` uses the page in browsers.

use std::fs;
use std::path::Path;

use crate::fixture::*;

const SCRIPT: &str = "GET /page/scripts/main.js";

#[test]
fn the_page_runs_only_its_own_scripts() {
    let page = Running::scripted().0.get("/");
    let policy = &page.headers["content-security-policy"];
    assert!(policy.starts_with("default-src 'none'; script-src 'self';") && !policy.contains("unsafe"));
    assert!(policy.contains("require-trusted-types-for 'script'"));
    assert_eq!(page.headers["x-dns-prefetch-control"], "off");
}

#[test]
fn every_script_and_style_is_served_without_the_key() {
    let (server, _) = Running::scripted_with(|options| options.api_keys = vec!["key".parse().unwrap()]);
    for (folder, kind) in [("scripts", "javascript"), ("scripts/markdown", "javascript"), ("styles", "css")] {
        let files = Path::new(env!("CARGO_MANIFEST_DIR")).join("page").join(folder).read_dir().unwrap();
        for file in files.map(Result::unwrap).filter(|file| file.path().is_file()) {
            let path = format!("/page/{folder}/{}", file.file_name().display());
            let response = server.get(&path);
            assert_eq!(response.status, 200, "{path} is missing from the list in page.rs");
            assert_eq!(response.headers["content-type"], format!("text/{kind}; charset=utf-8"));
            assert_eq!(response.body, fs::read_to_string(file.path()).unwrap());
        }
    }
    assert_eq!(server.get("/page/../v1/models").status, 401);
}

#[test]
fn a_file_is_sent_again_only_to_a_browser_with_another_build() {
    let (server, _) = Running::scripted();
    let tag = &server.request(SCRIPT, &[], "").headers["etag"];
    assert_eq!(server.request(SCRIPT, &[&format!("if-none-match: {tag}")], "").status, 304);
    assert_eq!(server.request(SCRIPT, &["if-none-match: \"other\""], "").status, 200);
    assert_eq!(server.get("/page/vendor/refresh.sh").status, 404);
}
