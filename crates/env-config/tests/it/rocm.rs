//! mlxcel's parsers, with their traps.

use celer_env_config::{Effect, Environment, Settings, VARIABLES};
use serde_json::{Value, json};

/// The value that `celer env --json` gives, and the warnings.
fn read(short_name: &str, text: Option<&str>) -> (Value, Vec<String>) {
    let name = format!("MLX_ROCM_{short_name}");
    let environment = Environment::from_pairs(text.map(|text| (&name, text)));
    let entry = environment.describe().0.into_iter().find(|entry| entry.name == name).unwrap();
    (json!(entry.value), environment.warnings().to_vec())
}

#[test]
fn all_51_names_are_declared_and_the_promised_rows_take_effect() {
    let rows: Vec<_> = VARIABLES.iter().filter(|variable| variable.name.starts_with("MLX_ROCM_")).collect();
    assert_eq!(rows.len(), 51);
    let effective: Vec<_> = (1..=51).filter(|row| rows[row - 1].field().is_some()).collect();
    assert_eq!(
        effective,
        [1, 2, 3, 5, 6, 7, 8, 9, 10, 11, 14, 15, 16, 17, 18, 27, 29, 30, 41, 42, 43, 47, 48, 49, 50]
    );
}

#[test]
fn each_kind_of_parser_reads_as_mlxcels_does() {
    // A name, its value when unset, and texts with their values.
    let cases = json!([
        ["GEMM_DEBUG", false, {"": true, "0": true, "1": true}],
        ["GATHER_QMV_EXPERT_BATCHED", true, {"0": false, "0\r": false, "1": true, "": true, "off": true, "00": true}],
        ["QMM_DEQUANT_GEMM", true, {"1": true, "": false, "true": false, "10": false, " 1": false}],
        ["SORTED_GATHER", true, {"0": false, "": true, "00": true, "false": true}],
        ["WMMA_QMM", null, {"0x": false, "10": true, "true": null, "": null}],
        ["FORCE_LOW_CU", false, {"1x": true, "true": false}],
        ["GEMM_BF16", false, {"On": true, "off": true, "true": false}],
        ["MOE_ASYNC", false, {"True": true, "off": true, "yes": false, "0": false}],
        ["MOE_PACK", true, {"No": false, "false": false, "0": false, "off": true, "": true}],
        ["MOE_PAD_SYNC", "cached", {"never": "heuristic", "2": "always", "1": "cached"}],
        ["FINEGRAINED", null, {"2": true, " -3x": true, "007": true, "true": false, "0x1": false, "": false}],
        ["MOE_SEG_MIN", 1, {"7": 7, "2147483647": 2147483647, "0": 1, "12abc": 1, "-1": 1, "4294967298": 1}],
        ["QMV_TILE_N", null, {"32": 32, "33": null}],
        ["QMM_DEQUANT_CACHE_MAX_BYTES", 268435456, {"18446744073709551615": u64::MAX, "0": 0}],
        ["QMV_COLS_PER_BLOCK", null, {"4": 4, "04": null, "12": null}],
        ["ARCHITECTURES", null, {"gfx90a:xnack+; gfx11-generic;": "gfx90a:xnack+;gfx11-generic", "gfx942;sm_90": null}],
    ]);
    for case in cases.as_array().unwrap() {
        let name = case[0].as_str().unwrap();
        assert_eq!(read(name, None), (case[1].clone(), Vec::new()), "{name}");
        for (text, value) in case[2].as_object().unwrap() {
            assert_eq!(&read(name, Some(text)).0, value, "{name}={text:?}");
        }
    }
}

#[test]
fn a_bad_integer_gets_one_warning_that_says_everything() {
    assert_eq!(
        read("MAX_INFLIGHT_MB", Some("12abc")).1,
        [
            r#"[ROCm] MLX_ROCM_MAX_INFLIGHT_MB="12abc" is ignored: it takes an integer from 0 to 2147483647 (default: 1024)"#
        ]
    );
    assert_eq!(read("MAX_INFLIGHT_MB", Some("")).1, [""; 0]);
    assert!(read("FFT_CACHE_SIZE", Some("")).1[0].contains("is ignored"));
}

#[test]
fn a_value_that_reads_as_its_opposite_gets_a_warning() {
    let warns = |name, text| read(name, Some(text)).1.iter().any(|line| line.contains("the opposite"));
    for (name, text) in [
        ("GEMM_DEBUG", "0"),
        ("QMM_DEQUANT_GEMM", "true"),
        ("MOE_ASYNC", "off"),
        ("MOE_PACK", "off"),
        ("FINEGRAINED", "yes"),
    ] {
        assert!(warns(name, text), "{name}={text}");
    }
    for (name, text) in
        [("GEMM_DEBUG", "1"), ("QMM_DEQUANT_GEMM", "0"), ("MOE_PACK", "no"), ("MOE_SEG_MIN", "1")]
    {
        assert!(!warns(name, text), "{name}={text}");
    }
}

#[test]
fn a_row_without_effect_says_so_and_changes_no_setting() {
    for variable in VARIABLES.iter() {
        let Effect::None(reason) = variable.effect else { continue };
        let pairs = [(variable.name, "1")];
        assert_eq!(
            Environment::from_pairs(pairs).warnings(),
            [format!("[ROCm] {} has no effect: {reason}", variable.name)]
        );
        assert_eq!(Settings::from_pairs(pairs), Settings::default());
    }
}

#[test]
fn an_unknown_name_is_offered_the_nearest() {
    let environment = Environment::from_pairs([("MLX_ROCM_GATHER_QMV_EXPERTS_BATCH", "0")]);
    assert!(environment.warnings()[0].contains("did you mean MLX_ROCM_GATHER_QMV_EXPERT_BATCHED?"));
}
