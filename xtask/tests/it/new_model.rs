//! `new-model` links what it writes, and changes nothing when it refuses.

use crate::fixture::Fixture;

const PLUGINS: &str = "crates/celer/src/plugins.rs";

fn workspace() -> Fixture {
    let fixture = Fixture::with_crates(&["celer"]);
    fixture.append("crates/celer/Cargo.toml", "# celer-llama3.workspace = true\n");
    fixture.write(PLUGINS, "use celer_gemma as _;\nuse celer_llama3 as _;\n");
    fixture.write("docs/models.md", "|---|---|---|\n| `llama` | | |\n\nMore.\n");
    fixture
}

#[test]
fn a_new_family_is_linked_and_listed_in_order() {
    let fixture = workspace();
    fixture.xtask(&["new-model", "glm4_moe"]).succeeds();
    assert_eq!(
        fixture.read(PLUGINS),
        "use celer_gemma as _;\nuse celer_glm4_moe as _;\nuse celer_llama3 as _;\n"
    );
    for (file, text) in [
        ("Cargo.toml", "celer-glm4-moe = { path = \"crates/models/glm4-moe\" }\nceler-qwen2"),
        ("crates/celer/Cargo.toml", "\nceler-glm4-moe.workspace = true\n"),
        ("docs/models.md", "|---|\n| `glm4_moe` | | |\n| `llama`"),
        ("crates/models/glm4-moe/src/lib.rs", "\"glm4_moe\""),
        ("crates/models/glm4-moe/src/lib.rs", "//! Paper: <https://"),
        ("crates/models/glm4-moe/tests/it/main.rs", "tiny/glm4_moe"),
    ] {
        assert!(fixture.read(file).contains(text), "{file} lacks {text}");
    }
}

#[test]
fn a_refusal_changes_nothing() {
    let fixture = workspace();
    let manifest = fixture.read("Cargo.toml");
    fixture.xtask(&["new-model", "../escape"]).fails("lower-case letters");
    fixture.xtask(&["new-model", "llama"]).fails("lists `llama` already");
    fixture.write("crates/models/mine/notes.txt", "mine");
    fixture.xtask(&["new-model", "mine"]).fails("already exists");
    fixture.write(PLUGINS, "");
    fixture.xtask(&["new-model", "other"]).fails("plugins.rs has no");
    assert_eq!(fixture.read("Cargo.toml"), manifest);
    assert!(!fixture.path("crates/models/other").exists());
}
