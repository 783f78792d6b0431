//! The commands of `chat`.

use serde_json::{Value, json};

use crate::fixture::{Place, Run};

fn chat(place: &Place, input: &str) -> Run {
    place.pipe(input, "chat model -n 4")
}

fn saved(place: &Place, name: &str) -> Value {
    serde_json::from_slice(&place.read(name)).unwrap()
}

fn said_by(role: &str, saved: &Value) -> Vec<String> {
    let messages = saved["messages"].as_array().unwrap().iter().filter(|message| message["role"] == role);
    messages.map(|message| message["content"].as_str().unwrap().into()).collect()
}

#[test]
fn quotes_and_slashes_decide_what_the_model_is_sent() {
    let place = Place::with("llama");
    place.write("notes", "Notes\n");
    let input = "/nonesuch Hi\nFirst\n\"\"\"\r\n  a\n\n/bye\n\"\"\"b\n\"\"\"\nc\"\"\"\n\"\"\"d\"\"\"\n//etc\n/save out\n/bye\n/save unread";
    let run = place.pipe(input, "chat model -n 4 -f notes");
    assert!(run.code == Some(0) && run.stderr.contains("unknown command /nonesuch"), "{run:?}");
    let sent = said_by("user", &saved(&place, "out"));
    assert_eq!(sent, ["Notes\n\nFirst", "  a\n\n/bye\n\"\"\"b\n\"\"\"\nc", "d", "/etc"]);
    assert!(!place.path("unread").exists());
    chat(&place, "\"\"\"\nopen").fails(1, &["closing"]);
}

#[test]
fn set_does_what_the_flags_do_and_a_bad_value_changes_nothing() {
    let place = Place::with("llama");
    let good = "/set system Old\n/set system \"\"\"\nBrief\n\"\"\"\n/set parameter temperature 2.7\n/set seed 1\n\
                /set parameter num_predict 9\n/set top-k 1\n/set top_k default\n/clear\n";
    let bad = "/set temperature 0,7\n/set temperature -1\n/set seed 1.5\n/set top_p nan\n/set nonesuch 1\n/set system\n";
    let run = chat(&place, &format!("{good}{bad}Hi\n"));
    assert_eq!(run.stderr.matches("error: ").count(), bad.lines().count(), "{run:?}");
    assert_eq!(run.ok(), place.pipe("Hi", "chat model --system Brief --temp 2.7 --seed 1 -n 9").ok());
}

#[test]
fn a_saved_chat_goes_on_as_if_it_had_never_stopped() {
    let place = Place::with("llama");
    let start = "/set system Brief\n/set temperature 2.7\n/set seed 1\nHi\n/save 'my chat'\n";
    let whole = chat(&place, &format!("{start}More\n")).ok();
    assert_eq!(saved(&place, "my chat")["temperature"], json!(2.7));
    let rest = chat(&place, "Forgotten\n/load my chat\nMore\n/save my chat\n").ok();
    assert_eq!(whole.lines().last(), rest.lines().last());
    assert_eq!(said_by("user", &saved(&place, "my chat")), ["Hi", "More"]);
    Run::of(place.command("generate model").args(["--request", "my chat"])).ok();
}

#[test]
fn save_and_load_lose_nothing() {
    let place = Place::with("llama");
    let request = r#"{"messages": [{"role": "user", "content": "Mine"}], "temperature": -1}"#;
    place.write("mine.json", request);
    place.write("roleless.json", r#"{"messages": [{"content": "Hi"}]}"#);
    chat(&place, "/save mine.json").fails(1, &["not a saved chat"]);
    chat(&place, "/save model/config.json").fails(1, &["a file of the model"]);
    chat(&place, "/save model/added_tokens.json").fails(1, &["a file of the model"]);
    chat(&place, "/save no/folder").fails(1, &["cannot write no/folder"]);
    assert_eq!(place.read("mine.json"), request.as_bytes());

    let run = chat(
        &place,
        "Hi\n/load mine.json\n/load roleless.json\n/load model/config.json\n/load none\n/save out",
    );
    assert_eq!(run.stderr.matches("error: ").count(), 4, "{run:?}");
    assert_eq!(said_by("user", &saved(&place, "out")), ["Hi"]);
}
