//! The engine against a fake model whose logits depend on exactly the state that it reads.

mod behaviour;
mod fairness;
mod fake;
mod properties;
mod sampling;
