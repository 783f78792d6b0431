//! Agents' conversations under published templates.

use celer_text_fixtures::published::{Published, llama_cpp_templates, templates};

#[test]
#[ignore = "needs ../shared/templates"]
fn published_templates_carry_an_agents_conversation() {
    let faults = templates().into_iter().flat_map(|Published { name, template, .. }| {
        crate::agents::faults(&template).into_iter().map(move |fault| format!("{name}: {fault}"))
    });
    assert_eq!(Vec::from_iter(faults), [""; 0]);
}

#[test]
#[ignore = "needs llama.cpp's templates"]
fn llama_cpp_templates_carry_an_agents_conversation() {
    let faults = llama_cpp_templates().into_iter().flat_map(|(name, template)| {
        crate::agents::faults(&template).into_iter().map(move |fault| format!("{name}: {fault}"))
    });
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
