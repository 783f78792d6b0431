//! The chat page, as one response that loads nothing else.

use axum::http::header;
use axum::response::{Html, IntoResponse, Response};

use crate::id;

const PAGE: &str = include_str!("../page/index.html");
const STYLE: &str = include_str!("../page/style.css");
const SCRIPT: &str = concat!(
    include_str!("../page/markdown.js"),
    include_str!("../page/pictures.js"),
    include_str!("../page/chat.js")
);

pub(crate) fn response() -> Response {
    // The page builds its nodes one by one. The policy has the browser refuse any other way in for markup.
    let nonce = id::fresh("");
    let policy = format!(
        "default-src 'none'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'"
    );
    let page = PAGE
        .replace("<!-- style -->", &format!("<style nonce=\"{nonce}\">{STYLE}</style>"))
        .replace("<!-- script -->", &format!("<script type=\"module\" nonce=\"{nonce}\">{SCRIPT}</script>"));
    ([(header::CONTENT_SECURITY_POLICY, policy)], Html(page)).into_response()
}
