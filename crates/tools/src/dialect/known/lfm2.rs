//! LFM2, whose first templates show no call: `<|tool_call_start|>[weather(city="Paris")]<|tool_call_end|>`.

use super::Known;
use crate::dialect::Syntax;

inventory::submit! {
    Known { name: "lfm2", signs: &["List of tools: ", "<|im_start|>"], syntaxes, frame: None }
}

fn syntaxes() -> Vec<Syntax> {
    vec![Syntax::pythonic().within("<|tool_call_start|>[", ", ", "]<|tool_call_end|>")]
}
