//! Tests of the engine against a fake model, whose logits depend on exactly the state that it reads.

mod constraints;
mod drafting;
mod fairness;
mod fake_head;
mod fake_model;
mod fake_program;
mod fake_tower;
mod harness;
mod heads;
mod pictures;
mod prefix_cache;
mod properties;
mod sampling;
mod scheduling;
mod scoring;
