//! Llama 3: the whole reply is `{"name": …, "parameters": …}`. Its template leaves out the `<|python_tag|>`
//! that the model may put first.

use super::Known;
use crate::dialect::{Envelope, Pattern, Syntax};

inventory::submit! {
    Known { name: "llama3", signs: &["<|start_header_id|>", "ipython"], syntaxes, frame: None }
}

fn syntaxes() -> Vec<Syntax> {
    let mut series = Syntax::enveloped("", Envelope::new("name", "parameters"), "").within("", "; ", "");
    series.opens.push(Pattern::new("<|python_tag|>"));
    vec![series]
}
