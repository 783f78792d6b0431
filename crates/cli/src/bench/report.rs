//! A benchmark's figures, as text and as JSON.

use std::time::Duration;

use celer::{Bytes, Device, LoadOptions};
use celer_core::KernelTime;
use serde_json::{Value, json};

use super::{Args, Run};

pub(super) struct Report<'a> {
    pub(super) args: &'a Args,
    /// Those before each sequence's `--pp` tokens.
    pub(super) picture_tokens: usize,
    pub(super) options: LoadOptions,
    pub(super) device: Device,
    pub(super) runs: Vec<Run>,
    pub(super) load: Duration,
    pub(super) bytes_per_step: f64,
    pub(super) device_bytes: u64,
}

/// The speeds of one run, over the whole batch.
pub(super) struct Rates {
    pub(super) prefill_tok_s: f64,
    pub(super) decode_tok_s: f64,
    /// The weights that decoding read.
    pub(super) decode_gb_s: f64,
}

/// One rate over all the runs.
struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn in_tokens_a_second(&self) -> String {
        let Self { least, median, most } = self;
        format!("{median:9.1} tok/s ({least:.1} to {most:.1})")
    }
}

impl Report<'_> {
    pub(super) fn rates(&self, run: &Run) -> Rates {
        let rate = |amount: f64, time: Duration| if amount > 0.0 { amount / time.as_secs_f64() } else { 0.0 };
        Rates {
            prefill_tok_s: rate((self.args.batch * (self.picture_tokens + self.args.pp)) as f64, run.prefill),
            decode_tok_s: rate((self.args.batch * self.args.tg) as f64, run.decode),
            decode_gb_s: rate(run.decode_steps as f64 * self.bytes_per_step / 1e9, run.decode),
        }
    }

    fn spread(&self, rate: fn(Rates) -> f64) -> Spread {
        let mut all: Vec<_> = self.runs.iter().map(|run| rate(self.rates(run))).collect();
        all.sort_by(f64::total_cmp);
        let last = all.len() - 1;
        Spread { least: all[0], median: all[all.len() / 2].midpoint(all[last / 2]), most: all[last] }
    }

    /// The median time until every sequence has its first token.
    fn first_token_ms(&self) -> f64 {
        let tokens = self.args.batch * (self.picture_tokens + self.args.pp);
        1e3 * tokens as f64 / self.spread(|rates| rates.prefill_tok_s).median
    }

    pub(super) fn json(&self) -> Value {
        let mut figures = json!({
            "prefill_tok_s": self.spread(|rates| rates.prefill_tok_s).median,
            "decode_tok_s": self.spread(|rates| rates.decode_tok_s).median,
            "decode_gb_s": self.spread(|rates| rates.decode_gb_s).median,
            "load_s": self.load.as_secs_f64(),
            "peak_host_bytes": peak_host_bytes(),
            "peak_device_bytes": self.device_bytes,
        });
        if let Some(rate) = self.args.draft_acceptance {
            figures["imposed_draft_acceptance"] = rate.into();
        }
        if self.picture_tokens > 0 {
            figures["image_tokens"] = self.picture_tokens.into();
            figures["first_token_ms"] = self.first_token_ms().into();
        }
        figures
    }

    pub(super) fn text(&self) -> String {
        let Args { pp, tg, batch, .. } = self.args;
        let runs = self.runs.len();
        let prefill = self.spread(|rates| rates.prefill_tok_s).in_tokens_a_second();
        let decode = self.spread(|rates| rates.decode_tok_s).in_tokens_a_second();
        let bandwidth = self.spread(|rates| rates.decode_gb_s).median;
        let load = self.load.as_secs_f64();
        let host = peak_host_bytes().map_or("unknown".into(), |bytes| Bytes(bytes).to_string());
        let device = Bytes(self.device_bytes);
        let imposed = self
            .args
            .draft_acceptance
            .map(|rate| format!(", with an imposed draft acceptance of {:.0}%", 100.0 * rate));
        let imposed = imposed.unwrap_or_default();
        let picture = match self.picture_tokens {
            0 => String::new(),
            tokens => {
                format!("first   {:9.1} ms, with a picture of {tokens} tokens\n", self.first_token_ms())
            }
        };
        format!(
            "pp{pp}/tg{tg}, batch {batch}, median of {runs} runs{imposed}\n\
             {picture}prefill {prefill}\n\
             decode  {decode}, {bandwidth:.1} GB/s\n\
             load    {load:9.2} s\n\
             peak memory: host {host}, device {device}\n"
        )
    }
}

/// A table of one phase's kernels, slowest first.
pub(super) fn profile(phase: &str, mut kernels: Vec<KernelTime>) -> String {
    kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.time));
    let total: f64 = kernels.iter().map(|kernel| kernel.time.as_secs_f64()).sum();
    let width = kernels.iter().map(|kernel| kernel.name.len()).fold(phase.len(), usize::max);
    let mut table =
        format!("\n{phase:width$}  {:>9}  {:>10}  {:>10}  share\n", "launches", "total ms", "each µs");
    for KernelTime { name, launches, time } in kernels {
        let seconds = time.as_secs_f64();
        let each = 1e6 * seconds / launches as f64;
        let share = 100.0 * seconds / total;
        table +=
            &format!("{name:width$}  {launches:>9}  {:>10.2}  {each:>10.2}  {share:4.1}%\n", 1e3 * seconds);
    }
    table
}

/// The most memory that the process has had resident.
#[cfg(unix)]
pub(super) fn peak_host_bytes() -> Option<u64> {
    use nix::sys::resource::{UsageWho, getrusage};

    // Linux's `getrusage` also counts the process that started this one, so its own figure comes first.
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    if let Some(line) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
        return Some(line.split_whitespace().next()?.parse::<u64>().ok()? * 1024);
    }
    let unit = if cfg!(target_vendor = "apple") { 1 } else { 1024 };
    Some(u64::try_from(getrusage(UsageWho::RUSAGE_SELF).ok()?.max_rss()).ok()? * unit)
}

#[cfg(not(unix))]
pub(super) fn peak_host_bytes() -> Option<u64> {
    None
}
