//! Each bad input gives one message with its cause, the right exit status, and no panic.

use std::fs;

use serde_json::json;

use crate::fixture::{Place, Run};

const GENERATE: &str = "generate -m model -p Hello -n 2";
const WEIGHTS: &str = "model/model.safetensors";

#[test]
fn missing_and_cut_files_are_named() {
    for name in ["config.json", "model.safetensors", "tokenizer.json"] {
        let place = Place::with("llama");
        let path = format!("model/{name}");
        fs::remove_file(place.path("model/expected.safetensors")).unwrap();
        let whole = place.read(&path);
        place.write(&path, &whole[..whole.len() / 2]);
        place.run(GENERATE).fails(1, &[name]);
        fs::remove_file(place.path(&path)).unwrap();
        place.run(GENERATE).fails(1, &[name.trim_start_matches("model.")]);
    }
    let place = Place::with("llama3");
    fs::remove_file(place.path("model/model-00002-of-00002.safetensors")).unwrap();
    place.run(GENERATE).fails(1, &["model-00002-of-00002.safetensors"]);
    place.run("generate -m nowhere -p Hello").fails(1, &["nowhere", "owner/name"]);
    place.run("generate -m model --request absent.json").fails(1, &["absent.json"]);
    place.run("logit-trace -m model --text absent.txt").fails(1, &["absent.txt"]);
}

#[test]
fn a_config_that_does_not_describe_the_model_is_refused_by_name() {
    for (key, value, named) in [
        ("intermediate_size", json!(64), "model.layers.0.mlp"),
        ("model_type", json!("mamba9"), "mamba9"),
        ("rope_parameters", json!({"rope_type": "spiral", "rope_theta": 500}), "spiral"),
    ] {
        let place = Place::with("llama");
        place.edit("config.json", |config| config[key] = value);
        place.run(GENERATE).fails(1, &[named]);
    }
}

#[test]
fn logits_that_are_not_finite_are_an_error() {
    let place = Place::with("llama");
    let mut weights = place.read(WEIGHTS);
    // The file's last tensor is the final norm's gain.
    weights.last_chunk_mut::<2>().unwrap().copy_from_slice(&[0xc0, 0x7f]);
    place.write(WEIGHTS, weights);
    for command in [GENERATE, "generate -m model -p A --temp 1", "bench -m model --pp 4 --tg 2"] {
        place.run(command).fails(1, &["not finite"]);
    }
    place.write("kept", "earlier results");
    place.run("logit-trace -m model --ids 1,2 --dump kept").fails(1, &["not finite"]);
    assert_eq!(
        (place.read("kept"), place.path("").read_dir().unwrap().count()),
        ("earlier results".into(), 2)
    );
}

#[test]
fn what_memory_cannot_hold_is_refused_before_loading() {
    let place = Place::with("llama");
    place.run(&format!("{GENERATE} --kv-memory 1K")).fails(1, &["--kv-memory", "at least"]);
    place.run("bench -m model --pp 99 --tg 9 --ctx-size 200 --kv-memory 64K").fails(1, &["KV cache"]);
    place.run("bench -m model --pp 30 --tg 9 --batch 9 --kv-memory 128K").fails(1, &["whole batch"]);
    place.edit("config.json", |config| {
        config["hidden_size"] = json!(1 << 19);
        config["intermediate_size"] = json!(1 << 20);
    });
    place.run("bench -m model --synthetic --pp 4 --tg 2").fails(1, &["TiB for its weights", "--quantize"]);
}

#[test]
fn a_model_that_is_not_cached_is_named_when_offline() {
    Place::with("llama")
        .run("generate -m owner/misspelt -p Hello")
        .fails(1, &["owner/misspelt", "HF_HUB_OFFLINE"]);
}

#[test]
fn a_hub_that_refuses_is_explained() {
    use std::io::{BufRead, BufReader, Write};

    for (status, named) in [("401 Unauthorized", "HF_TOKEN"), ("404 Not Found", "owner/name")] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                BufReader::new(&stream)
                    .lines()
                    .map_while(Result::ok)
                    .take_while(|line| !line.is_empty())
                    .count();
                _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
            }
        });
        let place = Place::with("llama");
        let mut command = place.command("generate -m owner/name -p Hello");
        Run::of(command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", endpoint)).fails(1, &[named]);
    }
}

#[test]
fn a_named_backend_runs_or_fails_and_auto_says_nothing_of_absent_gpus() {
    let place = Place::with("llama");
    for backend in ["cuda", "rocm", "metal", "vulkan"] {
        let run = place.run(&format!("{GENERATE} --backend {backend}"));
        match run.code {
            Some(0) => assert!(run.stderr.contains(&format!("using {backend}: ")), "{run:?}"),
            _ => run.fails(1, &[backend]),
        }
    }
    let auto = place.run(&format!("{GENERATE} --backend auto"));
    assert!(auto.stderr.contains("note: using "), "{auto:?}");
    assert!(!auto.stderr.contains("needs a Mac") && !auto.stderr.contains("has no Vulkan"), "{auto:?}");
}

#[test]
fn threads_are_capped_at_what_the_process_may_use() {
    let allowed = std::thread::available_parallelism().unwrap();
    let run = Place::with("llama").run(&format!("{GENERATE} --threads 9999"));
    assert!(run.code == Some(0) && run.stderr.contains(&format!(", {allowed} thread")), "{run:?}");
}

#[test]
fn bad_usage_has_its_own_exit_status() {
    let place = Place::with("llama");
    for args in [
        "generate -m model",
        "generate -m model -p A --request r.json",
        "generate -m model -p A --temp -1",
        "generate -m model -p A --top-p 2",
        "generate -m model -p A --threads 0",
        "generate -m model -p A --quantize 7",
        "generate -m model -p A --kv-memory lots",
        "generate -m model -p A --backend abacus",
        "generate -m model -p A --date yesterday",
        "logit-trace -m model --ids 1,x",
        "logit-trace -m model --ids 1 --width 0",
        "logit-trace --ids 1",
        "bench -m model --runs 0",
        "quantize -m model -o out --mode mxfp4 --bits 8",
    ] {
        place.run(args).fails(2, &[]);
    }
}

/// A process that another test is starting holds a copy of the reading end for a moment, so this outwaits it.
fn closed_pipe() -> std::io::PipeWriter {
    let (_, mut writer) = std::io::pipe().unwrap();
    std::io::copy(&mut std::io::repeat(0), &mut writer).unwrap_err();
    writer
}

#[test]
fn a_closed_pipe_ends_quietly() {
    let place = Place::with("llama");
    for args in
        [GENERATE, "env", "completions bash", "inspect -m model --plan", "logit-trace -m model --ids 1,2"]
    {
        let run = Run::of(place.command(args).stdout(closed_pipe()));
        assert!(run.code == Some(0) && run.stderr.lines().all(|line| line.starts_with("note: ")), "{run:?}");
    }
    Run::of(place.command(GENERATE).stderr(closed_pipe())).ok();
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    let place = Place::with("llama");
    let full = fs::File::options().write(true).open("/dev/full").unwrap();
    Run::of(place.command(GENERATE).stdout(full)).fails(1, &["No space left"]);
    place.run("logit-trace -m model --ids 1,2 --dump /dev/full").fails(1, &["/dev/full", "No space left"]);
    place.run("bench -m model --pp 4 --tg 2 --csv /dev/full").fails(1, &["/dev/full", "No space left"]);
}
