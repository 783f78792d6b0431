//! DeepSeek V3 and R1, whose templates mostly can't show a call: `function`, the name and a fenced block of JSON.

use super::Known;
use crate::dialect::{NAME, Syntax};

inventory::submit! {
    Known { name: "deepseek-v3", signs: &["<｜tool▁sep｜>", "```json"], syntaxes, frame: None }
}

fn syntaxes() -> Vec<Syntax> {
    let head = format!("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n");
    let call = Syntax::new(&head, "\n```<｜tool▁call▁end｜>");
    vec![call.within("<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>")]
}
