//! The gate that every request passes.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::access::{self, Access};
use crate::error::{Api, Error};
use crate::record::{REQUEST_ID, Record};
use crate::shared::Shared;
use crate::{body, page};

/// Turns away those who may not call, and gives every error the shape of its API.
pub(crate) async fn gate(
    State((access, shared)): State<(Arc<Access>, Arc<Shared>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let record = Arc::new(Record::new(shared.clone(), &request));
    request.extensions_mut().insert(record.clone());
    let api = Api::of(&request);
    let method = request.method().clone();
    let uri = request.uri().clone();
    let asked = request.headers().get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
    let site = access.check_site(request.headers());
    let refusal = match (&site, access.check_key(request.headers())) {
        // A browser sends no key with its preflight.
        (Ok(Some(_)), _) if method == Method::OPTIONS => Some(StatusCode::NO_CONTENT.into_response()),
        (Ok(_), Ok(client)) => {
            request.extensions_mut().insert(client);
            None
        }
        _ if uri.path() == "/health" || page::serves(uri.path()) => None,
        // The page holds nothing secret, and it asks for the key.
        (Ok(_), Err(error)) if uri.path() == "/" => Some((error.status, page::response()).into_response()),
        (Ok(_), Err(error)) => Some(error.into_response()),
        (Err(error), _) => Some(error.clone().into_response()),
    };
    let mut response = match refusal {
        Some(response) => {
            body::discard(request.into_body());
            response
        }
        None => next.run(request).await,
    };
    if let Some(error) = response.extensions_mut().remove::<Error>() {
        if error.status == StatusCode::TOO_MANY_REQUESTS {
            shared.metrics.refused.inc();
        }
        response = error.to_response(api);
    }
    if let Ok(Some(origin)) = site {
        access::share(response.headers_mut(), origin, asked);
    }
    response.headers_mut().extend(record.request_id().parse().ok().map(|id| (REQUEST_ID, id)));
    // An error's message may quote the prompt, so only its status is logged.
    record.facts().status = Some(response.status());
    response
}
