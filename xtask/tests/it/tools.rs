//! The checks that run another program, and what happens where it is missing.

use crate::fixture::{Fixture, Run};

const LIB: &str = "crates/core/src/lib.rs";
const TESTS: &str = "crates/core/tests/it/main.rs";

fn one_crate() -> Fixture {
    Fixture::with_crates(&["core"])
}

#[test]
#[ignore = "needs rustfmt"]
fn rust_faults_are_found_by_rustfmt() {
    let fixture = one_crate();
    fixture.check("rustfmt").succeeds();
    fixture.check_with("rustfmt", LIB, "fn  f( ) {}").fails("FAILED   rustfmt");
}

#[test]
#[ignore = "needs clippy"]
fn rust_faults_are_found_by_clippy_even_in_a_test() {
    let fixture = one_crate();
    fixture.check("clippy").succeeds();
    fixture.check_with("clippy", TESTS, "#[test] fn t() { return; }").fails("needless_return");
}

#[test]
fn rustdoc_denies_a_broken_link() {
    let fixture = one_crate();
    fixture.check("rustdoc").succeeds();
    fixture.check_with("rustdoc", LIB, "//! See [`Absent`].").fails("unresolved link");
}

#[test]
fn a_failing_test_fails_and_the_other_checks_still_run() {
    let fixture = one_crate();
    fixture.write(TESTS, "//! Tests.\n#[test] fn planted() { panic!() }");
    let run = fixture.check("tidy,tests");
    run.fails("test planted ... FAILED")
        .says("verify: 1 passed, 1 failed, 0 skipped")
        .says("verify --only tests");
}

#[test]
fn the_nvrtc_test_must_exist_and_pass() {
    let fixture = one_crate();
    fixture.write("nvrtc/libnvrtc.so.13", "");
    let check = |tests: &str| {
        fixture.write(TESTS, tests);
        Run::of(fixture.command(&["verify", "--only", "nvrtc"]).env("CELER_NVRTC_DIR", fixture.path("nvrtc")))
    };
    check("#[test] #[ignore] fn renamed() {}").fails("no ignored test is named every_kernel_compiles");
    check(r#"#[test] #[ignore] fn every_kernel_compiles() { panic!("bad kernel") }"#).fails("bad kernel");
    check("#[test] #[ignore] fn every_kernel_compiles() {}").succeeds().says("1 passed, 0 failed, 0 skipped");
}

#[test]
fn a_missing_tool_is_a_skip_that_no_skip_refuses() {
    let fixture = one_crate();
    let without_tools =
        |args| Run::of(fixture.command(args).env("CARGO", env!("CARGO")).env("PATH", fixture.path("none")));
    let run = without_tools(&["verify", "--only", "ruff,tidy"]);
    run.succeeds().says("pip install ruff").says("verify: 1 passed, 0 failed, 1 skipped");
    without_tools(&["verify", "--only", "ruff", "--no-skip"]).fails("skipped: ruff");
}

#[test]
#[ignore = "needs ruff, mypy and clang-format"]
fn python_and_kernel_faults_are_found() {
    let fixture = one_crate();
    fixture.write("ruff.toml", include_str!("../../../ruff.toml"));
    fixture.write("mypy.ini", include_str!("../../../mypy.ini"));
    fixture.write("tool.py", "\"\"\"A script.\"\"\"\n");
    fixture.check("ruff,mypy").succeeds();
    fixture.check_with("ruff", "tool.py", "import os\n").fails("F401");
    fixture.check_with("mypy", "tool.py", "def f(x):\n    return x\n").fails("no-untyped-def");

    fixture.write(".clang-format", include_str!("../../../.clang-format"));
    for kernel in ["kernels/a.cu", "kernels/b.cuh", "kernels/c.hip"] {
        fixture.write(kernel, "int f() {\n    return 1;\n}\n");
        fixture.check("clang-format").succeeds();
        fixture.check_with("clang-format", kernel, "int  g( ) { }").fails(kernel);
    }
}

#[cfg(unix)]
#[test]
fn a_tool_of_another_version_than_the_pinned_one_is_a_skip() {
    let fixture = one_crate();
    fixture.write(".ci/requirements.txt", "clang-format==23.1.8\n");
    fixture.write("kernel.cu", "");
    let check = |version: &str| {
        fixture.script("bin/clang-format", &format!("echo version {version}; [ $1 = --version ]"));
        let mut verify = fixture.command(&["verify", "--only", "clang-format"]);
        Run::of(verify.env("CARGO", env!("CARGO")).env("PATH", fixture.path("bin")))
    };
    check("14.0.6").succeeds().says("pip install clang-format==23.1.8");
    check("23.1.8").fails("FAILED   clang-format");
}

#[cfg(unix)]
#[test]
fn msrv_refuses_another_compiler_and_reports_a_failed_build() {
    let fixture = one_crate();
    let msrv = || fixture.xtask(&["msrv", "--toolchain", "old"]);
    fixture.script("old/bin/rustc", "echo rustc 1.95.0");
    msrv().fails("wanted Rust 1.94, but found rustc 1.95.0");
    fixture.script("old/bin/rustc", "echo rustc 1.94.1");
    fixture.script("old/bin/cargo", r#"echo "$1 with $("$RUSTC")"; exit 101"#);
    msrv().fails("check with rustc 1.94.1");
}
