//! `celer bench`: prefill and decode speed, through the same engine as every other command.

mod csv;
mod picture;
mod report;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use celer::{Loader, SamplingOptions, Settings};
use celer_engine::{EncodedText, EngineCore, PoolRequest, Request, Update};

use self::csv::Csv;
use self::picture::Picture;
use self::report::Report;
use crate::args::{DraftArgs, LoadArgs, ModelArg, SamplingArgs, VisionArgs, count, count_or_zero, sequences};
use crate::inputs::Inputs;

/// Enough decode steps to reach a steady state.
const WARM_UP_TOKENS: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    model: ModelArg,
    /// Tokens to prefill in each sequence
    #[arg(long, value_name = "N", default_value = "512", value_parser = count())]
    pp: usize,
    /// Put this picture before those tokens. Decoding and encoding it count as prefill
    #[arg(long, value_name = "FILE", conflicts_with = "csv")]
    image: Option<PathBuf>,
    /// Tokens to decode after them. A model that embeds or reranks decodes none
    #[arg(long, value_name = "N", default_value = "128", value_parser = count_or_zero())]
    tg: usize,
    /// Sequences at once
    #[arg(long, value_name = "N", default_value = "1", value_parser = sequences())]
    batch: usize,
    /// Timed runs, after a warm-up
    #[arg(long, value_name = "N", default_value = "3", value_parser = count())]
    runs: usize,
    /// Print the medians as JSON
    #[arg(long)]
    json: bool,
    /// Append a row for each run to this file
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Give the time and launches of each kernel, from one more run
    #[arg(long)]
    profile: bool,
    /// Take each draft token to be right with this chance, from 0 to 1, whatever it is
    #[arg(long, value_name = "RATE", value_parser = parse_rate, conflicts_with_all = ["csv", "no_draft"])]
    draft_acceptance: Option<f64>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    vision: VisionArgs,
    #[command(flatten)]
    draft: DraftArgs,
    #[command(flatten)]
    load: LoadArgs,
}

fn parse_rate(text: &str) -> Result<f64> {
    let rate = text.parse()?;
    ensure!((0.0..=1.0).contains(&rate), "it must be from 0 to 1");
    Ok(rate)
}

/// The times of one run.
struct Run {
    prefill: Duration,
    decode: Duration,
    decode_steps: u64,
}

pub(crate) fn run(mut args: Args, settings: Settings) -> Result<()> {
    args.sampling.check()?;
    let csv = args.csv.as_deref().map(Csv::open).transpose()?;
    let mut options = args.load.options(settings);
    options.sequences = args.batch;
    options.image_tokens = args.vision.image_tokens_if(args.image.is_some());
    options.speculation = args.draft.speculation(options.synthetic && args.draft_acceptance.is_none());
    // Prefill samples one token, and each decode step another. The last is never fed.
    let fed = args.pp + args.tg;
    if options.context == Some(fed) {
        options.context = Some(fed + 1);
    }
    if let Some(log) = &args.csv {
        let is_earlier_log = Csv::is_at(log);
        Inputs::of_model(&args.model.path, &options)?.protect_from("--csv", log, is_earlier_log)?;
    }

    let start = Instant::now();
    let loader = Loader::open(&args.model.path, options.clone())?;
    if !loader.generates() {
        args.tg = 0;
    }
    let picture = args.image.as_deref().map(|path| Picture::open(path, &loader)).transpose()?;
    let picture_tokens = picture.as_ref().map_or(0, Picture::tokens);
    let (context, length) =
        (loader.context(), if loader.generates() { picture_tokens + fed + 1 } else { args.pp });
    ensure!(
        length <= context,
        "--pp and --tg make {} tokens, too many for a context of {context}; raise --ctx-size",
        picture_tokens + args.pp + args.tg
    );
    if !loader.drafts() {
        ensure!(
            args.draft_acceptance.is_none(),
            "--draft-acceptance needs draft tokens, but the model has no draft head; add --draft-model"
        );
        options.speculation = None;
    }
    let device = loader.device().clone();
    let bytes_per_step = loader.bytes_per_step(args.batch)?;
    let mut engine = EngineCore::from(loader.for_length(length).engine()?);
    let load = start.elapsed();
    ensure!(length <= engine.context(), NO_ROOM);
    if let Some(rate) = args.draft_acceptance {
        engine.impose_acceptance(rate as f32);
    }

    let mut bench = Bench { engine: &mut engine, args: &args, picture };
    bench.run(args.tg.min(WARM_UP_TOKENS))?;
    let runs = (0..args.runs).map(|_| bench.run(args.tg)).collect::<Result<_>>()?;
    let stats = bench.engine.stats();
    let device_bytes = bench.engine.program().device_bytes();
    let report =
        Report { args: &args, picture_tokens, options, device, runs, load, bytes_per_step, device_bytes };
    if let Some(csv) = csv {
        csv.append(&report)?;
    }
    if args.json {
        outln!("{}", report.json())?
    } else {
        out!("{}", report.text())?
    }
    if stats.drafted_tokens > 0 {
        let label = if args.draft_acceptance.is_some() { ", as imposed" } else { "" };
        tracing::info!("drafts: {} of {} accepted{label}", stats.accepted_tokens, stats.drafted_tokens);
    }
    if args.profile {
        let tables = bench.profile()?;
        if args.json { notice!("{tables}") } else { out!("{tables}")? }
    }
    Ok(())
}

const NO_ROOM: &str =
    "the KV cache can't hold the whole batch; lower --batch, --pp or --tg, or raise --kv-memory";

struct Bench<'a> {
    engine: &'a mut EngineCore,
    args: &'a Args,
    picture: Option<Picture>,
}

impl Bench<'_> {
    fn run(&mut self, tg: usize) -> Result<Run> {
        let prefill = self.prefill(tg)?;
        let steps = self.engine.stats().steps;
        let decode = self.decode(tg)?;
        Ok(Run { prefill, decode, decode_steps: self.engine.stats().steps - steps })
    }

    fn profile(&mut self) -> Result<String> {
        self.engine.program().start_profile();
        self.prefill(self.args.tg)?;
        let prefill = report::profile("prefill", self.engine.program().finish_profile()?);
        self.engine.program().start_profile();
        self.decode(self.args.tg)?;
        Ok(prefill + &report::profile("decode", self.engine.program().finish_profile()?))
    }

    /// The time until every sequence has its first token, or its vector.
    fn prefill(&mut self, tg: usize) -> Result<Duration> {
        if !self.engine.gives_logits() {
            return self.pool();
        }
        let mut sampling = self.args.sampling.over(&SamplingOptions::default());
        let mut tokens = pseudo_random_tokens(self.engine.vocab());
        let start = Instant::now();
        for sequence in 0..self.args.batch {
            let mut request = Request::new(tokens.by_ref().take(self.args.pp).collect(), 1 + tg);
            if let Some(picture) = &self.picture {
                picture.add_to(&mut request)?;
            }
            sampling.seed = Some(sampling.seed.unwrap_or(0).wrapping_add(sequence as u64));
            let adapter = self.adapter_of(sequence);
            self.engine.add(Request { sampling: sampling.clone(), adapter, ..request })?;
        }
        let preparation = if self.picture.is_some() { start.elapsed() } else { Duration::ZERO };
        self.engine.hold_replies(true);
        Ok(preparation + self.time(self.args.batch)?)
    }

    fn pool(&mut self) -> Result<Duration> {
        let mut tokens = pseudo_random_tokens(self.engine.vocab());
        let requests = self.engine.adapters().clamp(1, self.args.batch);
        for first in 0..requests {
            let text = |_| EncodedText {
                tokens: tokens.by_ref().take(self.args.pp).collect(),
                ..EncodedText::default()
            };
            self.engine.add_pooling(PoolRequest {
                texts: (first..self.args.batch).step_by(requests).map(text).collect(),
                answers: Vec::new(),
                adapter: self.adapter_of(first),
            })?;
        }
        self.time(self.args.batch)
    }

    /// The sequences take the named adapters in turn, if there are any.
    fn adapter_of(&self, sequence: usize) -> Option<usize> {
        sequence.checked_rem(self.engine.adapters())
    }

    fn decode(&mut self, tg: usize) -> Result<Duration> {
        self.engine.hold_replies(false);
        self.time(self.args.batch * tg)
    }

    /// Steps until the engine has given this many tokens or vectors.
    fn time(&mut self, mut tokens: usize) -> Result<Duration> {
        let (start, mut events) = (Instant::now(), Vec::new());
        while tokens > 0 {
            let before = self.engine.stats();
            self.engine.step(&mut events)?;
            let stats = self.engine.stats();
            let has_run = stats.steps + stats.tower_steps > before.steps + before.tower_steps;
            ensure!(stats.preemptions == 0 && (has_run || !events.is_empty()), NO_ROOM);
            for event in events.drain(..) {
                match event.update {
                    Update::Token { .. } | Update::Vector(_) => tokens -= 1,
                    Update::Failed(error) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(start.elapsed())
    }
}

/// The same tokens in every run, from a linear congruential generator with Knuth's multiplier.
fn pseudo_random_tokens(vocab: usize) -> impl Iterator<Item = u32> {
    const MULTIPLIER: u64 = 6_364_136_223_846_793_005;
    /// The low bits of such a generator have short periods.
    const DISCARDED_BITS: u32 = 33;
    let mut state = 1_u64;
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(MULTIPLIER).wrapping_add(1);
        ((state >> DISCARDED_BITS) % vocab as u64) as u32
    })
}
