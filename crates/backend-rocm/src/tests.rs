//! Holds the declarations of AMD's calls, constants and structs, ours and the stand-in's, against AMD's headers.

use std::mem::offset_of;
use std::process::Command;

use celer_env_config::Settings;
use celer_env_config::rocm::RocmSettings;

use crate::hip::{self, Properties};
use crate::{comgr, hiprtc};

/// `*mut *const c_char` is `c_char const**`.
fn in_c(rust: &str) -> String {
    let words = rust.split(['*', ' ']).rev().map(|word| match word {
        "mut" => "*",
        "const" => " const*",
        name => name,
    });
    words.collect()
}

/// Runs the compiler on headers.cpp, with these calls as the backend's.
fn check(calls: &[(&str, &[&str])]) -> Result<(), String> {
    let (mut renames, mut claims) = (String::new(), String::new());
    for (name, types) in calls {
        let (result, parameters) = (in_c(types[0]), Vec::from_iter(types[1..].iter().map(|of| in_c(of))));
        renames += &format!("#define {name} stand_in_{name}\n");
        claims += &format!("#undef {name}\nCALL({name}, {result}({}));\n", parameters.join(", "));
    }
    let layout = [
        ("sizeof(Properties)", size_of::<Properties>()),
        ("alignof(Properties)", align_of::<Properties>()),
        ("offsetof(Properties, name)", offset_of!(Properties, name)),
        ("offsetof(Properties, gcnArchName)", offset_of!(Properties, gcnArchName)),
        ("sizeof(hipError_t)", size_of::<hip::Status>()),
    ];
    for (what, value) in hip::VALUES.iter().chain(&layout) {
        claims += &format!("static_assert({what} == {value});\n");
    }

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("renames.h"), renames).unwrap();
    std::fs::write(folder.path().join("claims.h"), claims).unwrap();
    let mut compiler = Command::new("c++");
    compiler.current_dir(env!("CARGO_MANIFEST_DIR"));
    compiler.args([
        "-std=c++17",
        "-fsyntax-only",
        "-w",
        "tests/headers.cpp",
        "-I../hip-stand-in/runtime",
        "-I",
    ]);
    compiler.arg(folder.path());
    for libraries in Settings::from_env()
        .backend::<RocmSettings>()
        .library_dirs
        .clone()
        .into_iter()
        .chain(["/opt/rocm/lib".into()])
    {
        compiler.arg("-I").arg(libraries.with_file_name("include"));
    }
    let output = compiler.output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

#[test]
#[ignore = "needs HIP's headers"]
fn declarations_agree_with_amds_headers() {
    let mut calls = [hip::Api::DECLARED, hiprtc::Api::DECLARED, comgr::Api::DECLARED].concat();
    check(&calls).unwrap_or_else(|errors| panic!("{errors}"));

    calls.push(("hipMalloc", &["hipError_t", "*mut *mut c_void", "c_uint"]));
    assert!(check(&calls).unwrap_err().contains("the backend's hipMalloc"));
}
