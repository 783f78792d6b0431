//! The chat page and its files, which are all built into the binary.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use axum::Router;
use axum::http::{HeaderMap, HeaderName, StatusCode, Uri, header};
use axum::response::{Html, IntoResponse, Response};
use axum::routing::get;

use crate::error::Error;

/// Pairs the URL path of each of these files in `page/` with its bytes.
macro_rules! files {
    ($($path:literal,)*) => {
        &[$((concat!("/page/", $path), include_bytes!(concat!("../page/", $path))),)*]
    };
}

const FILES: &[(&str, &[u8])] = files![
    "scripts/api.js",
    "scripts/archive.js",
    "scripts/ask.js",
    "scripts/chat.js",
    "scripts/clipboard.js",
    "scripts/composer.js",
    "scripts/dom.js",
    "scripts/endings.js",
    "scripts/follow.js",
    "scripts/main.js",
    "scripts/markdown/convert.js",
    "scripts/markdown/literals.js",
    "scripts/markdown/maths.js",
    "scripts/markdown/memoized.js",
    "scripts/markdown/patch.js",
    "scripts/markdown/renderer.js",
    "scripts/markdown/sanitize.js",
    "scripts/markdown/view.js",
    "scripts/markdown/worker.js",
    "scripts/models.js",
    "scripts/notice.js",
    "scripts/pictures.js",
    "scripts/question-view.js",
    "scripts/reply-view.js",
    "scripts/settings-dialog.js",
    "scripts/settings.js",
    "scripts/sidebar.js",
    "scripts/storage.js",
    "scripts/text-box.js",
    "scripts/transcript.js",
    "styles/controls.css",
    "styles/layout.css",
    "styles/transcript.css",
    "vendor/dompurify/purify.min.js",
    "vendor/highlight.js/highlight.min.js",
    "vendor/idb/index.js",
    "vendor/markdown-it/LICENSE-punycode.js",
    "vendor/markdown-it/markdown-it.esm.min.mjs",
    "vendor/temml/Temml-Local.css",
    "vendor/temml/Temml.woff2",
    "vendor/temml/temml.min.js",
];

/// Whatever a model's text might get past the sanitizer, the browser runs only the page's own scripts and contacts no
/// other site. Only the sanitizer can turn a string into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src data:; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types dompurify markdown-worker";
/// A worker is governed by the policy that came with its script. The page's worker only imports other scripts.
const WORKER_POLICY: &str = "default-src 'none'; script-src 'self'";

/// It changes with any file, so that a browser never mixes the files of two builds.
static ETAG: LazyLock<String> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    FILES.hash(&mut hasher);
    format!("\"{:016x}\"", hasher.finish())
});

/// The routes of the page and of its files.
pub(crate) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new().route("/", get(async || response())).route("/page/{*file}", get(file))
}

/// Whether a path is one of the page's files. They hold nothing secret, and a browser fetches them with no key.
pub(crate) fn serves(path: &str) -> bool {
    FILES.iter().any(|&(own, _)| own == path)
}

/// The page itself.
pub(crate) fn response() -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-cache"),
        // A browser would otherwise look up the host of each link in a reply.
        (header::X_DNS_PREFETCH_CONTROL, "off"),
    ];
    (headers, Html(include_str!("../page/index.html"))).into_response()
}

async fn file(uri: Uri, request: HeaderMap) -> Response {
    let Some(&(path, bytes)) = FILES.iter().find(|&&(path, _)| path == uri.path()) else {
        return Error::new(StatusCode::NOT_FOUND, format!("the page has no file {}", uri.path()))
            .into_response();
    };
    let headers: [(HeaderName, &str); 5] = [
        (header::CONTENT_TYPE, content_type(path)),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CONTENT_SECURITY_POLICY, WORKER_POLICY),
        (header::CACHE_CONTROL, "no-cache"),
        (header::ETAG, &ETAG),
    ];
    if request.get(header::IF_NONE_MATCH).is_some_and(|tag| tag == ETAG.as_str()) {
        return (StatusCode::NOT_MODIFIED, headers).into_response();
    }
    (headers, bytes).into_response()
}

fn content_type(path: &str) -> &'static str {
    match path.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("woff2") => "font/woff2",
        _ => "text/javascript; charset=utf-8",
    }
}
