//! Ollama's store.

use std::fs;
use std::path::PathBuf;

use celer_hub::{Files, Hub};
use serde_json::json;
use tempfile::TempDir;

use crate::assert_fails;
use crate::mock::sha256;

pub(crate) struct Store(pub(crate) TempDir);

impl Store {
    pub(crate) fn hub(&self) -> Hub {
        let (cache, ollama) = (Some(self.0.path().join("hub")), Some(self.0.path().into()));
        Hub::new(&celer_env_config::Hub { cache, ollama, offline: true, ..Default::default() })
    }

    pub(crate) fn write(&self, name: &str, content: &str) -> PathBuf {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    /// Each layer holds its kind and then the manifest's path.
    pub(crate) fn add(&self, manifest: &str, kinds: &[&str]) {
        let layer = |kind: &&str| {
            let content = format!("{kind} {manifest}");
            self.write(&format!("blobs/sha256-{}", sha256(content.as_bytes())), &content);
            let media_type = format!("application/vnd.ollama.image.{kind}");
            json!({"mediaType": media_type, "digest": format!("sha256:{}", sha256(content.as_bytes()))})
        };
        let layers = Vec::from_iter(kinds.iter().map(layer));
        self.write(&format!("manifests/{manifest}"), &json!({"layers": layers}).to_string());
    }

    fn model(&self, name: &str) -> anyhow::Result<String> {
        Ok(fs::read_to_string(self.hub().fetch(format!("ollama:{name}"), Files::Model)?)?)
    }
}

#[test]
fn every_listed_name_and_its_short_forms_find_the_model() {
    let store = Store(tempfile::tempdir().unwrap());
    let models = [
        ("hub.example/owner/Tiny-GGUF/Q8_0", "hub.example/owner/Tiny-GGUF:Q8_0", "owner/tiny-gguf:q8_0"),
        ("ollama.example/library/tiny/1b", "tiny:1b", "library/tiny:1B"),
        ("ollama.example/library/tiny/latest", "tiny:latest", "tiny"),
        ("ollama.example/owner/tiny/latest", "owner/tiny:latest", "owner/tiny"),
    ];
    models.iter().for_each(|(manifest, ..)| store.add(manifest, &["license", "model"]));
    store.add("ollama.example/library/safetensors/latest", &["tensor"]);
    store.write("manifests/ollama.example/library/tiny/.DS_Store", "");

    let listed = store.hub().list().unwrap();
    assert_eq!(listed.len(), models.len());
    for ((manifest, whole, short), listed) in models.into_iter().zip(listed) {
        assert!(listed.name == format!("ollama:{whole}") && listed.complete, "{listed:?}");
        assert_eq!(listed.bytes as usize, "license model ".len() + 2 * manifest.len());
        for name in [whole, short] {
            assert_eq!(store.model(name).unwrap(), format!("model {manifest}"));
        }
    }
}

#[test]
fn what_cannot_run_is_refused_with_its_cause() {
    let store = Store(tempfile::tempdir().unwrap());
    assert_fails(store.model("tiny"), "set OLLAMA_MODELS");
    for (name, kinds) in
        [("tiny/1b", &["model"][..]), ("tuned/latest", &["model", "adapter"]), ("cloud/latest", &[])]
    {
        store.add(&format!("ollama.example/library/{name}"), kinds);
    }
    let escape =
        json!({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:../../x"}]});
    store.write("manifests/ollama.example/library/escape/latest", &escape.to_string());
    store.write("manifests/ollama.example/library/cut/latest", "{");
    for (name, words) in [
        ("tiny", "it has ollama:tiny:1b"),
        ("other", "`celer list`"),
        ("../../a/b", "is not a name like"),
        ("tuned", "adapter"),
        ("cloud", "no GGUF file"),
        ("escape", "invalid digest"),
        ("cut", "damaged"),
    ] {
        assert_fails(store.model(name), words);
    }
    assert_fails(store.hub().pull("ollama:tiny:1b"), "only reads");
    assert_fails(store.hub().remove("ollama:tiny:1b"), "only reads");

    fs::remove_file(store.hub().fetch("ollama:tiny:1b", Files::Model).unwrap()).unwrap();
    assert_fails(store.model("tiny:1b"), "is missing");
}
