//! Serves a [`Model`](celer::Model), or a [`Catalog`](celer::Catalog) of them, over the OpenAI, Anthropic, Ollama and
//! llama-server APIs.
//!
//! ```no_run
//! use celer_server::{Options, Server};
//!
//! let model = celer::Model::load("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let listener = std::net::TcpListener::bind("127.0.0.1:8080")?;
//! Server::new(model, listener, Options::new("smollm2"))?.run()?;
//! # anyhow::Ok(())
//! ```
//!
//! Each API is a translation, in `api`: it reads a body into a `Job`, and writes that job's `Delta`s back in
//! its own words. A request for embeddings or a ranking becomes a `PoolingJob`. The work itself is the library's, which
//! the server calls stage by stage within its memory budget.

mod access;
mod api;
mod ask;
pub mod batch;
mod body;
mod budget;
mod connection;
mod delta;
mod error;
mod fetch;
mod field;
mod gate;
mod generation;
mod handlers;
mod id;
mod incoming;
mod job;
mod limits;
mod metrics;
mod options;
mod page;
mod pooling;
mod prepare;
mod record;
mod respond;
mod routes;
mod server;
mod service;
mod shared;
mod store;
mod stream;

pub use self::fetch::ImageHost;
pub use self::options::{ApiKey, Options, Origin};
pub use self::server::Server;
