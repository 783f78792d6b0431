//! Rewrites the few things in a template's source that minijinja reads differently from Jinja2.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::operators::BOUNDED;

/// Line numbers are kept, and a syntax error is left for the parser to report.
pub(super) fn adapt(template: &str, syntax: &SyntaxConfig) -> String {
    // Jinja2 reads every line ending as "\n", in string literals too.
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    let (tokens, spans): (Vec<_>, Vec<_>) = tokenize(&template, false, syntax.clone())
        .map_while(Result::ok)
        .map(|(token, span)| (token, span.start_offset as usize..span.end_offset as usize))
        .unzip();

    let mut adapted = String::with_capacity(template.len());
    let mut copied = 0;
    let mut in_store = false;
    for (index, span) in spans.into_iter().enumerate() {
        use Token::{Assign, BlockEnd, BlockStart, Dot, Ident};
        let spelling = &template[span.clone()];
        let replacement = match tokens[..=index] {
            // transformers' own block marks the assistant's text for training. It only opens a scope.
            [.., BlockStart, Ident("generation")] => "with".to_owned(),
            [.., BlockStart, Ident("endgeneration")] => "endwith".to_owned(),
            // A namespace is the only way to carry a value around a loop, and so to nest it without end.
            [.., BlockStart, Ident("set"), Ident(_), Dot, Ident(_), Assign] => {
                in_store = true;
                "= (".to_owned()
            }
            [.., BlockEnd] if std::mem::take(&mut in_store) => format!(") | {BOUNDED} {spelling}"),
            [.., Token::String(_)] => python_escapes(spelling),
            _ => continue,
        };
        adapted.push_str(&template[copied..span.start]);
        adapted.push_str(&replacement);
        copied = span.end;
    }
    adapted + &template[copied..]
}

/// Respells the escapes of a string literal that mean something else in Python.
fn python_escapes(mut literal: &str) -> String {
    let mut respelled = String::new();
    while let Some((before, after)) = literal.split_once('\\') {
        let (escape, rest) = after.split_at(after.chars().next().map_or(0, char::len_utf8));
        respelled.push_str(before);
        literal = rest;
        let wide = || char::from_u32(u32::from_str_radix(rest.get(..8)?, 16).ok()?);
        match escape {
            "\n" => {}
            "/" => respelled.push_str(r"\\/"),
            "a" => respelled.push_str(r"\x07"),
            "v" => respelled.push_str(r"\x0b"),
            "U" if wide().is_some() => {
                let mut units = [0; 2];
                let units = wide().unwrap_or_default().encode_utf16(&mut units);
                respelled.extend(units.iter().map(|unit| format!("\\u{unit:04x}")));
                literal = &rest[8..];
            }
            _ => respelled.extend(["\\", escape]),
        }
    }
    respelled + literal
}
