//! The benchmark log: a CSV file with a row for each run.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use celer::{SamplingOptions, Speculation};

use super::Run;
use super::report::{Report, peak_host_bytes};
use crate::files::read_text;

/// The first column. It changes whenever the others do.
const FORMAT_VERSION: &str = "1";

/// Those that mlxcel also writes keep its names.
const HEADER: &str = "format_version,model,prompt_tokens,generated_tokens,batch,prefill_ms,prefill_tok_s,\
    decode_ms,decode_tok_s,decode_gb_s,load_s,peak_host_bytes,peak_device_bytes,date,backend,hardware,\
    celer_version,commit,build_type,settings";

pub(super) struct Csv {
    path: PathBuf,
    /// What must come before the first new row.
    lead: String,
    line_end: &'static str,
}

impl Csv {
    /// Checks that rows can be added, before any time is spent on measuring them.
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (text, bytes) =
            if path.is_file() { (read_text(path)?, std::fs::read(path)?) } else { Default::default() };
        let name = path.display();
        ensure!(std::str::from_utf8(&bytes).is_ok(), "{name} is not UTF-8; save it so, or name a new file");
        let line_end = if bytes.contains(&b'\r') { "\r\n" } else { "\n" };
        let lead = match text.lines().find(|line| !line.trim().is_empty()) {
            None => format!("{HEADER}{line_end}"),
            Some(header) => {
                let same = header.trim().replace('"', "") == HEADER;
                ensure!(same, "{name} has other columns than this version writes; name a new file");
                if text.ends_with('\n') { String::new() } else { line_end.into() }
            }
        };
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(
            folder.is_dir() && !path.is_dir(),
            "cannot write {name}; name a file in a folder that exists"
        );
        Ok(Self { path: path.into(), lead, line_end })
    }

    pub(super) fn append(self, report: &Report) -> Result<()> {
        let terminator =
            if self.line_end == "\n" { csv::Terminator::Any(b'\n') } else { csv::Terminator::CRLF };
        let mut rows = csv::WriterBuilder::new().terminator(terminator).from_writer(self.lead.into_bytes());
        report.runs.iter().try_for_each(|run| rows.write_record(row(report, run).map(inert)))?;
        let rows = rows.into_inner()?;
        let written = File::options().append(true).create(true).open(&self.path).and_then(|mut file| {
            let length = file.metadata()?.len();
            // Half a row would spoil the rows that are appended later.
            file.write_all(&rows).inspect_err(|_| _ = file.set_len(length))
        });
        written.with_context(|| {
            format!("cannot write {}; free some space or choose another place", self.path.display())
        })
    }
}

fn row(report: &Report, run: &Run) -> [String; 20] {
    let (args, [prefill, decode, bandwidth]) = (report.args, report.rates(run));
    let decimal = |value: f64| format!("{value:.2}");
    [
        FORMAT_VERSION.into(),
        args.model.path.display().to_string(),
        args.pp.to_string(),
        args.tg.to_string(),
        args.batch.to_string(),
        decimal(1e3 * run.prefill.as_secs_f64()),
        decimal(prefill),
        decimal(1e3 * run.decode.as_secs_f64()),
        decimal(decode),
        decimal(bandwidth),
        decimal(report.load.as_secs_f64()),
        peak_host_bytes().map(|bytes| bytes.to_string()).unwrap_or_default(),
        report.device_bytes.to_string(),
        jiff::Zoned::now().date().to_string(),
        report.device.backend().name.into(),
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
    let (options, environment) = (&report.options, &report.options.settings);
    let flag = |on: bool| shown(on.then_some(true));
    let sampling = Some(report.args.sampling.over(&SamplingOptions::default()));
    let speculation = options.speculation.as_ref().map(|speculation| match speculation {
        Speculation::PromptLookup => "prompt-lookup".into(),
        Speculation::DraftModel { model, .. } => model.display().to_string(),
    });
    let all = [
        ("precision", Some(format!("{:?}", options.precision).to_lowercase())),
        ("threads", shown(options.threads)),
        ("quantize", options.quantize.map(|to| format!("{to:?}"))),
        ("synthetic", flag(options.synthetic)),
        ("adapter", shown(options.adapter.as_deref().map(Path::display))),
        ("ctx_size", shown(options.context)),
        ("kv_memory", shown(options.kv_memory)),
        ("no_fuse", flag(options.no_fuse)),
        ("fused_add_rms_norm", shown(environment.fused_add_rms_norm)),
        ("fused_rope_append", shown(environment.fused_rope_append)),
        ("cpu_level", shown(environment.cpu_level.map(|level| level.name()))),
        ("portable_kernels", flag(environment.cuda.portable)),
        ("speculation", speculation),
        (
            "sampling",
            sampling.filter(|used| *used != SamplingOptions::default()).map(|used| format!("{used:?}")),
        ),
    ];
    let given = all.into_iter().filter_map(|(name, value)| Some(format!("{name}={}", value?)));
    given.collect::<Vec<_>>().join("; ")
}

/// Keeps a spreadsheet from running a field as a formula.
fn inert(field: String) -> String {
    if field.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{field}") } else { field }
}
