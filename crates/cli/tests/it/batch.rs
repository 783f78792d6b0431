//! `batch`. The server's own tests cover its rows and its reruns.

use serde_json::{Value, json};

use crate::fixture::Place;

#[test]
fn every_spelling_of_the_command_fills_the_same_output() {
    let place = Place::with("llama");
    let line =
        |id: u8| json!({"custom_id": id.to_string(), "url": "/v1/completions", "body": {"prompt": "Hi"}});
    let mut input = String::new();
    for (id, files) in (0..).zip(["-m model in", "model in", "--model model -i in", "model -"]) {
        input += &format!("{}\n", line(id));
        place.write("in", &input);
        assert_eq!(place.pipe(&input, &format!("batch {files} -o out -n 3 -np 2")).ok(), "");
    }
    let text = String::from_utf8(place.read("out")).unwrap();
    let rows = Vec::from_iter(text.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()));
    assert_eq!(
        Vec::from_iter(rows.iter().map(|row| row["custom_id"].as_str().unwrap())),
        ["0", "1", "2", "3"]
    );
    assert!(rows.iter().all(|row| row["response"]["body"]["usage"]["completion_tokens"] == 3), "{text}");

    place.run("batch model in -o ./in").fails(1, &["also the input"]);
    place.run("batch model in -o model/config.json").fails(1, &["a file of the model"]);
    place.run("batch -m model -o out").fails(2, &["one file of requests"]);
    place.run("batch model none -o new").fails(1, &["cannot read none"]);
    assert!(place.read("in") == input.as_bytes() && !place.path("new").exists());
}

#[test]
fn an_embedder_answers_a_batch_too() {
    let place = Place::with("../pooled/bert");
    place.write(
        "in",
        json!({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": ["A", "B"]}}).to_string(),
    );
    place.run("batch model in -o out").ok();
    let row: Value = serde_json::from_slice(&place.read("out")).unwrap();
    assert_eq!(row["response"]["body"]["data"].as_array().unwrap().len(), 2, "{row}");
}
