//! Counters and latencies, for Prometheus.

use std::time::Duration;

use celer::{Catalog, Stats};
use prometheus::{
    Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
    Result, TextEncoder,
};

use crate::error::Error;

/// The upper bounds of the histograms' buckets, in seconds.
const BUCKETS: [f64; 15] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

/// One of an engine's figures: its name, its help and how to read it.
type Figure<T> = (&'static str, &'static str, fn(&Stats) -> T);

const GAUGES: [Figure<usize>; 4] = [
    ("requests_running", "Replies that hold a place in the batch.", |stats| stats.running),
    ("requests_waiting", "Replies in the queue.", |stats| stats.waiting),
    ("kv_blocks_used", "KV blocks that running replies hold.", |stats| stats.blocks_used),
    ("kv_blocks", "KV blocks in all.", |stats| stats.blocks_total),
];

const COUNTERS: [Figure<u64>; 7] = [
    ("prompt_tokens_total", "Prompt tokens, cached ones included.", |stats| stats.prompt_tokens),
    ("cached_tokens_total", "Prompt tokens that the prefix cache supplied.", |stats| stats.cached_tokens),
    ("generated_tokens_total", "Tokens generated.", |stats| stats.generated_tokens),
    ("drafted_tokens_total", "Draft tokens proposed.", |stats| stats.drafted_tokens),
    ("accepted_tokens_total", "Draft tokens accepted.", |stats| stats.accepted_tokens),
    ("preemptions_total", "Times that a reply gave up its KV blocks.", |stats| stats.preemptions),
    ("steps_total", "Steps of the model.", |stats| stats.steps),
];

/// What the server measures itself. The engines keep the other figures.
pub(crate) struct Metrics {
    requests: IntCounterVec,
    durations: HistogramVec,
    first_token: HistogramVec,
    between_tokens: HistogramVec,
    pub(crate) refused: IntCounter,
    failed: IntCounter,
}

/// Times the tokens of one reply.
pub(crate) struct TokenTimer {
    first_token: Histogram,
    between_tokens: Histogram,
    latest: Option<Duration>,
}

impl TokenTimer {
    /// Records a token, given its time from the start of its reply.
    pub(crate) fn token(&mut self, now: Duration) {
        match self.latest.replace(now) {
            Some(before) => self.between_tokens.observe(now.saturating_sub(before).as_secs_f64()),
            None => self.first_token.observe(now.as_secs_f64()),
        }
    }
}

impl Metrics {
    pub(crate) fn new() -> Result<Self> {
        let histogram = |name, help, labels: &[&str]| {
            HistogramVec::new(HistogramOpts::new(name, help).buckets(BUCKETS.into()), labels)
        };
        let requests = Opts::new("requests_total", "Requests that have ended.");
        Ok(Self {
            requests: IntCounterVec::new(requests, &["model", "route", "status"])?,
            durations: histogram(
                "request_duration_seconds",
                "From a request to its end.",
                &["model", "route"],
            )?,
            first_token: histogram(
                "time_to_first_token_seconds",
                "From queueing to the first token.",
                &["model"],
            )?,
            between_tokens: histogram(
                "time_between_tokens_seconds",
                "From one token to the next.",
                &["model"],
            )?,
            refused: IntCounter::new("requests_refused_total", "Requests that got a 429.")?,
            failed: IntCounter::new("requests_failed_total", "Replies that the engine could not finish.")?,
        })
    }

    pub(crate) fn request(&self, model: &str, route: &str, status: u16, time: Duration) {
        self.requests.with_label_values(&[model, route, &status.to_string()]).inc();
        self.durations.with_label_values(&[model, route]).observe(time.as_secs_f64());
    }

    pub(crate) fn token_timer(&self, model: &str) -> TokenTimer {
        TokenTimer {
            first_token: self.first_token.with_label_values(&[model]),
            between_tokens: self.between_tokens.with_label_values(&[model]),
            latest: None,
        }
    }

    /// Records a request that the engine could not finish, and gives its client's error.
    pub(crate) fn failure(&self, error: &celer::Error) -> Error {
        tracing::error!("a request failed: {error:#}");
        self.failed.inc();
        Error::internal(error)
    }

    /// The text of one scrape. Each scrape has its own registry, so that all of an engine's figures are from one moment.
    pub(crate) fn render(&self, catalog: &Catalog, reserved_bytes: usize) -> Result<String> {
        let (engines, loaded) = (catalog.stats(), catalog.loaded());
        let registry = Registry::new_custom(Some("celer".into()), None)?;
        for (name, help, read) in GAUGES {
            let gauge = IntGaugeVec::new(Opts::new(name, help), &["model"])?;
            engines
                .iter()
                .for_each(|(model, stats)| gauge.with_label_values(&[model]).set(read(stats) as i64));
            registry.register(Box::new(gauge))?;
        }
        for (name, help, read) in COUNTERS {
            let counter = IntCounterVec::new(Opts::new(name, help), &["model"])?;
            engines.iter().for_each(|(model, stats)| counter.with_label_values(&[model]).inc_by(read(stats)));
            registry.register(Box::new(counter))?;
        }
        let memory =
            IntGaugeVec::new(Opts::new("model_memory_bytes", "Memory of a loaded model."), &["model"])?;
        for model in &loaded {
            memory.with_label_values(&[model.listed.name()]).set(model.bytes as i64);
            // Its histograms then show zeros before its first reply.
            self.token_timer(model.listed.name());
        }
        registry.register(Box::new(memory))?;
        let reserved =
            IntGauge::new("request_memory_bytes", "Memory that uploads and replies have reserved.")?;
        reserved.set(reserved_bytes as i64);
        registry.register(Box::new(reserved))?;

        for histogram in [&self.durations, &self.first_token, &self.between_tokens] {
            registry.register(Box::new(histogram.clone()))?;
        }
        registry.register(Box::new(self.requests.clone()))?;
        registry.register(Box::new(self.refused.clone()))?;
        registry.register(Box::new(self.failed.clone()))?;
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}
