//! gpt-oss: a reply is a series of messages, each with a header that names its channel and its recipient.
//!
//! `<|channel|>analysis<|message|>…<|end|><|start|>assistant<|channel|>final<|message|>…<|return|>`
//!
//! The model puts the recipient after the channel, and the template puts it before.

use super::Known;
use crate::dialect::{Frame, NAME, Pattern, Piece, Syntax};

const END: &str = "<|end|>";
const CALL: &str = "<|call|>";
const NEXT: &str = "<|start|>assistant";

inventory::submit! {
    Known { name: "harmony", signs: &["<|start|>", "<|channel|>", "<|message|>"], syntaxes, frame: Some(frame) }
}

/// A header ends with the type of its content, if it has one.
fn header(start: Pattern) -> Pattern {
    // A word needs its space, or it would be read as the end of a tool's name.
    let word = |text: &str| Pattern::from(Piece::Text(text.into()));
    let types = vec![Pattern::default(), Pattern::new(" <|constrain|>json"), word(" json"), word(" code")];
    start + &Piece::Either(types).into() + &Pattern::gap() + &Pattern::new("<|message|>")
}

fn syntaxes() -> Vec<Syntax> {
    let recipient = Pattern::new(&format!(" to=functions.{NAME}"));
    let channel = Pattern::new("<|channel|>") + &Pattern::either(&["commentary", "analysis"]);
    let call =
        |start| Syntax { head: header(start), ..Syntax::new("", "").within("", &[END, NEXT].concat(), CALL) };
    vec![call(recipient.clone() + &channel), call(channel + &recipient)]
}

fn frame() -> Frame {
    let answer = |channel| header(Pattern::new(&format!("<|channel|>{channel}")));
    Frame {
        next_message: NEXT.into(),
        answer_opens: vec![answer("commentary"), answer("final")],
        breaks: [END, NEXT, CALL, "<|return|>"].map(String::from).into(),
        ..Frame::new("<|channel|>analysis<|message|>", END)
    }
}
