//! `ab`, against a fake celer on a machine whose `ps` and `nvidia-smi` are fake too.

use std::fs::File;

use crate::fixture::{Fixture, Run};

const ON: &str = "MLXCEL_FUSED_ADD_RMSNORM=1";

/// Decodes faster with the switch on, and changes a logit at width 8 under `--no-fuse`.
/// A bench run sources `during`, which stands for whatever else happens meanwhile.
const CELER: &str = r#"
on=${MLXCEL_FUSED_ADD_RMSNORM:-0}
echo "$on $*" >> calls
for dump; do :; done
case "$*" in
    bench*) decode=5$on; . ./during; echo "{\"prefill_tok_s\": 900, \"decode_tok_s\": $decode, \"load_s\": 1}" ;;
    *--no-fuse*"--width 8"*) printf '\001\0\0\0\0\0\0\0%sother' "$on" > "$dump" ;;
    *) printf '\001\0\0\0\0\0\0\0%slogits' "$on" > "$dump" ;;
esac"#;

/// Prints the lines that `file` has gained since the last time. It never writes that file, so it can't lose a
/// line that a bench run appends meanwhile.
const NEW_LINES: &str = r#"
read -r seen < "$file.seen"
count=0
while read -r line; do
    count=$((count + 1))
    [ $count -le "$seen" ] || echo "$line"
done < "$file"
echo $count > "$file.seen""#;

fn machine() -> Fixture {
    let fixture = Fixture::empty();
    fixture.script("bin/celer", CELER);
    for (tool, file) in [("ps", "processes"), ("nvidia-smi", "gpu")] {
        fixture.script(&format!("bin/{tool}"), &format!("file={file}{NEW_LINES}"));
        fixture.write(&format!("{file}.seen"), "0\n");
        fixture.write(file, "");
    }
    fixture.write("during", "");
    fixture
}

fn ab(fixture: &Fixture, args: &[&str]) -> Run {
    let mut command =
        fixture.command(&["ab", "--celer=bin/celer", "--lock=lock", "--idle-secs=0", "--csv=runs.csv"]);
    command.arg("--amd-processes=amd");
    // The shell's own value must not leak into the arm that leaves the variable alone.
    command.env("PATH", fixture.path("bin")).env("MLXCEL_FUSED_ADD_RMSNORM", "1");
    Run::of(command.args(args).args(["--", "-m", "tiny"]))
}

fn decode_column(fixture: &Fixture) -> Vec<String> {
    fixture.read("runs.csv").lines().skip(1).map(|row| row.rsplit(',').next().unwrap().into()).collect()
}

#[test]
fn arms_alternate_and_are_compared() {
    let fixture = machine();
    let run = ab(&fixture, &["-b", ON, "--pairs=6", "--bench", "--tg 8"]);
    run.succeeds().says("A: the defaults\nB: MLXCEL_FUSED_ADD_RMSNORM=1\n");
    run.says("prefill: A 900.0 tok/s, B 900.0 tok/s, paired change +0.00% (95% interval +0.00% to +0.00%): within noise");
    run.says("decode: A 50.0 tok/s, B 51.0 tok/s, paired change +2.00% (95% interval +2.00% to +2.00%): B is faster");
    run.says("traces: identical at width 1, identical at width 8");
    assert_eq!(decode_column(&fixture), ["50", "51", "51", "50"].repeat(3));
    let start = "format_version,pair,arm,setting,command,prefill_tok_s,decode_tok_s
1,1,A,\"the defaults\",\"bin/celer bench -m tiny --json --tg 8\",900,50\n";
    assert!(fixture.read("runs.csv").starts_with(start));
}

#[test]
fn an_arm_may_be_a_flag_and_a_changed_logit_is_reported() {
    let fixture = machine();
    let run = ab(&fixture, &["-b", "--no-fuse", "--pairs=1"]);
    run.succeeds().says("traces: identical at width 1, DIFFERENT at width 8").says("too few pairs");
    assert!(fixture.read("runs.csv").contains(",B,\"'--no-fuse\","));
}

#[test]
fn a_spoiled_run_is_discarded_and_made_again() {
    let spoilers = [
        ("echo 7 1 R rustc >> processes", "rustc is running"),
        ("printf '7\\n8\\n' >> gpu", "another process is using"),
    ];
    for (spoiler, reason) in spoilers {
        let fixture = machine();
        fixture.write("during", &format!("{spoiler}; decode=1; echo 'echo 7 >> gpu' > during"));
        ab(&fixture, &["-b", ON, "--pairs=1"]).succeeds().says(&format!("run discarded: {reason}"));
        assert_eq!(decode_column(&fixture), ["50", "51"]);
    }
}

#[test]
fn it_waits_for_other_work_to_end() {
    let fixture = machine();
    fixture.write("gpu", "7\n");
    ab(&fixture, &["-b", ON, "--pairs=1"]).succeeds().says("waiting: another process is using the GPU");
    fixture.write("amd/7/pasid", "");
    assert_eq!(ab(&fixture, &["-b", ON, "--max-wait=0"]).says("using the GPU").status, Some(75));
}

#[test]
fn a_machine_that_stays_busy_gives_status_75_and_no_figures() {
    let fixture = machine();
    let busy = |args: &[&str], reason| {
        let run = ab(&fixture, &[&["-b", ON, "--no-trace"], args].concat());
        assert_eq!(run.says(reason).status, Some(75));
        assert!(decode_column(&fixture).is_empty());
    };
    fixture.write("during", "echo 7 1 R cc1 >> processes");
    busy(&["--max-attempts=2"], "each of 2 attempts was disturbed");
    assert_eq!(fixture.read("calls").lines().count(), 2);

    fixture.append("processes", "7 1 R cargo\n");
    busy(&["--max-wait=0"], "cargo is running");

    let lock = File::open(fixture.path("lock")).unwrap();
    lock.lock().unwrap();
    busy(&["--max-wait=0"], "another measurement holds the lock");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let fixture = machine();
    for setting in ["MLXCEL_FUSED_ADD_RMSNORM=maybe", "MLXCEL_FUSED_ADD_RMS=1"] {
        assert_eq!(ab(&fixture, &["-b", setting]).says("MLXCEL_FUSED_ADD_RMS").status, Some(2));
    }
    fixture.write("during", "echo no such model >&2; exit 1");
    ab(&fixture, &["-b", ON]).fails("no such model");
    fixture.write("runs.csv", "my,own,table\n");
    ab(&fixture, &["-b", ON]).fails("runs.csv has other columns");
    assert_eq!(fixture.read("runs.csv"), "my,own,table\n");
}
