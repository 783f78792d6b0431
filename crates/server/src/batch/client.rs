//! Sends a request through the server's routes, within the process.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http;
use celer::Catalog;
use hyper::service::Service as _;
use hyper_util::service::TowerToHyperService;

use super::input::Request;
use super::row::Response;
use crate::access::Access;
use crate::connection::Activity;
use crate::record::REQUEST_ID;
use crate::shared::Shared;
use crate::{Options, routes};

#[derive(Clone)]
pub(super) struct Client {
    routes: TowerToHyperService<Router>,
    shared: Arc<Shared>,
}

impl Client {
    pub(super) fn new(catalog: Catalog, mut options: Options) -> Result<Self> {
        // There is no one to keep out, and the output file is the log.
        options.api_keys.clear();
        options.log_requests = false;
        let access = Access::new(&options, Ipv4Addr::LOCALHOST.into());
        let shared = Arc::new(Shared::new(catalog, options)?);
        Ok(Self { routes: TowerToHyperService::new(routes::router(shared.clone(), access)), shared })
    }

    pub(super) async fn send(&self, Request { route, body }: Request) -> Result<Response> {
        let request =
            http::Request::post(route).extension(Arc::new(Activity::default())).body(Body::from(body))?;
        let (head, body) = self.routes.call(request).await?.into_parts();
        let request_id =
            head.headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).unwrap_or_default().into();
        let body = serde_json::from_slice(&to_bytes(body, usize::MAX).await?)?;
        Ok(Response { status_code: head.status.as_u16(), request_id, body })
    }

    pub(super) fn has_failed(&self) -> bool {
        self.shared.catalog.loaded().iter().any(|model| !model.is_alive)
    }
}
