//! Counters and latencies, for Prometheus.

use std::time::Duration;

use celer::Stats;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntGauge, Registry, Result, TextEncoder};

use crate::error::Error;

/// The upper bounds of the histograms' buckets, in seconds.
const BUCKETS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

/// What the server measures itself. The engine keeps the other figures.
pub(crate) struct Metrics {
    first_token: Histogram,
    between_tokens: Histogram,
    pub(crate) refused: IntCounter,
    failed: IntCounter,
}

impl Metrics {
    pub(crate) fn new() -> Result<Self> {
        let histogram =
            |name, help| Histogram::with_opts(HistogramOpts::new(name, help).buckets(BUCKETS.into()));
        Ok(Self {
            first_token: histogram("time_to_first_token_seconds", "From queueing to the first token.")?,
            between_tokens: histogram("time_between_tokens_seconds", "From one token to the next.")?,
            refused: IntCounter::new("requests_refused_total", "Requests that got a 429.")?,
            failed: IntCounter::new("requests_failed_total", "Replies that the engine could not finish.")?,
        })
    }

    /// Records a token, given its time and that of the token before it. Both count from the start of their reply.
    pub(crate) fn token(&self, before: Option<Duration>, now: Duration) {
        match before {
            Some(before) => self.between_tokens.observe(now.saturating_sub(before).as_secs_f64()),
            None => self.first_token.observe(now.as_secs_f64()),
        }
    }

    /// Records a request that the engine could not finish, and gives its client's error.
    pub(crate) fn failure(&self, error: &celer::Error) -> Error {
        tracing::error!("a request failed: {error:#}");
        self.failed.inc();
        Error::internal(error)
    }

    /// The text of one scrape. Each scrape has its own registry, so that all the engine's figures are from one moment.
    pub(crate) fn render(&self, stats: &Stats, reserved_bytes: usize) -> Result<String> {
        let registry = Registry::new_custom(Some("celer".into()), None)?;
        registry.register(Box::new(self.first_token.clone()))?;
        registry.register(Box::new(self.between_tokens.clone()))?;
        registry.register(Box::new(self.refused.clone()))?;
        registry.register(Box::new(self.failed.clone()))?;

        let gauge = |name: &str, help: &str, value: usize| {
            let gauge = IntGauge::new(name, help)?;
            gauge.set(value as i64);
            registry.register(Box::new(gauge))
        };
        gauge("requests_running", "Replies that hold a place in the batch.", stats.running)?;
        gauge("requests_waiting", "Replies in the queue.", stats.waiting)?;
        gauge("kv_blocks_used", "KV blocks that running replies hold.", stats.blocks_used)?;
        gauge("kv_blocks", "KV blocks in all.", stats.blocks_total)?;
        gauge("request_memory_bytes", "Memory that uploads and replies have reserved.", reserved_bytes)?;

        let counter = |name: &str, help: &str, value: u64| {
            let counter = IntCounter::new(name, help)?;
            counter.inc_by(value);
            registry.register(Box::new(counter))
        };
        counter("prompt_tokens_total", "Prompt tokens, cached ones included.", stats.prompt_tokens)?;
        counter("cached_tokens_total", "Prompt tokens that the prefix cache supplied.", stats.cached_tokens)?;
        counter("generated_tokens_total", "Tokens generated.", stats.generated_tokens)?;
        counter("drafted_tokens_total", "Draft tokens proposed.", stats.drafted_tokens)?;
        counter("accepted_tokens_total", "Draft tokens accepted.", stats.accepted_tokens)?;
        counter("preemptions_total", "Times that a reply gave up its KV blocks.", stats.preemptions)?;
        counter("steps_total", "Steps of the model.", stats.steps)?;

        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
