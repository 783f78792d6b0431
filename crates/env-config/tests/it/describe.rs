//! The description that `celer env` prints.

use celer_env_config::{Environment, VARIABLES};
use serde_json::{Value, json};

#[test]
fn json_gives_the_setting_in_force() {
    let environment = Environment::from_pairs([("MLXCEL_FUSED_ADD_RMSNORM", "No"), ("HF_HOME", "/hf")]);
    let entries: Vec<Value> =
        serde_json::from_str(&serde_json::to_string(&environment.describe()).unwrap()).unwrap();
    assert_eq!(entries.len(), VARIABLES.len());
    let entry = |name: &str| entries.iter().find(|entry| entry["name"] == name).unwrap();
    assert_eq!(
        entry("MLXCEL_FUSED_ADD_RMSNORM"),
        &json!({
            "name": "MLXCEL_FUSED_ADD_RMSNORM",
            "values": "1, true, on, yes; 0, false, off, no",
            "default": "on for ROCm, otherwise off",
            "value": false,
            "effective": true,
        })
    );
    assert_eq!(entry("MLXCEL_FUSED_ROPE_APPEND")["value"], Value::Null);
    assert_eq!(entry("HF_HUB_CACHE")["value"], "/hf/hub");
    assert_eq!(entry("HF_HUB_OFFLINE")["value"], false);
    assert_eq!(entry("CELER_LOG")["value"], "info");
}

#[test]
fn text_is_grouped() {
    let text = Environment::from_pairs([("CELER_CPU_LEVEL", "neon")]).describe().to_string();
    let expected = "\n\nCPU backend
  CELER_CPU_LEVEL = neon
      The highest SIMD level that CPU kernels may use.
      Values: portable, avx2, avx512, neon. Default: the best that the processor has.
  CELER_CPU_FP8_INPUTS = off
      Rounds the activations of an FP8 model as a GPU with FP8 tensor cores does, to measure what that costs in quality.
      Values: 1, true, on, yes; 0, false, off, no. Default: off.\n\n";
    assert!(text.contains(expected), "{text}");
}
