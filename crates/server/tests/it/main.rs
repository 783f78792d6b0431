//! The server on a loopback port, with a tiny checkpoint or with a model that says what it is told to.

mod access;
mod anthropic;
mod client;
mod fixture;
mod lifecycle;
mod llama;
mod openai;
mod refusals;
mod responses;
mod routing;
mod script;
