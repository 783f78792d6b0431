//! The server on a loopback port, with a tiny checkpoint or with a model that says what it is told to.

mod access;
mod agents;
mod anthropic;
mod batch;
mod bounds;
mod client;
mod fixture;
mod formats;
mod infill;
mod isolation;
mod lifecycle;
mod llama;
mod many_models;
mod ollama;
mod openai;
mod page;
mod pictures;
mod refusals;
mod responses;
mod retrieval;
mod routing;
mod scoring;
mod script;
mod stored;
