//! Files of requests.

use std::fs;
use std::path::PathBuf;

use celer::Model;
use celer_server::Options;
use celer_server::batch::{Batch, Totals};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::client::with;
use crate::fixture::{CHAT, COMPLETIONS, RESPONSES, Running, asking, asking_at, load, until};
use crate::script::Script;

struct Files(TempDir);

impl Files {
    fn with_input(input: impl AsRef<[u8]>) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        fs::write(files.input(), input).unwrap();
        files
    }

    fn input(&self) -> PathBuf {
        self.0.path().join("in.jsonl")
    }

    fn output(&self) -> PathBuf {
        self.0.path().join("out.jsonl")
    }

    fn open(&self) -> anyhow::Result<Batch> {
        Batch::open(self.input(), self.output())
    }

    fn run(&self, model: &Model, parallel: usize) -> anyhow::Result<Totals> {
        let mut options = Options::new("owner/tiny");
        (options.parallel, options.queue) = (parallel, 0);
        self.open()?.run(model.clone(), options, |_| ())
    }

    fn rows(&self) -> Vec<Value> {
        fs::read_to_string(self.output())
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    /// The `custom_id` of each row, or `-`, in order.
    fn ids(&self) -> Vec<String> {
        let mut ids =
            Vec::from_iter(self.rows().iter().map(|row| row["custom_id"].as_str().unwrap_or("-").into()));
        ids.sort();
        ids
    }
}

fn model() -> Model {
    let loader = load("llama", |_| {});
    Model::start(loader.prompter().unwrap(), loader.engine().unwrap()).unwrap()
}

fn line(id: &str, url: &str, body: Value) -> String {
    json!({"custom_id": id, "method": "POST", "url": url, "body": body}).to_string() + "\n"
}

fn chats(ids: &[&str]) -> String {
    ids.iter().map(|id| line(id, CHAT, asking(id, 2))).collect()
}

#[test]
fn a_row_has_what_the_server_answers_however_the_file_was_saved() {
    let routes = [(CHAT, "/choices"), (COMPLETIONS, "/choices"), (RESPONSES, "/output/0/content")];
    let text: String = routes.iter().map(|(url, _)| line(url, url, asking_at(url, "Hé", 6))).collect();
    let windows = format!("\u{feff}{}", text.trim_end().replace('\n', "\r\n\r\n"));
    let server = Running::tiny();
    for input in [windows.clone().into_bytes(), windows.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let files = Files::with_input(input);
        let totals = files.run(server.model(), 8).unwrap();
        assert_eq!((totals.lines, totals.done, totals.failed), (3, 3, 0));
        for (url, part) in routes {
            let row = files.rows().into_iter().find(|row| row["custom_id"] == url).unwrap();
            assert!(row["error"].is_null() && row["response"]["status_code"] == 200, "{row}");
            let served = server.post(url, &asking_at(url, "Hé", 6));
            assert_eq!(row["response"]["body"].pointer(part).unwrap(), served.pointer(part).unwrap());
        }
    }
}

#[test]
fn a_bad_line_gets_one_error_row_until_it_is_corrected() {
    let too_long = line("long", CHAT, asking(&"#".repeat(999), 2));
    let bad: [(Vec<u8>, _); 9] = [
        (b"{\"custom_id\": \n".into(), "invalid_json_line"),
        (b"{\"custom_id\": \n".into(), "invalid_json_line"),
        (b"{\"custom_id\": \"caf\xe9\"}\n".into(), "invalid_json_line"),
        (b"{\"url\": \"/v1/completions\"}\n".into(), "invalid_custom_id"),
        (chats(&["good"]).into(), "duplicate_custom_id"),
        (line("url", "/metrics", json!({})).into(), "invalid_url"),
        (line("stream", CHAT, with(&asking("Hi", 2), json!({"stream": true}))).into(), "invalid_body"),
        (line("task", "/v1/embeddings", json!({"input": "Hi"})).into(), "invalid_request_error"),
        (too_long.into(), "context_length_exceeded"),
    ];
    let lines = [chats(&["good"]).into_bytes()].into_iter().chain(bad.iter().map(|(line, _)| line.clone()));
    let (files, model) = (Files::with_input(Vec::from_iter(lines.flatten())), model());
    assert_eq!(files.run(&model, 8).unwrap().failed, 9);
    let rows = files.rows();
    for ((_, code), number) in bad.iter().zip(2..) {
        assert_eq!(rows.iter().find(|row| row["error"]["line"] == number).unwrap()["error"]["code"], *code);
    }
    assert_eq!(files.ids(), ["-", "-", "-", "-", "-", "good", "long", "stream", "task", "url"]);
    assert_eq!((files.run(&model, 8).unwrap().failed, files.rows()), (9, rows.clone()));

    fs::write(files.input(), chats(&["long", "new", "good"])).unwrap();
    assert_eq!(files.run(&model, 8).unwrap().failed, 0);
    assert_eq!(files.ids(), ["good", "long", "new"]);
    assert!(rows.contains(&files.rows()[0]));
}

#[test]
fn a_run_goes_on_from_an_output_that_is_torn_anywhere() {
    let (files, model) = (Files::with_input(chats(&["é1", "é2"]) + "bad"), model());
    files.run(&model, 8).unwrap();
    let whole = fs::read(files.output()).unwrap();
    for length in 0..=whole.len() {
        fs::write(files.output(), &whole[..length]).unwrap();
        let whole_rows = whole[..whole.len().min(length + 1)].split_inclusive(|&byte| byte == b'\n');
        let kept = Vec::from_iter(whole_rows.filter(|row| row.ends_with(b"\n")));
        assert_eq!(files.open().unwrap().totals().done, kept.len() as u64);
        assert_eq!(fs::read(files.output()).unwrap(), kept.concat());
        if whole[..length].ends_with(b"\xc3") || whole.get(length) == Some(&b'\n') {
            files.run(&model, 8).unwrap();
            assert_eq!(files.ids(), ["-", "é1", "é2"]);
        }
    }
}

#[test]
fn a_file_that_is_not_this_inputs_output_is_left_alone() {
    let other = Files::with_input(line("a", CHAT, asking("Another question", 2)));
    other.run(&model(), 8).unwrap();
    let others_rows = fs::read_to_string(other.output()).unwrap();
    let files = Files::with_input(chats(&["a"]));
    for content in
        [&others_rows, &chats(&["a"]), "notes", "{\"mine\": 1}", "{\"torn\": ", "{\"error\": \"a log\"}\n"]
    {
        fs::write(files.output(), content).unwrap();
        let error = files.open().err().unwrap().to_string();
        assert!(error.contains("is not the output of a batch"), "{error}");
        assert_eq!(fs::read_to_string(files.output()).unwrap(), content);
    }
    assert!(Batch::open(files.input(), files.input()).err().unwrap().to_string().contains("also the input"));
    let _first = other.open().unwrap();
    assert!(other.open().err().unwrap().to_string().contains("another batch is writing"));
}

#[test]
fn a_full_queue_is_waited_for_and_a_failed_device_leaves_its_lines_to_the_next_run() {
    let ids = ["a", "b", "c", "d", "e", "f"];
    let crowding = with(&asking("Hi", 20), json!({"n": 3}));
    let files = Files::with_input(String::from_iter(ids.map(|id| line(id, CHAT, crowding.clone()))));
    let script = Script::new();
    script.edit(|state| state.broken = true);
    assert!(files.run(&script.model(1), 1).unwrap_err().to_string().contains("the model has failed"));
    assert!(files.rows().is_empty());
    assert_eq!(files.run(&model(), 1).unwrap().failed, 0);
    assert_eq!(files.ids(), ids);
}

#[test]
fn the_engine_has_a_request_waiting_for_each_that_runs() {
    let files = Files::with_input(chats(&["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"]));
    let script = Script::new();
    script.edit(|state| state.stuck_at = Some(1));
    let model = script.model(1);
    std::thread::scope(|scope| {
        let run = scope.spawn(|| files.run(&model, 4));
        until(|| model.stats().running + model.stats().waiting == 8);
        script.edit(|state| state.stuck_at = None);
        assert_eq!(run.join().unwrap().unwrap().done, 10);
    });
}
