//! A benchmark's figures, as text and as JSON.

use std::time::Duration;

use celer::{Bytes, Device, LoadOptions};
use celer_core::KernelTime;
use serde_json::{Value, json};

use super::{Args, Run};

pub(super) struct Report<'a> {
    pub(super) args: &'a Args,
    pub(super) options: LoadOptions,
    pub(super) device: Device,
    pub(super) runs: Vec<Run>,
    pub(super) load: Duration,
    pub(super) bytes_per_step: f64,
    pub(super) device_bytes: u64,
}

impl Report<'_> {
    /// Prefill and decode in tokens a second over the whole batch, and decode in GB of weights a second.
    pub(super) fn rates(&self, run: &Run) -> [f64; 3] {
        let rate = |amount: f64, time: Duration| if amount > 0.0 { amount / time.as_secs_f64() } else { 0.0 };
        [
            rate((self.args.batch * self.args.pp) as f64, run.prefill),
            rate((self.args.batch * self.args.tg) as f64, run.decode),
            rate(run.decode_steps as f64 * self.bytes_per_step / 1e9, run.decode),
        ]
    }

    /// The least, the median and the greatest of each rate.
    fn spreads(&self) -> [[f64; 3]; 3] {
        std::array::from_fn(|rate| {
            let mut all: Vec<_> = self.runs.iter().map(|run| self.rates(run)[rate]).collect();
            all.sort_by(f64::total_cmp);
            [all[0], all[all.len() / 2].midpoint(all[(all.len() - 1) / 2]), all[all.len() - 1]]
        })
    }

    pub(super) fn json(&self) -> Value {
        let [prefill, decode, bandwidth] = self.spreads().map(|[_, median, _]| median);
        json!({
            "prefill_tok_s": prefill,
            "decode_tok_s": decode,
            "decode_gb_s": bandwidth,
            "load_s": self.load.as_secs_f64(),
            "peak_host_bytes": peak_host_bytes(),
            "peak_device_bytes": self.device_bytes,
        })
    }

    pub(super) fn text(&self) -> String {
        let Args { pp, tg, batch, .. } = self.args;
        let [prefill, decode, [_, bandwidth, _]] = self.spreads();
        let spread =
            |[least, median, most]: [f64; 3]| format!("{median:9.1} tok/s ({least:.1} to {most:.1})");
        let host = peak_host_bytes().map_or("unknown".into(), |bytes| Bytes(bytes).to_string());
        format!(
            "pp{pp}/tg{tg}, batch {batch}, median of {} runs\nprefill {}\ndecode  {}, {bandwidth:.1} GB/s\n\
             load    {:9.2} s\npeak memory: host {host}, device {}\n",
            self.runs.len(),
            spread(prefill),
            spread(decode),
            self.load.as_secs_f64(),
            Bytes(self.device_bytes),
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
        let (each, share) = (1e6 * seconds / launches as f64, 100.0 * seconds / total);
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
