//! The requests that are under way. There are as many as the server has room for.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use axum::http::StatusCode;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};

use super::client::Client;
use super::input::Request;
use super::row::{Label, Response, Row};

/// No more bodies are read while those in the window take this much.
const MAX_BODY_BYTES: usize = 64 << 20;
/// The engine frees a finished reply's place a moment after its response is written.
const RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_TRIES_ALONE: u32 = 50;

pub(super) struct Window {
    client: Client,
    running: FuturesUnordered<LocalBoxFuture<'static, (Label, Request, Result<Response>)>>,
    /// Those that the server was too busy for, and any that came after them.
    waiting: VecDeque<(Label, Request)>,
    body_bytes: usize,
    /// How many may run now. It shrinks when the server is busy, and grows by one with each row.
    width: usize,
    max_width: usize,
}

impl Window {
    pub(super) fn new(client: Client, width: usize) -> Self {
        let (running, waiting) = Default::default();
        Self { client, running, waiting, body_bytes: 0, width, max_width: width }
    }

    pub(super) fn is_full(&self) -> bool {
        self.running.len() + self.waiting.len() >= self.width || self.body_bytes >= MAX_BODY_BYTES
    }

    pub(super) fn start(&mut self, label: Label, request: Request) {
        self.body_bytes += request.body.len();
        self.waiting.push_back((label, request));
    }

    /// The row of the next request to finish, unless there is none. A failure that is not its own is never a row.
    pub(super) async fn next_row(&mut self) -> Result<Option<Row>> {
        let mut tries_alone = 0;
        loop {
            self.send_waiting();
            let Some((label, request, response)) = self.running.next().await else { return Ok(None) };
            let response = response?;
            let status = StatusCode::from_u16(response.status_code)?;
            if status == StatusCode::SERVICE_UNAVAILABLE
                || status != StatusCode::OK && self.client.has_failed()
            {
                bail!(
                    "the model has failed ({}); the rows so far are kept, and another run will go on",
                    response.error().1
                );
            }
            if status != StatusCode::TOO_MANY_REQUESTS {
                self.body_bytes -= request.body.len();
                self.width = (self.width + 1).min(self.max_width);
                return Ok(Some(Row::of_response(label, response)));
            }
            self.waiting.push_back((label, request));
            self.width = self.running.len().max(1);
            if self.running.is_empty() {
                tries_alone += 1;
                ensure!(
                    tries_alone < MAX_TRIES_ALONE,
                    "a request is refused even alone: {}",
                    response.error().1
                );
                tokio::time::sleep(RETRY_DELAY).await;
            }
        }
    }

    fn send_waiting(&mut self) {
        while self.running.len() < self.width
            && let Some((label, request)) = self.waiting.pop_front()
        {
            let client = self.client.clone();
            self.running.push(Box::pin(async move {
                let response = client.send(request.clone()).await;
                (label, request, response)
            }));
        }
    }
}
