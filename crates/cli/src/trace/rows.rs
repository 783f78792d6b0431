//! The trace format: `#` lines, then a tab-separated row for each position that has a next token.

use anyhow::{Context, Result, bail, ensure};
use celer::Logprobs;

const VERSION_KEY: &str = "celer_trace";
const VERSION: &str = "1";

pub(super) struct Row {
    /// The true next token, and its negative log-probability.
    pub(super) target: u32,
    pub(super) nll: f32,
    /// Ids and logits, best first. Never empty.
    pub(super) top: Vec<(u32, f32)>,
}

/// The width is left out, so that `cmp` can compare traces of different widths.
pub(super) fn header(model: &str, device: &str, tokens: usize) -> String {
    let [model, device] = [model, device].map(|text| text.replace(char::is_control, " "));
    format!(
        "# {VERSION_KEY}\t{VERSION}\n# model\t{model}\n# device\t{device}\n# tokens\t{tokens}\n\
         # columns\tchunk\tpos\ttarget\tnll\ttop_ids\ttop_logits\n"
    )
}

impl Row {
    pub(super) fn new(logits: &[f32], target: u32, top_k: usize) -> Self {
        let Logprobs { chosen, top, .. } = Logprobs::of(logits, target, top_k);
        Self {
            target,
            nll: chosen.abs(),
            top: top.iter().map(|&(id, _)| (id, logits[id as usize])).collect(),
        }
    }

    /// A chunk is a run over one cache, so there is only chunk 0.
    pub(super) fn line(&self, position: usize) -> String {
        let (ids, logits): (Vec<_>, Vec<_>) =
            self.top.iter().map(|(id, logit)| (id.to_string(), format!("{logit:.6}"))).unzip();
        format!("0\t{position}\t{}\t{:.6}\t{}\t{}\n", self.target, self.nll, ids.join(","), logits.join(","))
    }

    fn parse(line: &str) -> Result<Self> {
        let [_, _, target, nll, ids, logits] = line.split('\t').collect::<Vec<_>>()[..] else {
            bail!("a row has six fields with tabs between them");
        };
        ensure!(ids.split(',').count() == logits.split(',').count(), "each id needs one logit");
        let top = ids.split(',').zip(logits.split(',')).map(|(id, logit)| Ok((id.parse()?, finite(logit)?)));
        Ok(Self { target: target.parse()?, nll: finite(nll)?, top: top.collect::<Result<_>>()? })
    }
}

fn finite(text: &str) -> Result<f32> {
    text.parse().ok().filter(|value: &f32| value.is_finite()).context("a value is not a finite number")
}

/// A trace with no version is read too, since mlxcel writes the same rows.
pub(super) fn parse(text: &str) -> Result<Vec<Row>> {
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
