//! `dist`, on a workspace whose `celer` only echoes its arguments.

use std::process::Command;

use crate::fixture::{Fixture, Run};

const MAIN: &str = "crates/cli/src/main.rs";

#[test]
fn the_archive_holds_a_working_binary_licences_and_completions() {
    let outside = Fixture::empty();
    outside.write("Cargo.toml", "[package]\nname = \"helper\"\nversion = \"1.2.3\"\nlicense = \"MIT\"");
    outside.write("src/lib.rs", "");
    outside.write("LICENSE-MIT", "The helper's terms.");
    let fixture = Fixture::with_crates(&["cli"]);
    fixture.write("LICENSE", "Our terms.");
    fixture.replace("crates/cli/Cargo.toml", "celer-cli", "cli");
    let binary = "[[bin]]\nname = \"celer\"\npath = \"src/main.rs\"";
    fixture.append("crates/cli/Cargo.toml", &format!("helper.path = {:?}\n{binary}", outside.path("")));
    let archives = || fixture.path("target/dist").read_dir().unwrap().map(|entry| entry.unwrap().path());

    fixture.write(MAIN, "fn main() { std::process::exit(2) }");
    fixture.xtask(&["dist"]).fails("completions bash` failed");
    assert_eq!(archives().count(), 0);

    fixture.write(MAIN, r#"fn main() { print!("{:?}", std::env::args().skip(1).collect::<Vec<_>>()) }"#);
    fixture.xtask(&["dist"]).succeeds().says("target/dist/celer-0.1.0-");
    let unpacked = Fixture::empty();
    let mut tar = Command::new("tar");
    Run::of(tar.current_dir(unpacked.path("")).args(["--strip-components=1", "-xzf"]).args(archives()))
        .succeeds();
    Run::of(Command::new(unpacked.path("celer")).arg("hello")).succeeds().says("hello");
    assert_eq!(unpacked.read("LICENSE"), "Our terms.");
    assert_eq!(unpacked.read("completions/_celer"), r#"["completions", "zsh"]"#);
    let notice = unpacked.read("THIRD-PARTY-LICENSES");
    assert!(
        notice.ends_with(":\n\nhelper v1.2.3: MIT\n\n==== helper v1.2.3 ====\n\nThe helper's terms."),
        "{notice}"
    );
}
