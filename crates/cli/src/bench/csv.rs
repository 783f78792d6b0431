//! The benchmark log: a CSV file with a row for each run.

use std::path::Path;

use anyhow::Result;
use celer::{KvCache, SamplingOptions, Speculation};
use celer_env_config::Environment;

use super::Run;
use super::report::{Report, peak_host_bytes};
use crate::files::read_text;
use crate::formats::CsvFile;

/// The first column. It changes whenever the others do.
const FORMAT_VERSION: &str = "1";

/// Those that mlxcel also writes keep its names.
const HEADER: &str = "format_version,model,prompt_tokens,generated_tokens,batch,prefill_ms,prefill_tok_s,\
    decode_ms,decode_tok_s,decode_gb_s,load_s,peak_host_bytes,peak_device_bytes,date,backend,hardware,\
    celer_version,commit,build_type,settings";

pub(super) struct Csv(CsvFile);

impl Csv {
    /// Checks that rows can be added, before any time is spent on measuring them.
    pub(super) fn open(path: &Path) -> Result<Self> {
        CsvFile::open(path, HEADER).map(Self)
    }

    /// Whether the file at `path` is a log, or an empty file that is named as one.
    pub(super) fn is_at(path: &Path) -> bool {
        let is_log = |text: String| text.replace('"', "").trim_start().starts_with(HEADER);
        let is_named_csv =
            path.canonicalize().is_ok_and(|real| real.extension().is_some_and(|end| end == "csv"));
        path.is_file() && (is_named_csv || read_text(path).is_ok_and(is_log))
    }

    pub(super) fn append(self, report: &Report) -> Result<()> {
        self.0.append(report.runs.iter().map(|run| row(report, run)))
    }
}

fn row(report: &Report, run: &Run) -> [String; 20] {
    let args = report.args;
    let rates = report.rates(run);
    let decimal = |value: f64| format!("{value:.2}");
    [
        FORMAT_VERSION.into(),
        args.model.path.display().to_string(),
        args.pp.to_string(),
        args.tg.to_string(),
        args.batch.to_string(),
        decimal(1e3 * run.prefill.as_secs_f64()),
        decimal(rates.prefill_tok_s),
        decimal(1e3 * run.decode.as_secs_f64()),
        decimal(rates.decode_tok_s),
        decimal(rates.decode_gb_s),
        decimal(report.load.as_secs_f64()),
        peak_host_bytes().map(|bytes| bytes.to_string()).unwrap_or_default(),
        report.device_bytes.to_string(),
        jiff::Zoned::now().date().to_string(),
        report.device.backend_name().into(),
        report.device.describe(),
        env!("CARGO_PKG_VERSION").into(),
        env!("BUILD_COMMIT").into(),
        if cfg!(debug_assertions) { "debug" } else { "release" }.into(),
        settings(report),
    ]
}

/// `name=value` for each setting that bears on speed and was not left to its default.
fn settings(report: &Report) -> String {
    fn shown(value: Option<impl ToString>) -> Option<String> {
        value.map(|value| value.to_string())
    }
    let options = &report.options;
    let environment = &report.options.settings;
    let flag = |on: bool| shown(on.then_some(true));
    let sampling = Some(report.args.sampling.over(&SamplingOptions::default()));
    let speculation = options.speculation.as_ref().map(|speculation| match speculation {
        Speculation::DraftModel { model, .. } => model.display().to_string(),
        Speculation::Auto | Speculation::OwnHead => "mtp".into(),
        _ => "prompt-lookup".into(),
    });
    let of_loading = [
        ("precision", Some(format!("{:?}", options.precision).to_lowercase())),
        ("threads", shown(options.threads)),
        ("quantize", options.quantize.map(|to| format!("{to:?}"))),
        ("synthetic", flag(options.synthetic)),
        ("adapter", shown(options.adapter.as_deref().map(Path::display))),
        ("named_adapters", shown(Some(options.adapters.len()).filter(|&count| count > 0))),
        ("ctx_size", shown(options.context)),
        ("kv_memory", shown(options.kv_memory)),
        ("kv_cache", shown((options.kv_cache == KvCache::Int8).then_some("int8"))),
        ("no_fuse", flag(options.no_fuse)),
        ("deterministic", flag(options.deterministic)),
        ("fused_add_rms_norm", shown(environment.fused_add_rms_norm)),
        ("fused_rope_append", shown(environment.fused_rope_append)),
        ("cpu_level", shown(environment.cpu_level.map(|level| level.name()))),
    ];
    let of_generating = [
        ("speculation", speculation),
        (
            "sampling",
            sampling.filter(|used| *used != SamplingOptions::default()).map(|used| format!("{used:?}")),
        ),
    ];
    let entry = |(name, value): (&str, Option<String>)| Some(format!("{name}={}", value?));
    let mut entries: Vec<_> = of_loading.into_iter().filter_map(entry).collect();
    entries.extend(environment.benchmark_entries());
    entries.extend(of_generating.into_iter().filter_map(entry));
    entries.extend(Environment::current().benchmark_entries());
    entries.join("; ")
}
