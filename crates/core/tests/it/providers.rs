//! How a provider is chosen, and what is said when none can be.

use celer_core::{Abilities, PlanOptions, ops, require};

use crate::fixture::{Model, abilities, provide};

provide!("tuned", 10, |query| require(query.abilities.has("simd"), "needs SIMD"), [ATTENTION]);
provide!("rival", 10, |_| Ok(()), [ATTENTION]);

fn with_simd(abilities: Abilities) -> Abilities {
    Abilities { features: vec!["simd"], ..abilities }
}

/// The name of attention's provider, and the plan in words.
fn attention(abilities: &Abilities, prefer: Option<&'static str>) -> (&'static str, String) {
    let plan = Model::default().plan(abilities, &PlanOptions { prefer, ..PlanOptions::default() }).unwrap();
    let call = plan.calls().find(|call| call.node.op == ops::ATTENTION.name).unwrap();
    (call.provider.name, plan.to_string())
}

fn refusal(abilities: &Abilities) -> String {
    Model::default().plan(abilities, &PlanOptions::default()).err().unwrap().to_string()
}

#[test]
fn the_highest_priority_that_supports_a_node_wins_and_the_plan_says_why() {
    let device = abilities(&["plain", "mixing", "tuned"]);
    let (name, plan) = attention(&device, None);
    assert_eq!(name, "mixing");
    assert!(plan.contains("not tuned: needs SIMD"), "{plan}");
    assert_eq!(attention(&with_simd(device.clone()), None).0, "tuned");
    assert_eq!(attention(&with_simd(device), Some("mixing")).0, "mixing");
}

#[test]
fn a_tie_is_an_error_only_between_providers_that_both_apply() {
    let device = abilities(&["plain", "mixing", "tuned", "rival"]);
    assert_eq!(attention(&device, None).0, "rival");
    let error = refusal(&with_simd(device));
    assert!(error.contains("`rival` and `tuned` tie for op `attention`"), "{error}");
}

#[test]
fn one_error_lists_every_op_that_has_no_provider() {
    let error = refusal(&abilities(&["plain", "tuned"]));
    assert!(error.contains("attention (tuned: needs SIMD), gated, kv_append, rope."), "{error}");
}
