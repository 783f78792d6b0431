//! The ways to write a model's name.

use std::path::Path;

use crate::assert_fails;
use crate::ollama::Store;

/// A cache with these repositories, beside a store with these manifests.
fn holding(ids: &[&str], manifests: &[&str]) -> Store {
    let store = Store(tempfile::tempdir().unwrap());
    for id in ids {
        let file = if id.ends_with("GGUF") { "tiny-Q8_0.gguf" } else { "config.json" };
        store.write(
            &format!("hub/models--{}/snapshots/{}/{file}", id.replace('/', "--"), "1".repeat(40)),
            "{}",
        );
    }
    manifests.iter().for_each(|name| store.add(&format!("ollama.example/library/{name}"), &["model"]));
    store
}

fn resolve(store: &Store, name: &str) -> anyhow::Result<String> {
    Ok(store.hub().resolve(Path::new(name))?.display().to_string())
}

#[test]
fn an_address_on_the_hub_gives_the_repository() {
    let store = holding(&["Owner/Cached"], &[]);
    for (given, expected) in [
        ("hf.co/a/b", "a/b"),
        ("hf.co/a/b:Q8_0", "a/b:Q8_0"),
        ("hf.co/a/b:latest", "a/b"),
        ("huggingface.co/a/b@v1", "a/b@v1"),
        ("https://hf.co/a/b/", "a/b"),
        ("https://huggingface.co/a/b?library=transformers", "a/b"),
        ("https://huggingface.co/a/b/tree/main", "a/b"),
        ("https://huggingface.co/a/b/resolve/v1/b-Q8_0.gguf?download=true", "a/b:b-Q8_0.gguf@v1"),
        ("owner/cached", "Owner/Cached"),
    ] {
        assert_eq!(resolve(&store, given).unwrap(), expected);
    }
    for given in ["hf.co/a", "https://hf.co.example/a/b", "https://hf.co/datasets/a/b"] {
        assert_fails(resolve(&store, given), "there is no model at");
    }
}

#[test]
fn a_short_name_gives_the_one_model_that_has_it() {
    let ids =
        ["a/Small-1B", "a/Small-1B-Chat", "a/Large-9B-Chat", "b/Tiny-GGUF", "a/twin", "b/Twin", "c/gem"];
    let store = holding(&ids, &["lama3.2/latest", "lama3.2/1b", "gem/4b", "duo/1b", "duo/2b"]);
    for (given, expected) in [
        ("small-1b", "a/Small-1B"),
        ("Small-1B-Chat@v2", "a/Small-1B-Chat@v2"),
        ("large", "a/Large-9B-Chat"),
        ("tiny-gguf:Q4_0", "b/Tiny-GGUF:Q4_0"),
        ("Lama3.2", "ollama:lama3.2:latest"),
        ("ollama:lama3.2", "ollama:lama3.2:latest"),
        ("gem:4b", "ollama:gem:4b"),
    ] {
        assert_eq!(resolve(&store, given).unwrap(), expected);
    }
    assert_fails(resolve(&store, "twin"), "ambiguous; it could be a/twin or b/Twin");
    assert_fails(resolve(&store, "gem"), "ollama:gem:4b or c/gem");
    assert_fails(resolve(&store, "duo"), "ollama:duo:1b or ollama:duo:2b");
    assert_fails(resolve(&store, "lama3"), "did you mean ollama:lama3.2:latest?");
    assert_fails(resolve(&store, "other"), "there is no model at");
}

#[test]
fn only_a_whole_name_deletes_a_model() {
    let store = holding(&["a/Large-9B", "a/twin", "b/twin"], &["gem/4b"]);
    assert_fails(store.hub().remove("large"), "did you mean a/Large-9B?");
    assert_fails(store.hub().remove("twin"), "ambiguous");
    assert_fails(store.hub().remove("gem"), "ollama rm");
    assert_eq!(store.hub().list().unwrap().len(), 4);
    store.hub().remove("large-9b").unwrap();
    assert_eq!(store.hub().list().unwrap().len(), 3);
}
