//! The trace format: `#` lines, then a tab-separated row for each position that has a next token.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use celer::Logprobs;

use crate::files::read_text;

const VERSION_KEY: &str = "celer_trace";
const VERSION: &str = "1";

/// The model's prediction at one position.
pub struct Row {
    /// The true next token.
    pub target: u32,
    /// That token's negative log-probability.
    pub nll: f32,
    /// The likeliest tokens, best first. There is at least one.
    pub top: Vec<TopToken>,
}

#[derive(Clone, Copy)]
pub struct TopToken {
    pub id: u32,
    pub logit: f32,
}

/// The width is left out, so that `cmp` can compare traces of different widths.
pub fn header(model: &str, device: &str, tokens: usize) -> String {
    let model = model.replace(char::is_control, " ");
    let device = device.replace(char::is_control, " ");
    format!(
        "# {VERSION_KEY}\t{VERSION}\n# model\t{model}\n# device\t{device}\n# tokens\t{tokens}\n\
         # columns\tchunk\tpos\ttarget\tnll\ttop_ids\ttop_logits\n"
    )
}

impl Row {
    pub fn new(logits: &[f32], target: u32, top_k: usize) -> Self {
        let Logprobs { chosen, top, .. } = Logprobs::of(logits, target, top_k);
        Self {
            target,
            nll: chosen.abs(),
            top: top.iter().map(|&(id, _)| TopToken { id, logit: logits[id as usize] }).collect(),
        }
    }

    /// A chunk is a run over one cache, so there is only chunk 0.
    pub fn line(&self, position: usize) -> String {
        let ids = Vec::from_iter(self.top.iter().map(|token| token.id.to_string()));
        let logits = Vec::from_iter(self.top.iter().map(|token| format!("{:.6}", token.logit)));
        format!("0\t{position}\t{}\t{:.6}\t{}\t{}\n", self.target, self.nll, ids.join(","), logits.join(","))
    }

    fn parse(line: &str) -> Result<Self> {
        let [_, _, target, nll, ids, logits] = line.split('\t').collect::<Vec<_>>()[..] else {
            bail!("a row has six fields with tabs between them");
        };
        ensure!(ids.split(',').count() == logits.split(',').count(), "each id needs one logit");
        let mut row = Self { target: target.parse()?, nll: finite(nll)?, top: Vec::new() };
        for (id, logit) in ids.split(',').zip(logits.split(',')) {
            row.top.push(TopToken { id: id.parse()?, logit: finite(logit)? });
        }
        Ok(row)
    }
}

fn finite(text: &str) -> Result<f32> {
    text.parse().ok().filter(|value: &f32| value.is_finite()).context("a value is not a finite number")
}

/// Reads the rows of a trace file.
pub fn read(path: &Path) -> Result<Vec<Row>> {
    parse(&read_text(path)?).with_context(|| format!("cannot read the trace {}", path.display()))
}

/// A trace with no version is read too, since mlxcel writes the same rows.
pub fn parse(text: &str) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    // A spreadsheet quotes the fields that hold commas.
    for (number, line) in (1..).zip(text.replace('"', "").lines().map(str::trim)) {
        if let Some(comment) = line.strip_prefix('#') {
            let version = comment.trim().strip_prefix(VERSION_KEY).map_or(VERSION, str::trim);
            ensure!(version == VERSION, "its format is version {version}; update celer to read it");
        } else if !line.is_empty() {
            rows.push(Row::parse(line).with_context(|| format!("line {number} is not a trace's row"))?);
        }
    }
    Ok(rows)
}
