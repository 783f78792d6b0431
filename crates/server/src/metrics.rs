//! Counters and latencies, in Prometheus's text format.

use std::fmt::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use celer::Stats;

/// The buckets' upper bounds, in seconds.
const BOUNDS: [f64; 16] = [
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    120.0,
    f64::INFINITY,
];

#[derive(Default)]
pub(crate) struct Metrics {
    first_token: Histogram,
    between_tokens: Histogram,
    refused: AtomicU64,
    failed: AtomicU64,
}

impl Metrics {
    /// Notes a token, with the times of it and of the one before, counted from their request.
    pub(crate) fn token(&self, before: Option<Duration>, now: Duration) {
        match before {
            Some(before) => self.between_tokens.add(now.saturating_sub(before)),
            None => self.first_token.add(now),
        }
    }

    pub(crate) fn refused(&self) {
        self.refused.fetch_add(1, Relaxed);
    }

    pub(crate) fn failed(&self) {
        self.failed.fetch_add(1, Relaxed);
    }

    pub(crate) fn render(&self, stats: &Stats, reserved_bytes: usize) -> String {
        let gauges = [
            ("requests_running", "Replies that hold a place in the batch.", stats.running),
            ("requests_waiting", "Replies in the queue.", stats.waiting),
            ("kv_blocks_used", "KV blocks that running replies hold.", stats.blocks_used),
            ("kv_blocks", "KV blocks in all.", stats.blocks_total),
            ("request_memory_bytes", "Memory that uploads and replies have reserved.", reserved_bytes),
        ];
        let counters = [
            ("requests_refused_total", "Requests that got a 429.", self.refused.load(Relaxed)),
            ("requests_failed_total", "Replies that the engine could not finish.", self.failed.load(Relaxed)),
            ("prompt_tokens_total", "Prompt tokens, cached ones included.", stats.prompt_tokens),
            ("cached_tokens_total", "Prompt tokens that the prefix cache supplied.", stats.cached_tokens),
            ("generated_tokens_total", "Tokens generated.", stats.generated_tokens),
            ("drafted_tokens_total", "Tokens guessed ahead.", stats.drafted_tokens),
            ("accepted_tokens_total", "Guesses that were right.", stats.accepted_tokens),
            ("preemptions_total", "Times that a reply gave up its KV blocks.", stats.preemptions),
            ("steps_total", "Steps of the model.", stats.steps),
        ];
        let gauges = gauges.map(|(name, help, value)| ("gauge", (name, help, value as u64)));
        let mut text = String::new();
        for (kind, (name, help, value)) in
            gauges.into_iter().chain(counters.map(|counter| ("counter", counter)))
        {
            describe(&mut text, name, help, kind);
            _ = writeln!(text, "celer_{name} {value}");
        }
        self.first_token.render(
            &mut text,
            "time_to_first_token_seconds",
            "From queueing to the first token.",
        );
        self.between_tokens.render(&mut text, "time_between_tokens_seconds", "From one token to the next.");
        text
    }
}

fn describe(text: &mut String, name: &str, help: &str, kind: &str) {
    _ = writeln!(text, "# HELP celer_{name} {help}\n# TYPE celer_{name} {kind}");
}

#[derive(Default)]
struct Histogram {
    counts: [AtomicU64; BOUNDS.len()],
    microseconds: AtomicU64,
}

impl Histogram {
    fn add(&self, time: Duration) {
        self.counts[BOUNDS.partition_point(|&bound| bound < time.as_secs_f64())].fetch_add(1, Relaxed);
        self.microseconds.fetch_add(time.as_micros() as u64, Relaxed);
    }

    fn render(&self, text: &mut String, name: &str, help: &str) {
        describe(text, name, help, "histogram");
        let mut total = 0;
        for (bound, count) in BOUNDS.iter().zip(&self.counts) {
            total += count.load(Relaxed);
            let bound = if bound.is_finite() { bound.to_string() } else { "+Inf".into() };
            _ = writeln!(text, "celer_{name}_bucket{{le=\"{bound}\"}} {total}");
        }
        let sum = self.microseconds.load(Relaxed) as f64 / 1e6;
        _ = writeln!(text, "celer_{name}_sum {sum}\nceler_{name}_count {total}");
    }
}
