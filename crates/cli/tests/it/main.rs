//! The real binary, run as a user runs it.

mod adapters;
mod bad_input;
mod batch;
mod bench;
mod chat;
mod doctor;
mod embed;
mod files;
mod fixture;
mod generate;
mod gguf;
mod heads;
mod inputs;
mod pictures;
mod run;
mod serve;
mod stand_in;
mod tools;
mod trace;
