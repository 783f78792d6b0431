//! The planner, as a crate outside `core` meets it.

mod fixture;
mod fusion;
mod graphs;
mod providers;
