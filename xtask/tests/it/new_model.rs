//! `new-model` links what it writes, and changes nothing when it refuses.

use crate::fixture::Fixture;

const PLUGINS: &str = "crates/celer/src/plugins.rs";

fn workspace() -> Fixture {
    let fixture = Fixture::with_crates(&["celer"]);
    fixture.append("crates/celer/Cargo.toml", "# celer-llama3.workspace = true\n");
    fixture.write(PLUGINS, "use celer_finch as _;\nuse celer_llama3 as _;\n");
    fixture.write("docs/models.md", "|---|---|---|\n| `llama` | | |\n\nMore.\n");
    fixture
}

#[test]
fn a_new_family_is_linked_and_listed_in_order() {
    let fixture = workspace();
    fixture.xtask(&["new-model", "heron4_moe"]).succeeds();
    assert_eq!(
        fixture.read(PLUGINS),
        "use celer_finch as _;\nuse celer_heron4_moe as _;\nuse celer_llama3 as _;\n"
    );
    for (file, text) in [
        ("Cargo.toml", "celer-heron4-moe = { path = \"crates/models/heron4-moe\" }\nceler-raven2"),
        ("crates/celer/Cargo.toml", "\nceler-heron4-moe.workspace = true\n"),
        ("docs/models.md", "|---|\n| `heron4_moe` | | |\n| `llama`"),
        ("crates/models/heron4-moe/src/lib.rs", "\"heron4_moe\""),
        ("crates/models/heron4-moe/src/lib.rs", "//! Paper: <https://"),
        ("crates/models/heron4-moe/tests/it/main.rs", "tiny/heron4_moe"),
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
