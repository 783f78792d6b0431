//! Tests that have passed are left out until something that they depend on changes, and no longer.

use crate::fixture::{Fixture, Run};

const BACKEND: &str = "celer-backend-cpu (test it)";
const MODEL: &str = "celer-finch (test it)";
const BACKEND_TESTS: &str = "crates/backend-cpu/tests/it/main.rs";

/// A backend and a model that both depend on core. Only their integration tests are built, to save time.
fn workspace(backend_tests: &str) -> Fixture {
    let fixture = Fixture::with_crates(&["core", "backend-cpu", "models/finch"]);
    let only_integration_tests = "[lib]\ntest = false\ndoctest = false\n";
    fixture.append("crates/core/Cargo.toml", only_integration_tests);
    for folder in ["backend-cpu", "models/finch"] {
        let manifest = format!("crates/{folder}/Cargo.toml");
        fixture.append(&manifest, &format!("celer-core.workspace = true\n{only_integration_tests}"));
    }
    fixture.write(BACKEND_TESTS, backend_tests);
    fixture.write("crates/models/finch/tests/it/main.rs", "#[test] fn passes() {}");
    fixture
}

/// The test binaries that ran, in a run that must pass.
#[track_caller]
fn ran(run: &Run) -> Vec<&'static str> {
    run.succeeds();
    let mut ran = Vec::new();
    for name in [BACKEND, MODEL] {
        if run.output.contains(&format!("ok        {name}")) {
            ran.push(name);
        } else {
            run.says(&format!("unchanged {name}"));
        }
    }
    ran
}

#[test]
fn a_change_reruns_exactly_the_tests_that_depend_on_it() {
    let fixture = workspace(r#"const DATA: [&str; 2] = ["../../testdata/{case}", "docs/read.md"];"#);
    assert_eq!(ran(&fixture.check("tests")), [BACKEND, MODEL]);
    assert_eq!(ran(&fixture.check("tests")), [""; 0]);
    let changes: [(&str, &[&str]); 10] = [
        ("crates/models/finch/src/lib.rs", &[MODEL]),
        ("crates/core/src/lib.rs", &[BACKEND, MODEL]),
        (BACKEND_TESTS, &[BACKEND]),
        ("crates/core/kernels/add.cu", &[BACKEND, MODEL]),
        ("crates/models/finch/tests/config.json", &[MODEL]),
        ("testdata/new/config.json", &[BACKEND]),
        ("testdata/new/config.json", &[BACKEND]),
        ("docs/read.md", &[BACKEND]),
        ("docs/unread.md", &[]),
        ("xtask/src/verify.rs", &[BACKEND, MODEL]),
    ];
    for (file, expected) in changes {
        fixture.append(file, "\n// A change.\n");
        assert_eq!(ran(&fixture.check("tests")), expected, "after a change to {file}");
    }
    std::fs::remove_file(fixture.path("testdata/new/config.json")).unwrap();
    assert_eq!(ran(&fixture.check("tests")), [BACKEND]);
    assert_eq!(ran(&fixture.xtask(&["verify", "--only=tests", "--rerun"])), [BACKEND, MODEL]);
}

#[test]
fn only_variables_that_something_reads_count() {
    let fixture = workspace("");
    let with = |name| ran(&Run::of(fixture.command(&["verify", "--only=tests"]).env(name, "7")));
    assert_eq!(with("WINDOWID"), [BACKEND, MODEL]);
    assert_eq!(with("OLDPWD"), [""; 0]);
    assert_eq!(with("PROPTEST_RNG_SEED"), [BACKEND, MODEL]);
    assert_eq!(with("WINDOWID"), [BACKEND, MODEL]);
    assert_eq!(with("HF_HOME"), [BACKEND, MODEL]);
}

#[test]
fn a_failure_is_never_left_out_and_ends_an_earlier_pass() {
    // Nothing under `target` counts as an input, so this test fails with no change that could be seen.
    let fixture = workspace(r#"#[test] fn flaky() { assert!(std::fs::read("../../target/fail").is_err()) }"#);
    fixture.check("tests").succeeds();
    fixture.write("target/fail", "");
    fixture.xtask(&["verify", "--only=tests", "--rerun"]).fails("test flaky ... FAILED");
    fixture.check("tests").fails("test flaky ... FAILED").says(&format!("unchanged {MODEL}"));
}

#[test]
fn a_program_that_the_tests_start_counts() {
    let start = r#"std::process::Command::new(env!("CARGO_BIN_EXE_celer-backend-cpu")).status().unwrap()"#;
    let fixture = workspace(&format!("#[test] fn starts() {{ assert!({start}.success()) }}"));
    fixture.write("crates/backend-cpu/src/main.rs", "fn main() {}");
    fixture.check("tests").succeeds();
    fixture.write("crates/backend-cpu/src/main.rs", "fn main() { std::process::exit(1) }");
    fixture.check("tests").fails("test starts ... FAILED");
}

#[test]
fn an_outside_tool_counts() {
    let fixture = workspace("#[test] #[ignore] fn every_kernel_compiles() {}");
    let check = || {
        Run::of(fixture.command(&["verify", "--only=nvrtc"]).env("CELER_NVRTC_DIR", fixture.path("nvrtc")))
    };
    fixture.write("nvrtc/libnvrtc.so.13", "13.0");
    check().succeeds().says("ok        celer-backend-cpu");
    check().succeeds().says("nvrtc             earlier, and unchanged since");
    fixture.write("nvrtc/libnvrtc.so.13", "13.1");
    check().succeeds().says("ok        celer-backend-cpu");
}
