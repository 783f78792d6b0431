//! Mistral from Small 3.2 on: `[TOOL_CALLS]name[ARGS]{…}`. Whether a model writes an id after the name does not
//! follow from its template.

use super::Known;
use crate::dialect::{ID, NAME, Pattern, Syntax};

inventory::submit! {
    Known { name: "mistral", signs: &["[TOOL_CALLS]", "[ARGS]"], syntaxes, frame: None }
}

fn syntaxes() -> Vec<Syntax> {
    let mut call = Syntax::new(&format!("[TOOL_CALLS]{NAME}"), "");
    call.head = call.head + &Pattern::either(&["[ARGS]", &format!("[CALL_ID]{ID}[ARGS]")]);
    vec![call]
}
