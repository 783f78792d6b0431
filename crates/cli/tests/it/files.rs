//! No command loses a file: outputs that are inputs, and commands that are stopped.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use safetensors::SafeTensors;
use serde_json::json;
use walkdir::WalkDir;

use crate::fixture::{Place, Run};

const TRACE: &str = "logit-trace --ids 5,80";

fn names_in(folder: &Path) -> Vec<String> {
    folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[test]
fn a_dump_over_an_input_is_refused_however_it_is_spelt() {
    let place = Place::with("llama_lora");
    place.copy("llama_lora/adapter", "adapter");
    place.write("text", "Hello");
    symlink("text", place.path("soft")).unwrap();
    symlink("model", place.path("alias")).unwrap();
    fs::hard_link(place.path("model/model.safetensors"), place.path("hard")).unwrap();
    fs::hard_link(place.path("adapter/adapter_config.json"), place.path("hard-config")).unwrap();
    let spellings = ["text", "./model/../text", "soft", "hard", "hard-config", "alias/tokenizer.json"];
    for output in spellings.into_iter().chain(["adapter/adapter_model.safetensors", "model/tokenizer.model"])
    {
        let before = fs::read(place.path(output)).ok();
        let run = place.run(&format!("logit-trace -m model --adapter adapter --text text --dump {output}"));
        run.fails(1, &["--dump", output, "input"]);
        assert!(fs::read(place.path(output)).ok() == before, "{output}");
    }
    for output in ["model/config.json", "hard"] {
        place.run(&format!("{TRACE} -m model/config.json --dump {output}")).fails(1, &["input"]);
    }
}

#[test]
fn the_blob_behind_a_cached_model_is_an_input() {
    let place = Place::with("llama");
    let repo = "home/hub/models--owner--tiny";
    let commit = "1".repeat(40);
    let weights = format!("{repo}/snapshots/{commit}/model.safetensors");
    let blob = format!("{repo}/blobs/abc");
    place.copy("llama", &format!("{repo}/snapshots/{commit}"));
    place.write(&format!("{repo}/refs/main"), &commit);
    place.write(&blob, "");
    fs::rename(place.path(&weights), place.path(&blob)).unwrap();
    symlink("../../blobs/abc", place.path(&weights)).unwrap();
    place.run(&format!("{TRACE} -m owner/tiny --dump {blob}")).fails(1, &["input"]);
    assert!(place.read(&blob) == place.read("model/model.safetensors"));
}

#[test]
fn a_log_that_is_an_input_is_refused() {
    let place = Place::with("llama");
    place.copy("llama", "draft");
    place.write("draft/merges.txt", "");
    for log in ["draft/merges.txt", "model/added_tokens.json"] {
        place.run(&format!("bench -m model --draft-model draft --csv {log}")).fails(1, &["--csv", "input"]);
    }
    assert!(place.read("draft/merges.txt").is_empty() && !place.path("model/added_tokens.json").exists());
}

#[test]
fn results_may_be_kept_beside_the_model_and_written_again() {
    let place = Place::with("llama");
    for _ in 0..2 {
        place.run(&format!("{TRACE} -m model --dump model/logits.safetensors")).ok();
        place.run("bench -m model --pp 2 --tg 1 --runs 1 --csv model/log").ok();
    }
    assert_eq!(String::from_utf8(place.read("model/log")).unwrap().lines().count(), 3);
}

#[test]
fn a_dump_through_a_link_replaces_the_file_only_when_it_is_whole() {
    let place = Place::with("llama");
    place.write("kept/old", "mine");
    symlink("kept/old", place.path("link")).unwrap();
    place.run("logit-trace -m model --ids 1,320 --dump link").fails(1, &["vocabulary"]);
    assert_eq!((place.read("link"), names_in(&place.path("kept"))), (b"mine".into(), vec!["old".into()]));
    place.run(&format!("{TRACE} -m model --dump link")).ok();
    assert!(place.path("link").is_symlink());
    place.run("logit-trace --compare kept/old kept/old").ok();
}

#[test]
fn quantize_fills_its_working_folder() {
    let place = Place::with("llama");
    fs::create_dir(place.path("here")).unwrap();
    Run::of(place.command("quantize -m ../model -o .").current_dir(place.path("here"))).ok();
    place.run("generate -m here -p Hello -n 1").ok();
    place.run("quantize -m owner/absent -o here").fails(1, &["here already exists"]);
}

/// A place with an empty folder `work`, and a model that takes seconds to go through: its embeddings are a sparse
/// run of zeros at the end of its file.
fn with_slow_model(vocab: usize) -> Place {
    const TABLE: &str = "model.embed_tokens.weight";
    let place = Place::with("llama");
    let bytes = place.read("model/model.safetensors");
    let mut header = json!({});
    let mut data = Vec::new();
    for (name, tensor) in SafeTensors::deserialize(&bytes).unwrap().iter().filter(|(name, _)| *name != TABLE)
    {
        let offsets = [data.len(), data.len() + tensor.data().len()];
        header[name] = json!({"dtype": tensor.dtype(), "shape": tensor.shape(), "data_offsets": offsets});
        data.extend(tensor.data());
    }
    let end = data.len() + vocab * 128 * 2;
    header[TABLE] = json!({"dtype": "BF16", "shape": [vocab, 128], "data_offsets": [data.len(), end]});
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    let mut file = File::create(place.path("model/model.safetensors")).unwrap();
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header, &data].concat()).unwrap();
    file.set_len((8 + header.len() + end) as u64).unwrap();
    place.edit("config.json", |config| config["vocab_size"] = vocab.into());
    fs::create_dir(place.path("work")).unwrap();
    place
}

/// Starts a command, and waits until it has begun to write under `work`.
fn start_writing(place: &Place, command: &mut Command) -> Child {
    let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let (start, work) = (Instant::now(), place.path("work"));
    let has_bytes =
        |entry: walkdir::DirEntry| entry.metadata().is_ok_and(|file| file.is_file() && file.len() > 0);
    while !WalkDir::new(&work).into_iter().flatten().any(has_bytes) {
        assert!(start.elapsed() < Duration::from_secs(60), "nothing was written");
        std::thread::sleep(Duration::from_millis(2));
    }
    child
}

fn signal(child: &Child, name: &str) {
    Run::of(Command::new("sh").args(["-c", &format!("kill -{name} {}", child.id())])).ok();
}

#[track_caller]
fn assert_stops_cleanly(place: &Place, mut child: Child, name: &str) {
    signal(&child, name);
    assert_eq!((child.wait().unwrap().code(), names_in(&place.path("work"))), (Some(1), vec![]), "{name}");
}

#[test]
fn a_quantize_that_is_stopped_leaves_nothing_and_one_that_is_killed_is_cleared_by_the_next() {
    let place = with_slow_model(1 << 22);
    place.copy("llama", "small");
    for (output, name) in [("work", "INT"), ("work/new/deeper", "TERM")] {
        let child = start_writing(&place, &mut place.command(&format!("quantize -m model -o {output}")));
        assert_stops_cleanly(&place, child, name);
    }
    let mut child = start_writing(&place, &mut place.command("quantize -m model -o work"));
    child.kill().and_then(|()| child.wait()).unwrap();
    place.run("quantize -m small -o work").ok();
    assert!(names_in(&place.path("work")).iter().all(|name| !name.starts_with('.')));
}

#[test]
#[cfg(target_os = "linux")]
fn a_hang_up_stops_quantize_unless_it_is_ignored() {
    let place = with_slow_model(1 << 22);
    let start = |disposition| {
        let mut command = Command::new("env");
        command.args([disposition, env!("CARGO_BIN_EXE_celer"), "quantize", "-m", "model", "-o", "work"]);
        start_writing(&place, command.current_dir(place.path("")))
    };
    assert_stops_cleanly(&place, start("--default-signal=HUP"), "HUP");

    let mut child = start("--ignore-signal=HUP");
    signal(&child, "HUP");
    std::thread::sleep(Duration::from_millis(200));
    assert!(child.try_wait().unwrap().is_none());
    assert_stops_cleanly(&place, child, "TERM");
}

#[test]
fn a_dump_that_is_stopped_leaves_nothing() {
    let place = with_slow_model(1 << 19);
    let ids = ["1"; 200].join(",");
    let mut command = place.command(&format!("logit-trace -m model --ids {ids} --width 1 --dump work/d"));
    assert_stops_cleanly(&place, start_writing(&place, &mut command), "TERM");
}
