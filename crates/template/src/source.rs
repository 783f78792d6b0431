//! Rewrites the few things in a template's source that minijinja reads differently from Jinja2.

use minijinja::Error;
use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::jinja::invalid;

/// minijinja compiles a chain of operators or of `elif`s by recursion, so a long one would overflow the stack.
const MAX_CHAIN: usize = 300;

/// Line numbers are kept, and a syntax error is left for the parser to report.
pub(crate) fn adapt(template: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    // Jinja2 reads every line ending as "\n", in string literals too.
    let template = template.replace("\r\n", "\n").replace('\r', "\n");
    let (tokens, spans): (Vec<_>, Vec<_>) = tokenize(&template, false, syntax.clone())
        .map_while(Result::ok)
        .map(|(token, span)| (token, span.start_offset as usize..span.end_offset as usize))
        .unzip();

    let mut tags = tokens.split(|token| matches!(token, Token::BlockStart | Token::VariableStart));
    if tags.any(|tag| tag.iter().map(links).sum::<usize>() > MAX_CHAIN) {
        return Err(invalid(format!("an expression has more than {MAX_CHAIN} operators")));
    }
    if tokens.iter().filter(|token| matches!(token, Token::Ident("elif"))).count() > MAX_CHAIN {
        return Err(invalid(format!("it has more than {MAX_CHAIN} elif branches")));
    }

    let mut adapted = String::with_capacity(template.len());
    let mut copied = 0;
    for (index, span) in spans.into_iter().enumerate() {
        let replacement = match tokens[..=index] {
            // transformers' own block marks the assistant's text for training. It only opens a scope.
            [.., Token::BlockStart, Token::Ident("generation")] => "with".to_owned(),
            [.., Token::BlockStart, Token::Ident("endgeneration")] => "endwith".to_owned(),
            [.., Token::String(_)] => python_escapes(&template[span.clone()]),
            // The compiler works a product of constants out before any fuel is counted. It leaves filters be.
            [.., ref before, Token::Mul] if !matches!(before, Token::ParenOpen | Token::Comma) => {
                "* 1|abs *".to_owned()
            }
            _ => continue,
        };
        adapted.push_str(&template[copied..span.start]);
        adapted.push_str(&replacement);
        copied = span.end;
    }
    Ok(adapted + &template[copied..])
}

/// What a token adds to a chain of operators, once it is rewritten.
fn links(token: &Token) -> usize {
    use Token::*;
    let is_operator = matches!(
        token,
        Plus | Minus | Mul | Div | FloorDiv | Pow | Mod | Tilde | Dot | Pipe | ParenOpen | BracketOpen
    ) || matches!(token, Ident("and" | "or" | "not" | "if" | "is"));
    usize::from(is_operator) + usize::from(matches!(token, Mul))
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
