//! The checks of the design's invariants.

use crate::fixture::Fixture;

const CORE: &str = "crates/core/src/lib.rs";
const MODEL: &str = "crates/models/finch/src/lib.rs";
const MODEL_MANIFEST: &str = "crates/models/finch/Cargo.toml";
const BACKEND_MANIFEST: &str = "crates/backend-cpu/Cargo.toml";

/// Each fault, added to the file alone, is found on its line; the innocent lines together are not.
#[track_caller]
fn finds(check: &str, path: &str, faults: &[&str], innocent: &[&str]) {
    let fixture = Fixture::new();
    let place = format!("{path}:{}: ", fixture.read(path).lines().count() + 1);
    for fault in faults {
        fixture.check_with(check, path, fault).fails(&place);
    }
    fixture.check_with(check, path, &innocent.join("\n")).succeeds();
}

#[test]
fn a_clean_workspace_passes_even_with_a_bom_and_crlf() {
    let fixture = Fixture::new();
    for path in [CORE, crate::fixture::MANUAL] {
        fixture.write(path, &format!("\u{feff}{}", fixture.read(path).replace('\n', "\r\n")));
    }
    fixture.write("target/junk.rs", "unsafe {");
    fixture.xtask(&["verify", "--quick"]).succeeds().says(" 0 failed, 0 skipped");
}

#[test]
fn models_and_backends_do_not_depend_on_each_other() {
    let fixture = Fixture::new();
    let check = |path, text| fixture.check_with("dependencies", path, text);
    check(MODEL_MANIFEST, "celer-backend-cpu.workspace = true")
        .fails("celer-finch must not depend on celer-backend-cpu");
    check(BACKEND_MANIFEST, "celer-finch.workspace = true")
        .fails("celer-backend-cpu must not depend on celer-finch");
    check("crates/core/Cargo.toml", "celer-raven2.workspace = true").fails("celer-core must not depend");
    check(
        MODEL_MANIFEST,
        "celer-core.workspace = true\n[dev-dependencies]\nceler-backend-cpu.workspace = true",
    )
    .succeeds();
}

#[test]
fn versions_and_lints_are_declared_at_the_root() {
    let fixture = Fixture::new();
    for text in ["half = \"2\"", "[target.'cfg(unix)'.dev-dependencies]\nhalf = { version = \"2\" }"] {
        fixture.check_with("manifests", MODEL_MANIFEST, text).fails("`half` must be declared in the root");
    }
    fixture.replace(MODEL_MANIFEST, "\nversion.workspace = true", "\nversion = \"0.2.0\"");
    fixture.replace(MODEL_MANIFEST, "[lints]\nworkspace = true", "");
    fixture.replace("crates/checkpoint/Cargo.toml", "celer-checkpoint", "weights");
    fixture.write("crates/stray/Cargo.toml", "");
    let run = fixture.check("manifests");
    run.fails("`version` must")
        .says("`lints` must")
        .says("named celer-checkpoint")
        .says("stray/Cargo.toml: nothing");
}

#[test]
fn every_plugin_is_linked() {
    let fixture = Fixture::new();
    fixture.replace("crates/celer/src/lib.rs", "use celer_finch", "// use celer_finch");
    fixture.replace("crates/celer/Cargo.toml", "celer-backend-cpu.workspace = true", "");
    fixture
        .check("plugins-linked")
        .fails("celer-finch is not linked")
        .says("celer-backend-cpu is not")
        .says("2 to fix");

    let fixture = Fixture::with_crates(&["celer", "new-op"]);
    fixture.check("plugins-linked").succeeds();
    fixture
        .check_with("plugins-linked", "crates/new-op/src/lib.rs", "inventory::submit!(OP);")
        .fails("celer-new-op");
}

#[test]
fn no_gpu_library_is_linked() {
    let fixture = Fixture::new();
    let check = |text| fixture.check_with("gpu-libraries", BACKEND_MANIFEST, text);
    check("hip-sys = \"0.1\"").fails("hip-sys links a GPU library");
    check(r#"cudarc = { version = "0.19", default-features = false, features = ["dynamic-linking"] }"#)
        .fails("cudarc");
    check(r#"cudarc = { version = "0.19", default-features = false, features = ["dynamic-loading"] }"#)
        .succeeds();
    check(r#"hip-sys = { version = "0.1", optional = true }"#).succeeds();
    finds(
        "gpu-libraries",
        "crates/backend-cpu/build.rs",
        &[
            r#"#[link(name = "amdhip64")] extern {}"#,
            r#"fn main() { println!("cargo::rustc-link-lib=dylib=cuda") }"#,
        ],
        &[r#"#[link(name = "m")] extern {}"#],
    );
}

#[test]
fn a_model_names_no_device_or_format() {
    finds(
        "model-vocabulary",
        MODEL,
        &[
            "fn on_cuda() {}",
            "struct MetalNorm;",
            "use half::bf16;",
            "use x::DType;",
            r#"const K: &str = "quantization";"#,
        ],
        &[
            "/// Overflows f16 on a GPU.",
            "fn ship(chip: f32) {} // CUDA",
            "#[cfg(test)] mod tests { use x::Cpu; }",
        ],
    );
}

#[test]
fn nothing_compares_a_backend() {
    finds(
        "backend-identity",
        CORE,
        &[
            r#"fn f() { if backend.name() == "cuda" {} }"#,
            r#"fn f() { if "ROCm" != name {} }"#,
            r#"fn f() { match name { Some("metal") => 1, _ => 2 } }"#,
            r#"fn f() { matches!(backend.name(), "cpu") }"#,
            r#"fn f() { name.starts_with("cuda") }"#,
            "fn f() { backend.is_rocm() }",
        ],
        &[
            r#"fn f() { matches!(a, B); Backend::new("cuda"); name == wanted; }"#,
            r#"#[cfg(feature = "cuda")] const NAMES: [&str; 2] = ["cpu", "cuda"]; // name == "cpu""#,
        ],
    );
}

#[test]
fn core_has_no_enum_of_plugins() {
    finds(
        "open-core",
        CORE,
        &["enum Device { Cpu, Cuda(usize) }", "enum Family { Finch, Raven2 }", "enum Backend { Only }"],
        &["enum Scaling { Linear, Finch }", "enum DeviceClass { Cpu, Integrated, Discrete }"],
    );
}

#[test]
fn unsafe_stays_in_backends_and_the_file_mapping() {
    let code = "#[allow(unsafe_code)] fn f() { unsafe {} }";
    finds("unsafe", CORE, &[code], &["// unsafe", r#"const S: &str = "unsafe";"#]);
    finds("unsafe", "crates/checkpoint/src/lib.rs", &[code], &["use memmap2::Mmap;", code]);
    Fixture::new().check_with("unsafe", "crates/backend-cpu/src/lib.rs", code).succeeds();
}

#[test]
fn kernels_have_no_float_atomics() {
    finds(
        "float-atomics",
        "crates/backend-cpu/src/sum.cu",
        &[
            "atomicAdd(&out[i], sum);",
            "unsafeAtomicAdd(out, 1.5f);",
            r#"asm("red.global.add.noftz.bf16x2 [%0], %1;");"#,
            "var<storage> sum: atomic<f32>;",
        ],
        &[
            "atomicAdd(&done[i], 1u); // not atomicAdd(p, x)",
            "atomicAdd(n, (unsigned)k); atomicAdd(n, u64(k));",
            r#"asm("atom.inc.u32");"#,
        ],
    );
    finds("float-atomics", "crates/backend-cpu/src/lib.rs", &[r#"const K: &str = "atomicAdd(p, x);";"#], &[]);
}

#[test]
fn a_file_states_its_job_and_is_short() {
    finds("tidy", "crates/core/src/new.rs", &["fn f() {}", "// Not a module doc."], &["//! A job."]);
    finds("tidy", "crates/backend-cpu/src/sum.cu", &["#define N 1"], &["// A job."]);
    let fixture = Fixture::new();
    fixture.check_with("tidy", CORE, &"\n".repeat(599)).succeeds();
    fixture.check_with("tidy", CORE, &"\n".repeat(600)).fails("601 lines");
}
