//! The hub, set to download only the models that can run.

use std::path::Path;

use anyhow::Result;
use celer_checkpoint::Checkpoint;
use celer_hub::Hub;

use crate::Settings;

/// The Hugging Face hub and its cache. It refuses a model that can't run before it fetches the weights.
pub fn hub(settings: &Settings) -> Hub {
    Hub::new(&settings.hub).with_config_check(check_config)
}

/// Sizing a model takes all that its config can tell: its family, its graph and each weight's format.
fn check_config(config: &Path) -> Result<()> {
    Checkpoint::open(config)?.summary(None).map(drop)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_config_is_refused_for_its_family_its_values_or_its_quantization() {
        let llama =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/oracle/tiny/llama/config.json");
        check_config(&llama).unwrap();
        let folder = tempfile::tempdir().unwrap();
        for (key, value, named) in [
            ("model_type", json!("no_such_family"), "no_such_family"),
            ("rope_scaling", json!({"rope_type": "no_such_rope"}), "no_such_rope"),
            ("quantization_config", json!({"quant_method": "bitsandbytes"}), "bitsandbytes"),
        ] {
            let mut config: Value = serde_json::from_slice(&std::fs::read(&llama).unwrap()).unwrap();
            config[key] = value;
            let blob = folder.path().join("blob");
            std::fs::write(&blob, config.to_string()).unwrap();
            let error = format!("{:#}", check_config(&blob).unwrap_err());
            assert!(error.contains(named), "{error}");
        }
    }
}
