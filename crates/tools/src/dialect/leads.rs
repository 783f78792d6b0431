//! The ways in which a series of calls may start: the dialect's own, and those that small models slip into.

use super::pattern::is_marker;
use super::{Envelope, Pattern, Piece, Syntax};

/// All that stands before the first call's arguments.
#[derive(Debug)]
pub(crate) struct Lead {
    pub(crate) pattern: Pattern,
    pub(crate) syntax: Syntax,
    /// It is too slight to tell a call by, so the name must be a tool's.
    pub(crate) needs_known_name: bool,
}

impl Lead {
    /// The dialect's own. One with no marker counts only at the start of a message.
    pub(super) fn own(syntaxes: &[Syntax]) -> Vec<Self> {
        syntaxes.iter().flat_map(Self::of).collect()
    }

    /// The slips that still plainly mean a call: outer tags left out, and JSON in place of the dialect's own form.
    pub(super) fn slips(syntaxes: &[Syntax]) -> Vec<Self> {
        let mut slips = Vec::new();
        for Self { pattern, syntax, .. } in Self::own(syntaxes) {
            let inner = |pattern| Self { pattern, syntax: syntax.clone(), needs_known_name: true };
            slips.extend(without_outer_tags(&pattern).map(inner));
            slips.extend(
                pattern.marker().into_iter().flat_map(|marker| Self::of(&plain_json(marker, &syntax))),
            );
        }
        slips.extend(syntaxes.first().into_iter().flat_map(|syntax| Self::of(&plain_json("", syntax))));
        slips
    }

    fn of(syntax: &Syntax) -> Vec<Self> {
        let lead = |pattern: Pattern| {
            let is_tagged =
                pattern.marker().is_some() && pattern.texts().iter().any(|text| text.contains(['<', '[']));
            Self { pattern, syntax: syntax.clone(), needs_known_name: !is_tagged }
        };
        syntax.leads().map(lead).collect()
    }
}

/// The lead from each of its later tags, as long as that comes before the tool's name.
fn without_outer_tags(lead: &Pattern) -> impl Iterator<Item = Pattern> {
    let pieces = lead.trimmed();
    let fixed = pieces.iter().take_while(|piece| matches!(piece, Piece::Text(_) | Piece::Gap(_))).count();
    let is_tag =
        |piece: &Piece| matches!(piece, Piece::Text(text) if text.starts_with('<') && is_marker(text));
    (1..fixed).filter(move |&at| is_tag(&pieces[at])).map(|at| Pattern(pieces[at..].to_vec()))
}

/// JSON objects that name their tool, alone or in a list or a code fence, after the dialect's `marker`.
fn plain_json(marker: &str, own: &Syntax) -> Syntax {
    let fence = if marker.is_empty() { Pattern::default() } else { Pattern::either(&["```json", "```", ""]) };
    let open =
        Pattern::new(marker) + &Pattern::gap() + &fence + &Pattern::gap() + &Pattern::either(&["[", ""]);
    let close = Pattern::new(if marker.is_empty() { "] " } else { "] ``` " }) + &own.trail();
    Syntax {
        opens: vec![open],
        separator: Some(Pattern::either(&[",", ";", ""])),
        close,
        ..Syntax::enveloped("", Envelope::new("name", "arguments"), "")
    }
}
