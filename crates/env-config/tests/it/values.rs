//! Parsing, and the warnings that bad values earn.

use celer_env_config::cuda::CudaSettings;
use celer_env_config::{CpuLevel, Environment, LogLevel, Settings, VARIABLES};

#[test]
fn an_empty_environment_gives_the_default() {
    assert_eq!(Settings::from_pairs([("PATH", "/bin")]), Settings::default());
    let blank = || {
        let names = VARIABLES.iter().map(|variable| variable.name);
        names.filter(|name| !name.starts_with("MLX_ROCM_")).map(|name| (name, ""))
    };
    assert_eq!(Settings::from_pairs(blank()), Settings::default());
    assert!(Environment::from_pairs(blank()).warnings().is_empty());
}

#[test]
fn the_fusion_switches_separate_a_stated_setting_from_the_default() {
    let cases = [
        (Some(true), ["1", "true", "ON", " Yes\r"]),
        (Some(false), ["0", "False", "off", "\tno "]),
        (None, ["", " ", "2", "maybe"]),
    ];
    for (expected, texts) in cases {
        for text in texts {
            let norm = Settings::from_pairs([("MLXCEL_FUSED_ADD_RMSNORM", text)]);
            assert_eq!((norm.fused_add_rms_norm, norm.fused_rope_append), (expected, None), "{text:?}");
            let rope = Settings::from_pairs([("MLXCEL_FUSED_ROPE_APPEND", text)]);
            assert_eq!((rope.fused_add_rms_norm, rope.fused_rope_append), (None, expected), "{text:?}");
        }
    }
}

#[test]
fn words_select_their_variants() {
    let settings = Settings::from_pairs([
        ("CELER_CPU_LEVEL", "AVX2"),
        ("CELER_LOG", "debug"),
        ("CELER_CUDA_ARCH", "sm_80"),
    ]);
    assert_eq!(settings.cpu_level, Some(CpuLevel::Avx2));
    assert_eq!(settings.log, LogLevel::Debug);
    assert!(settings.backend::<CudaSettings>().portable);
    assert!(!Settings::from_pairs([("CELER_CUDA_ARCH", "native")]).backend::<CudaSettings>().portable);
}

#[test]
fn a_bad_value_keeps_the_default_and_is_named() {
    let pairs = [("CELER_CUDA_ARCH", "sm_70\n")];
    assert_eq!(Settings::from_pairs(pairs), Settings::default());
    assert_eq!(
        Environment::from_pairs(pairs).warnings(),
        [r#"CELER_CUDA_ARCH="sm_70\n" is ignored: it takes `native`, `sm_80` (default: `native`)"#]
    );
}

#[test]
fn a_misspelt_name_of_ours_is_named() {
    let environment = Environment::from_pairs([("CELER_LOGS", "info"), ("CELERY_BROKER", "x")]);
    assert_eq!(
        environment.warnings(),
        ["CELER_LOGS is not a variable of celer; did you mean CELER_LOG? `celer env` lists them"]
    );
}

#[test]
fn the_endpoint_loses_its_last_slash_and_needs_a_scheme() {
    let endpoint = |text| Settings::from_pairs([("HF_ENDPOINT", text)]).hub.endpoint;
    assert_eq!(endpoint("http://localhost:9/").expose(), "http://localhost:9");
    for bad in ["mirror.example", "ftp://mirror.example", "https://"] {
        assert_eq!(Environment::from_pairs([("HF_ENDPOINT", bad)]).warnings().len(), 1, "{bad}");
    }
}

#[test]
fn the_token_is_never_printed() {
    let pairs = [("HF_TOKEN", " hf_sesame\r\n")];
    let (settings, environment) = (Settings::from_pairs(pairs), Environment::from_pairs(pairs));
    assert_eq!(settings.hub.token.as_ref().unwrap().expose(), "hf_sesame");
    let description = environment.describe();
    let json = serde_json::to_string(&description).unwrap();
    let printed = format!("{settings:?} {environment:?} {description} {description:?} {json}");
    assert!(!printed.contains("sesame"), "{printed}");
}

#[cfg(unix)]
#[test]
fn bytes_that_are_not_unicode_are_a_path_but_not_a_token() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let raw = OsStr::from_bytes(b"/sesame\xff");
    assert_eq!(Settings::from_pairs([("HF_HUB_CACHE", raw)]).hub.cache.unwrap(), raw);
    let json = serde_json::to_string(&Environment::from_pairs([("HF_HUB_CACHE", raw)]).describe()).unwrap();
    assert!(json.contains("/sesame\u{fffd}"));
    let environment = Environment::from_pairs([("HF_TOKEN", raw)]);
    assert!(environment.warnings()[0].starts_with("HF_TOKEN=(hidden) is ignored"));
}

#[cfg(unix)]
#[test]
fn an_api_key_is_handed_on_whatever_it_holds_and_is_never_printed() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let cases: [(&[u8], _); 4] = [
        (b"sesame-a, sesame-b\r", Some("sesame-a, sesame-b")),
        (b"sesame\xff", Some("sesame\u{fffd}")),
        (b",", Some(",")),
        (b" \r", None),
    ];
    for (raw, expected) in cases {
        let pairs = [("CELER_API_KEY", OsStr::from_bytes(raw))];
        let (settings, environment) = (Settings::from_pairs(pairs), Environment::from_pairs(pairs));
        assert_eq!(settings.api_key.as_ref().map(|keys| keys.expose()), expected);
        let printed = format!("{settings:?} {environment:?} {}", environment.describe());
        assert!(!printed.contains("sesame"), "{printed}");
    }
}
