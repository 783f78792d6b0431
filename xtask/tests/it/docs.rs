//! The checks of variables and links.

use crate::fixture::{Fixture, MANUAL};

const CORE: &str = "crates/core/src/lib.rs";

#[test]
fn a_name_that_is_not_declared_is_found_in_code_kernels_and_docs() {
    let fixture = Fixture::new();
    let check = |path, text| fixture.check_with("env", path, text);
    check(CORE, r#"const N: &str = "MLX_ROCM_NEW";"#).fails("lib.rs:2: MLX_ROCM_NEW is not declared");
    check("crates/core/k.cu", "// Set by MLXCEL_TILE.").fails("k.cu:1: MLXCEL_TILE is not declared");
    check("README.md", "\n    CELER_LOGS=1 celer").fails("README.md:2: CELER_LOGS is not declared");
    check("README.md", "`CELER_LOG`, and all of `MLX_ROCM_*`").succeeds();
    check("crates/core/k.cu", "#define CELER_WAVE 32\nint n = CELER_WAVE;").succeeds();
}

#[test]
fn stale_tables_are_found_and_rewritten_with_the_prose_kept() {
    let fixture = Fixture::new();
    fixture.append(MANUAL, "\nLast words.\n");
    let clean = fixture.read(MANUAL);
    fixture.replace(MANUAL, "| `CELER_LOG` |", "| `CELER_GONE` |");
    fixture.replace(MANUAL, "| `native` |", "| `sm_80` |");
    let run = fixture.xtask(&["verify-env"]);
    run.fails("CELER_LOG is declared but not documented").says("CELER_GONE is not declared");
    run.says("CELER_CUDA_ARCH has a stale row");
    fixture.xtask(&["verify-env", "--write"]).succeeds();
    assert_eq!(fixture.read(MANUAL), clean);

    fixture.write(MANUAL, "No markers.\n");
    fixture.xtask(&["verify-env", "--write"]).fails("the page lacks the line <!-- Begin");
    assert_eq!(fixture.read(MANUAL), "No markers.\n");
}

#[test]
fn an_effective_variable_is_read_by_more_than_a_test() {
    let fixture = Fixture::new();
    fixture.replace(
        "crates/core/src/apply.rs",
        "apply(settings.fused_rope_append)",
        "settings.fused_rope_append = None",
    );
    fixture.append(CORE, "#[cfg(test)] fn t() { apply(settings.fused_rope_append); }");
    fixture
        .xtask(&["verify-env"])
        .fails("MLXCEL_FUSED_ROPE_APPEND is declared effective, but")
        .says("1 to fix");
}

#[test]
fn the_environment_is_read_in_one_crate() {
    let fixture = Fixture::new();
    let faults = [
        r#"fn f() { std::env::var("PATH"); }"#,
        "use std::env::{self, vars_os};",
        "use std::env::*;",
        "use std::env as e;",
        "fn f() { libc::getenv(p); }",
        r#"struct A { #[arg(long, env = "KEY")] key: String }"#,
        r#"#[cfg(test)] fn f() { env::set_var("A", "1"); }"#,
    ];
    for fault in faults {
        fixture.check_with("env", CORE, fault).fails("lib.rs:2: ").says("only crates/env-config");
    }
    fixture.check_with("env", "crates/core/k.cu", r#"auto p = getenv("A");"#).fails("k.cu:1: ");
    let innocent = r#"fn f() { env!("A"); std::env::args(); command.env("A", "1"); } // env::var"#;
    fixture.check_with("env", CORE, innocent).succeeds();
    fixture.check_with("env", "crates/core/build.rs", faults[0]).succeeds();
    fixture.check_with("env", "crates/env-config/src/lib.rs", faults[0]).succeeds();
}

#[test]
fn links_lead_to_files_and_headings() {
    let fixture = Fixture::new();
    fixture.write("README.md", "# The `celer_x` tool, v1.0!\n## Use\n## Use\n```\n# Comment\n```\n");
    let check = |text| fixture.check_with("links", "docs/page.md", text);
    check(
        "# Top\n[a](#top) [b](../README.md#the-celer_x-tool-v10) [c](../README.md#use-1) [d](../crates) \
         [e](https://example.com/x) `[f](gone.md)` [rows, width] [g](/README.md) <a@example.com>",
    )
    .succeeds();
    check("\n[a](gone.md)").fails("docs/page.md:2: the link to gone.md is broken: there is no such file");
    check("| a |\n|---|\n| ![a](gone.png) |").fails("docs/page.md:3: the link to gone.png");
    check("[a](../README.md#comment)").fails("no such heading");
    check("[a](../README.md#use-2)").fails("no such heading");
    check("[a](#nowhere)").fails("no such heading");
    check("[a](../../README.md)").fails("leaves the repository");
    check("[a][missing]").fails("[missing] is not defined");
}
