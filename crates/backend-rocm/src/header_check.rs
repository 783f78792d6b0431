//! Holds the declarations of AMD's calls, constants and structs, ours and the stand-in's, against AMD's headers.

use std::mem::offset_of;
use std::process::Command;

use celer_env_config::Settings;
use celer_env_config::rocm::RocmSettings;

use crate::hip::{self, Properties};
use crate::library::{self, Signature};
use crate::{comgr, hiprtc};

/// A type as C writes it, which is from the inside out: `*mut *const c_char` is `c_char const**`.
fn in_c(rust: &str) -> String {
    let words = rust.split(['*', ' ']).rev().map(|word| match word {
        "mut" => "*",
        "const" => " const*",
        name => name,
    });
    words.collect()
}

/// renames.h, which keeps the stand-in's definition of each call apart from AMD's declaration of it.
fn renames(calls: &[Signature]) -> String {
    calls.iter().map(|Signature { name, .. }| format!("#define {name} stand_in_{name}\n")).collect()
}

/// claims.h, which asserts what the backend believes of each call, constant and struct.
fn claims(calls: &[Signature]) -> String {
    let mut text = String::new();
    for Signature { name, result, parameters } in calls {
        let parameters: Vec<_> = parameters.iter().map(|parameter| in_c(parameter)).collect();
        text += &format!("#undef {name}\nCALL({name}, {}({}));\n", in_c(result), parameters.join(", "));
    }
    let layout = [
        ("sizeof(Properties)", size_of::<Properties>()),
        ("alignof(Properties)", align_of::<Properties>()),
        ("offsetof(Properties, name)", offset_of!(Properties, name)),
        ("offsetof(Properties, gcnArchName)", offset_of!(Properties, gcnArchName)),
        ("sizeof(hipError_t)", size_of::<hip::Status>()),
    ];
    for (expression, value) in hip::VALUES.iter().chain(&layout) {
        text += &format!("static_assert({expression} == {value});\n");
    }
    text
}

/// Runs the compiler on headers.cpp, with these calls as the backend's. The error is what the compiler said.
fn check(calls: &[Signature]) -> Result<(), String> {
    let generated = tempfile::tempdir().unwrap();
    std::fs::write(generated.path().join("renames.h"), renames(calls)).unwrap();
    std::fs::write(generated.path().join("claims.h"), claims(calls)).unwrap();

    let mut compiler = Command::new("c++");
    compiler.current_dir(env!("CARGO_MANIFEST_DIR"));
    compiler.args(["-std=c++17", "-fsyntax-only", "-w", "tests/headers.cpp"]);
    compiler.arg("-I../hip-stand-in/runtime").arg("-I").arg(generated.path());
    let settings = Settings::from_env();
    for libraries in library::search_path(&settings.backend::<RocmSettings>().library_dirs) {
        compiler.arg("-I").arg(libraries.with_file_name("include"));
    }
    let output = compiler.output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

#[test]
#[ignore = "needs HIP's headers"]
fn declarations_agree_with_amds_headers() {
    let mut calls = [hip::Api::SIGNATURES, hiprtc::Api::SIGNATURES, comgr::Api::SIGNATURES].concat();
    check(&calls).unwrap_or_else(|errors| panic!("{errors}"));

    // A size that is declared as 32 bits must be found out.
    calls.push(Signature {
        name: "hipMalloc",
        result: "hipError_t",
        parameters: &["*mut *mut c_void", "c_uint"],
    });
    assert!(check(&calls).unwrap_err().contains("the backend's hipMalloc"));
}
