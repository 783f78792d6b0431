//! Granite 3, whose templates show no call: `<|tool_call|>[{"name": …, "arguments": …}]`.

use super::Known;
use crate::dialect::{Envelope, Pattern, Syntax};

inventory::submit! {
    Known { name: "granite", signs: &["<|start_of_role|>"], syntaxes, frame: None }
}

fn syntaxes() -> Vec<Syntax> {
    let call = Syntax::enveloped("", Envelope::new("name", "arguments"), "");
    let mut series = call.within("<|tool_call|>[", ", ", "]");
    // Granite 3.1 often spells the opener without bars.
    series.opens.push(Pattern::new("<tool_call>["));
    vec![series]
}
