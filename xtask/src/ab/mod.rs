//! `cargo xtask ab`: measures a switch by running `celer bench` under two settings in turn.

mod arm;
mod guard;
mod machine;
mod paired;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::arm::{Arm, Arms};
pub(crate) use self::guard::Busy;
use self::guard::Guard;
use self::paired::Comparison;
use crate::process;
use crate::workspace::Workspace;

const CSV_HEADER: &str = "format_version,pair,arm,setting,command,prefill_tok_s,decode_tok_s";
const CSV_VERSION: u32 = 1;
/// One row and several take different kernels.
const TRACE_WIDTHS: [&str; 2] = ["1", "8"];
/// Traced when no text is given. Every vocabulary has these ids.
const TRACE_IDS: std::ops::Range<u32> = 100..164;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  cargo xtask ab -a MLXCEL_FUSED_ADD_RMSNORM=0 -b MLXCEL_FUSED_ADD_RMSNORM=1 -- -m MODEL"
)]
pub(crate) struct Args {
    /// The baseline: NAME=VALUE variables and celer flags, separated by spaces
    #[arg(short, value_name = "SETTING", default_value = "", allow_hyphen_values = true)]
    a: Arm,
    /// The setting to compare with it
    #[arg(short, value_name = "SETTING", allow_hyphen_values = true)]
    b: Arm,
    /// Runs of each arm; it takes six to tell a change from noise
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u16).range(1..=1000))]
    pairs: u16,
    /// Flags for `celer bench` alone, separated by spaces
    #[arg(long, value_name = "FLAGS", default_value = "", allow_hyphen_values = true)]
    bench: String,
    /// The text whose logits are compared [default: 64 fixed token ids]
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Don't compare the logits
    #[arg(long, conflicts_with = "text")]
    no_trace: bool,
    /// Append a row for each run to this file [default: print the rows]
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// The binary to measure [default: build it in release mode]
    #[arg(long, value_name = "FILE")]
    celer: Option<PathBuf>,
    /// Flags for every celer command, with `-m MODEL` among them
    #[arg(last = true, required = true, value_name = "FLAGS")]
    common: Vec<String>,
    #[command(flatten)]
    guard: guard::Args,
}

/// The part of `celer bench --json` that is compared.
#[derive(Clone, Copy, Deserialize)]
struct Speeds {
    prefill_tok_s: f64,
    decode_tok_s: f64,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mut csv = open_csv(args.csv.as_deref())?;
    let celer = args.celer.clone().map_or_else(|| Workspace::load()?.build_release(), Ok)?;
    let arms = Arms { celer, arms: [&args.a, &args.b], common: &args.common };
    let mut guard = Guard::acquire(&args.guard)?;
    let traces =
        if args.no_trace { "not compared (--no-trace)".into() } else { compare_traces(&arms, args)? };

    let mut runs = [Vec::new(), Vec::new()];
    for pair in 1..=args.pairs {
        // AB, BA, AB...: a machine that warms or cools favours neither arm.
        for side in if pair % 2 == 1 { [0, 1] } else { [1, 0] } {
            let letter = ["A", "B"][side];
            let mut bench = arms.command(side, "bench");
            eprintln!("pair {pair} of {}, arm {letter}", args.pairs);
            let json = guard.run(bench.arg("--json").args(args.bench.split_whitespace()))?;
            let speeds: Speeds =
                serde_json::from_str(&json).with_context(|| format!("bench printed {json:?}"))?;
            let Speeds { prefill_tok_s: prefill, decode_tok_s: decode } = speeds;
            let setting = cell(&arms.arms[side].to_string());
            let command = cell(&process::line(&bench));
            writeln!(csv, "{CSV_VERSION},{pair},{letter},{setting},{command},{prefill},{decode}")?;
            runs[side].push(speeds);
        }
    }

    let compare = |speed: fn(&Speeds) -> f64| {
        let [a, b] = runs.each_ref().map(|runs| runs.iter().map(speed).collect::<Vec<_>>());
        Comparison::new(&a, &b).map_or("not measured".into(), |comparison| comparison.to_string())
    };
    println!("\nA: {}\nB: {}", args.a, args.b);
    println!("prefill: {}", compare(|speeds| speeds.prefill_tok_s));
    println!("decode: {}", compare(|speeds| speeds.decode_tok_s));
    println!("traces: {traces}");
    Ok(())
}

fn open_csv(path: Option<&Path>) -> Result<Box<dyn Write>> {
    let Some(path) = path else {
        println!("{CSV_HEADER}");
        return Ok(Box::new(std::io::stdout()));
    };
    let cannot = || format!("cannot append to {}", path.display());
    let mut file = File::options().create(true).append(true).open(path).with_context(cannot)?;
    let old = crate::workspace::read_text(path).with_context(cannot)?;
    match old.lines().next() {
        None => writeln!(file, "{CSV_HEADER}")?,
        Some(header) => {
            ensure!(header == CSV_HEADER, "{} has other columns: name a new file", path.display())
        }
    }
    if !old.is_empty() && !old.ends_with('\n') {
        writeln!(file)?;
    }
    Ok(Box::new(file))
}

/// Quotes text for CSV. A spreadsheet would take one that starts like `--no-fuse` for a formula.
fn cell(text: &str) -> String {
    let guard = if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("\"{guard}{}\"", text.replace('"', "\"\""))
}

fn compare_traces(arms: &Arms, args: &Args) -> Result<String> {
    let folder = tempfile::tempdir()?;
    let logits = |side: usize, width: &str| -> Result<Vec<u8>> {
        let dump = folder.path().join(format!("{side}-{width}.safetensors"));
        let mut trace = arms.command(side, "logit-trace");
        match &args.text {
            Some(text) => trace.arg("--text").arg(text),
            None => trace.arg("--ids").arg(TRACE_IDS.map(|id| id.to_string()).collect::<Vec<_>>().join(",")),
        };
        process::read(trace.args(["--width", width, "--dump"]).arg(&dump))
            .context("cannot trace the logits; --no-trace measures the speed alone")?;
        let file = fs::read(&dump).context("logit-trace wrote no dump")?;
        Ok(tensor_bytes(&file).context("logit-trace wrote a dump with no logits")?.into())
    };
    let mut verdicts = Vec::new();
    for width in TRACE_WIDTHS {
        let verdict = if logits(0, width)? == logits(1, width)? { "identical" } else { "DIFFERENT" };
        verdicts.push(format!("{verdict} at width {width}"));
    }
    Ok(verdicts.join(", "))
}

/// A safetensors file without its header, whose metadata may differ between the arms.
fn tensor_bytes(file: &[u8]) -> Option<&[u8]> {
    let (length, rest) = file.split_first_chunk()?;
    rest.get(usize::try_from(u64::from_le_bytes(*length)).ok()?..).filter(|bytes| !bytes.is_empty())
}
