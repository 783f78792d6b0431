//! The planner, as a crate outside `core` meets it.

mod adapters;
mod fixture;
mod fusion;
mod graphs;
mod providers;
