//! Compares the rows that the output has already with the input's lines.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Totals;
use super::input::Input;
use super::lines::Line;
use super::output::{Output, without_mark};
use super::row::{Hash, Label, ROW_START, key_of};

/// The rows that stand, by their keys.
pub(super) struct Answered(HashMap<Hash, OldRow>);

struct OldRow {
    /// Its line in the output.
    number: u64,
    id: Option<Hash>,
    outcome: Outcome,
    /// Whether the input has the line that it answers.
    is_matched: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Answer,
    Refusal,
    /// The failure was the server's own, so the line is worth another try.
    Failure,
}

impl Answered {
    pub(super) fn has(&self, label: &Label) -> bool {
        self.0.contains_key(&label.key())
    }
}

/// Makes the output ready for more rows, or refuses it without changing it.
pub(super) fn reconcile(input: &Input, output: &mut Output) -> Result<(Answered, Totals)> {
    let (mut rows, torn_at) = read_rows(output, input)?;
    let (mut lines, mut is_related) = (0, false);
    let mut entries = input.entries()?;
    while let Some(entry) = entries.next()? {
        lines += 1;
        if let Some(row) = rows.get_mut(&entry.label.key()) {
            row.is_matched = row.id.is_none() || row.id == entry.label.id_hash();
            is_related = true;
        }
    }
    // An error row whose line has been corrected or deleted can go. An answer never does.
    let strays =
        rows.values().filter(|row| !row.is_matched && (row.outcome == Outcome::Answer || !is_related));
    if let Some(number) = strays.map(|row| row.number).min() {
        return Err(foreign(
            output,
            input,
            &format!("its line {number} answers a request that the input doesn't have"),
        ));
    }

    output.mend_end(torn_at).with_context(|| output.cannot_write())?;
    let count = rows.len();
    rows.retain(|_, row| row.is_matched && row.outcome != Outcome::Failure);
    if rows.len() < count {
        let stands = |line: &Line| OldRow::parse(line).is_some_and(|(key, _)| rows.contains_key(&key));
        output.retain(stands).with_context(|| output.cannot_write())?;
    }
    let failed = rows.values().filter(|row| row.outcome != Outcome::Answer).count() as u64;
    let totals = Totals { lines, done: rows.len() as u64, failed };
    Ok((Answered(rows), totals))
}

/// The rows by their keys, and where a torn last line starts.
fn read_rows(output: &Output, input: &Input) -> Result<(HashMap<Hash, OldRow>, Option<u64>)> {
    let cannot_read = || format!("cannot read {}", output.path.display());
    let no_row = |number: u64| foreign(output, input, &format!("its line {number} is not a row of results"));
    let mut lines = output.lines().with_context(cannot_read)?.ok_or_else(|| no_row(1))?;
    let mut rows = HashMap::new();
    while let Some(line) = lines.next().with_context(cannot_read)? {
        match OldRow::parse(&line) {
            Some((key, row)) => _ = rows.insert(key, row),
            None if is_torn(&line, !rows.is_empty()) && lines.next().with_context(cannot_read)?.is_none() => {
                return Ok((rows, Some(line.offset)));
            }
            None => return Err(no_row(line.number)),
        }
    }
    Ok((rows, None))
}

/// Whether a line is the start of a row. With no whole row to go by, it must start exactly as this module's do.
fn is_torn(line: &Line, follows_rows: bool) -> bool {
    let bytes = without_mark(&line.bytes);
    let starts_alike = bytes.iter().zip(ROW_START.as_bytes()).all(|(byte, expected)| byte == expected);
    // After a power cut, a file may end in zeros.
    let may_be_row = starts_alike || follows_rows && matches!(bytes.first(), Some(b'{' | 0));
    may_be_row && serde_json::from_slice::<IgnoredAny>(bytes).is_err()
}

fn foreign(output: &Output, input: &Input, reason: &str) -> anyhow::Error {
    let (output, input) = (output.path.display(), input.path.display());
    anyhow!(
        "{output} is not the output of a batch for {input}, since {reason}; choose another file, or delete it"
    )
}

impl OldRow {
    fn parse(line: &Line) -> Option<(Hash, Self)> {
        #[derive(Deserialize)]
        struct Fields {
            #[serde(default)]
            id: String,
            custom_id: Option<String>,
            response: Option<Response>,
            error: Option<IgnoredAny>,
        }
        #[derive(Deserialize)]
        struct Response {
            status_code: u16,
        }

        let row: Fields = serde_json::from_slice(without_mark(&line.bytes)).ok()?;
        let id = Hash::of_row_id(&row.id);
        let outcome = match (row.response.map(|response| response.status_code), row.error) {
            (None, None) => return None,
            _ if id.is_none() && row.custom_id.is_none() => return None,
            (Some(500..), _) => Outcome::Failure,
            (Some(200), None) => Outcome::Answer,
            _ => Outcome::Refusal,
        };
        Some((
            key_of(&row.id, row.custom_id.as_deref()),
            Self { number: line.number, id, outcome, is_matched: false },
        ))
    }
}
