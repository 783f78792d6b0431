//! Runs the xtask binary on small workspaces, planting one fault at a time.

#[cfg(unix)]
mod ab;
#[cfg(unix)]
mod dist;
mod docs;
mod fixture;
mod invariants;
mod new_model;
mod tools;
mod unchanged;
