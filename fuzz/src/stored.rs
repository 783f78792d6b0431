//! The formats that celer writes and reads again: traces, dumps of logits and benchmark logs.

use arbitrary::{Arbitrary, Unstructured};
use celer_cli::formats::trace::{self, Row};
use celer_cli::formats::{CsvFile, Logits};
use serde_json::{Value, json};

use crate::edit::{edit_bytes, edit_text, repeat};
use crate::folder::Folder;

const TRACE: &str = include_str!("../../crates/cli/tests/samples/trace-v1.tsv");
const LOG: &str = include_str!("../../crates/cli/tests/samples/bench-v1.csv");
const WORDS: &[&str] = &[
    "\t",
    ",",
    "\"",
    "\n",
    "\r\n",
    "\r",
    " ",
    "#",
    "\u{FEFF}",
    "-",
    ".",
    "0",
    "9",
    "e38",
    "inf",
    "NaN",
    "celer_trace",
];

fn edited(sample: &[u8], u: &mut Unstructured) -> arbitrary::Result<Vec<u8>> {
    let mut bytes = sample.to_vec();
    repeat(u, |u| match String::from_utf8(bytes.clone()) {
        Ok(mut text) if u.ratio(7, 8)? => edit_text(&mut text, WORDS, u).map(|()| bytes = text.into()),
        _ => edit_bytes(&mut bytes, u),
    })?;
    Ok(bytes)
}

/// A file for `logit-trace --compare`.
#[derive(Debug)]
pub struct Trace(Vec<u8>);

impl Arbitrary<'_> for Trace {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        if u.arbitrary()? {
            return edited(TRACE.as_bytes(), u).map(Self);
        }
        let tensors =
            json!({"tokens": {"dtype": "I32", "shape": [2]}, "logits": {"dtype": "F32", "shape": [2, 3]}});
        let folder = Folder::of(&json!({"dump.safetensors": tensors}));
        edited(&std::fs::read(folder.path().join("dump.safetensors")).unwrap(), u).map(Self)
    }
}

impl Trace {
    /// A dump has a row for each token, and a trace's rows survive being written and read again.
    pub fn check(&self) -> bool {
        let folder = Folder::of(&Value::Null);
        let path = folder.write("trace", &self.0);
        if let Ok(Logits { tokens, rows }) = Logits::read(&path) {
            assert_eq!(tokens.len(), rows.len());
            assert!(!Row::new(&rows[0], 0, 8).top.is_empty());
            return true;
        }
        let Ok(rows) = trace::read(&path) else { return false };
        let lines: String = rows.iter().map(|row| row.line(0)).collect();
        let again = trace::parse(&(trace::header("a\nb", "", rows.len()) + &lines)).unwrap();
        let ids = |row: &Row| (row.target, Vec::from_iter(row.top.iter().map(|token| token.id)));
        assert!(again.iter().map(ids).eq(rows.iter().map(ids)));
        assert!(rows.iter().all(|row| row.nll.is_finite() && !row.top.is_empty()));
        true
    }
}

/// A file for `bench --csv`.
#[derive(Debug)]
pub struct CsvLog(Vec<u8>);

impl Arbitrary<'_> for CsvLog {
    fn arbitrary(u: &mut Unstructured) -> arbitrary::Result<Self> {
        edited(u.choose(&[LOG, ""])?.as_bytes(), u).map(Self)
    }
}

impl CsvLog {
    /// What was there stays, and a CSV reader finds the new row whole after it.
    pub fn check(&self) -> bool {
        let folder = Folder::of(&Value::Null);
        let path = folder.write("log.csv", &self.0);
        let Ok(log) = CsvFile::open(&path, LOG.lines().next().unwrap()) else { return false };
        let row = ["1", "a \"b\",\nc"];
        log.append([row.map(String::from)]).unwrap();
        let after = std::fs::read(&path).unwrap();
        assert!(after.starts_with(&self.0));
        let reader = csv::ReaderBuilder::new().flexible(true).from_reader(&after[..]);
        assert_eq!(reader.into_records().last().unwrap().unwrap(), row[..]);
        true
    }
}
