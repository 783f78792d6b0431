//! Adds rows to a CSV file, however an editor or a spreadsheet last saved it.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::files::read_text;

/// A file that is ready for more rows.
pub struct CsvFile {
    path: PathBuf,
    /// What must come before the first new row.
    lead: String,
    line_end: &'static str,
}

impl CsvFile {
    /// Checks that the file is new, or has the columns of `header`.
    pub fn open(path: &Path, header: &str) -> Result<Self> {
        let mut text = String::new();
        let mut bytes = Vec::new();
        if path.is_file() {
            text = read_text(path)?;
            bytes = std::fs::read(path)?;
        }
        let name = path.display();
        ensure!(std::str::from_utf8(&bytes).is_ok(), "{name} is not UTF-8; save it so, or name a new file");
        let line_end = if bytes.contains(&b'\r') { "\r\n" } else { "\n" };
        let mut lead = if text.is_empty() || text.ends_with('\n') { "" } else { line_end }.to_owned();
        match text.lines().find(|line| !line.trim().is_empty()) {
            None => lead.extend([header, line_end]),
            Some(first) => {
                let same = first.trim().replace('"', "") == header;
                ensure!(same, "{name} has other columns than this version writes; name a new file");
            }
        }
        ensure!(
            !ends_in_quotes(&text),
            "{name} has a quote that is never closed; close it, or name a new file"
        );
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(
            folder.is_dir() && !path.is_dir(),
            "cannot write {name}; name a file in a folder that exists"
        );
        Ok(Self { path: path.into(), lead, line_end })
    }

    /// Writes all of the rows, or none of them.
    pub fn append<const N: usize>(self, rows: impl IntoIterator<Item = [String; N]>) -> Result<()> {
        let terminator =
            if self.line_end == "\n" { csv::Terminator::Any(b'\n') } else { csv::Terminator::CRLF };
        let mut text = csv::WriterBuilder::new().terminator(terminator).from_writer(self.lead.into_bytes());
        rows.into_iter().try_for_each(|row| text.write_record(row.map(escape_formula)))?;
        let text = text.into_inner()?;
        let written = File::options().append(true).create(true).open(&self.path).and_then(|mut file| {
            // Taking back a failed write must not take another run's rows with it. A pipe can't be locked.
            _ = file.lock();
            let length = file.metadata()?.len();
            // Half a row would corrupt the rows that are appended later.
            file.write_all(&text).inspect_err(|_| _ = file.set_len(length))
        });
        written.with_context(|| {
            format!("cannot write {}; free some space or choose another place", self.path.display())
        })
    }
}

/// Whether a reader would take a further row for the rest of a quoted field.
fn ends_in_quotes(text: &str) -> bool {
    let longer = format!("{text}\nend");
    let reader = csv::ReaderBuilder::new().has_headers(false).flexible(true).from_reader(longer.as_bytes());
    !reader.into_records().flatten().last().is_some_and(|row| row.iter().eq(["end"]))
}

/// Keeps a spreadsheet from running a field as a formula.
fn escape_formula(field: String) -> String {
    if field.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{field}") } else { field }
}
