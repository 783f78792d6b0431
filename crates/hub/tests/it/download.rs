//! What is fetched, and what happens when fetching fails.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use celer_env_config::{Secret, Url};
use celer_hub::{Files, Hub};

use crate::mock::{COMMIT, Mock, REPO, sha256};
use crate::{MODEL, WEIGHTS, assert_fails, names_in};

fn assert_has_weights(mock: &Mock) {
    let folder = mock.hub().fetch(REPO, Files::Model).unwrap();
    assert_eq!(fs::read(folder.join(WEIGHTS)).unwrap(), mock.state().files[WEIGHTS]);
}

#[test]
fn each_job_fetches_only_its_files() {
    let litter =
        ["README.md", "pytorch_model.bin", "tokenizer.model", "tekken.json", "consolidated.safetensors"];
    let nested = ["original/model.safetensors", "../model.safetensors", "._model.safetensors"];
    let mock = Mock::new(&[&MODEL[..], &litter, &nested, &["chat_template.jinja"]].concat());
    let mut expected = Vec::new();
    for (files, added) in [
        (Files::Config, &["config.json"][..]),
        (Files::Template, &["chat_template.jinja", "tokenizer_config.json"]),
        (Files::Tokenizer, &["tokenizer.json"]),
        (Files::Model, &[WEIGHTS]),
    ] {
        expected.extend(added.iter().copied());
        expected.sort_unstable();
        assert_eq!(names_in(&mock.hub().fetch(REPO, files).unwrap()), expected);
    }
    let downloads = mock.take_log().into_iter().filter(|line| line.starts_with("GET /owner"));
    assert_eq!(downloads.count(), expected.len());
}

#[test]
fn a_draft_head_needs_no_tokenizer_and_is_found_in_the_cache() {
    let mock = Mock::new(&["config.json", WEIGHTS]);
    let folder = mock.hub().fetch(REPO, Files::Weights).unwrap();
    assert_eq!(names_in(&folder), ["config.json", WEIGHTS]);
    mock.take_log();
    assert_eq!(mock.hub().fetch(REPO, Files::Weights).unwrap(), folder);
    assert_eq!(mock.take_log(), Vec::<String>::new());
}

#[test]
fn a_tekken_file_serves_as_both_tokenizer_and_template() {
    let mut mock = Mock::new(&["config.json", WEIGHTS, "tekken.json"]);
    assert_eq!(names_in(&mock.hub().fetch(REPO, Files::Config).unwrap()), ["config.json"]);
    assert_eq!(names_in(&mock.hub().fetch(REPO, Files::Template).unwrap()), ["config.json", "tekken.json"]);
    let snapshot = mock.hub().pull(REPO).unwrap();

    mock.settings.offline = true;
    for files in [Files::Template, Files::Tokenizer, Files::Model] {
        assert_eq!(mock.hub().fetch(REPO, files).unwrap(), snapshot);
    }
}

#[test]
fn the_layout_is_the_standard_one() {
    let mock = Mock::new(&MODEL);
    let snapshot = mock.hub().pull(REPO).unwrap();
    assert_eq!(snapshot, mock.folder().join("snapshots").join(COMMIT));
    assert_eq!(fs::read_to_string(mock.folder().join("refs/main")).unwrap(), COMMIT);
    let blob = format!("../../blobs/{}", sha256(&mock.state().files[WEIGHTS]));
    assert_eq!(snapshot.join(WEIGHTS).read_link().unwrap().to_str().unwrap(), blob);
}

#[test]
fn an_index_is_followed_only_if_its_shards_exist() {
    let shards = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    for (second, expected) in [(shards[1], 2), ("model-00002-of-00005.safetensors", 3)] {
        let mock = Mock::new(&[&MODEL[..], &shards].concat());
        let index = serde_json::json!({"weight_map": {"a": shards[0], "b": second}});
        mock.state().files.insert("model.safetensors.index.json".into(), index.to_string().into());
        let names = names_in(&mock.hub().fetch(REPO, Files::Model).unwrap());
        assert_eq!(names.iter().filter(|name| name.ends_with(".safetensors")).count(), expected);
        assert!(mock.hub().list().unwrap()[0].complete);
    }
}

#[test]
fn revisions_are_resolved_and_remembered() {
    let mock = Mock::new(&MODEL);
    for revision in ["refs/pr/1", COMMIT] {
        assert!(mock.hub().fetch(format!("{REPO}@{revision}"), Files::Model).unwrap().ends_with(COMMIT));
    }
    assert_eq!(mock.hub().list().unwrap()[0].revisions, ["refs/pr/1"]);
    assert_fails(mock.hub().pull("owner/tiny@v9"), "no revision \"v9\"");
}

#[test]
fn a_token_opens_a_gated_model_and_stays_off_the_cdn() {
    let mut mock = Mock::new(&MODEL);
    mock.state().gate = Some("hf_good");
    assert_fails(mock.hub().pull(REPO), "is gated; accept its terms");

    fs::write(mock.home.path().join("token"), "hf_good\r\n").unwrap();
    assert_has_weights(&mock);
    assert!(mock.take_log().contains(&format!("GET /cdn/{WEIGHTS}")));

    mock.settings.token = Some(Secret::new("hf_expired"));
    let message = mock.hub().pull(REPO).unwrap_err().to_string();
    assert!(message.contains("check that your token") && !message.contains("hf_expired"), "{message}");
}

#[test]
fn unusable_repositories_are_refused_before_any_download() {
    for (files, expected) in [
        (&["README.md", "mmproj.gguf"][..], "no GGUF model"),
        (&["config.json", "pytorch_model.bin"], "only pickled"),
        (&["adapter_config.json", "adapter_model.safetensors"], "is an adapter"),
        (&["config.json"], "no .safetensors"),
        (&[WEIGHTS], "no config.json"),
    ] {
        let mock = Mock::new(files);
        assert_fails(mock.hub().fetch(REPO, Files::Model), expected);
        assert_eq!(mock.take_log().len(), 1);
        assert!(mock.hub().list().unwrap().is_empty());
    }
}

#[test]
fn a_config_that_fails_its_check_keeps_the_weights_from_being_fetched() {
    let mock = Mock::new(&MODEL);
    let hub = mock.hub().with_config_check(|config| anyhow::bail!("it says {}", fs::read_to_string(config)?));
    assert_fails(hub.pull(REPO), "weights were not downloaded: it says config.json");
    assert_fails(hub.fetch(REPO, Files::Model), "weights were not downloaded");
    assert!(!mock.take_log().iter().any(|line| line.contains(WEIGHTS)));
    assert!(hub.fetch(REPO, Files::Config).is_ok());
}

#[test]
fn a_cancelled_download_fetches_no_more_and_can_be_run_again() {
    let mock = Mock::new(&MODEL);
    let hub = mock.hub().with_config_check(|_| {
        celer_allowance::cancellation().store(true, Ordering::Relaxed);
        Ok(())
    });
    let fetched = celer_allowance::within(usize::MAX, &Arc::default(), || hub.fetch(REPO, Files::Model));
    assert!(!matches!(fetched, Ok(Ok(_))));
    assert!(!mock.take_log().iter().any(|line| line.contains(WEIGHTS)));
    assert_has_weights(&mock);
}

#[test]
fn bad_names_and_servers_are_explained() {
    let mut mock = Mock::new(&MODEL);
    for name in
        ["tiny", "./owner/tiny", "a/b/c", "owner/..", "owner/tiny@../x", "owner/tiny@", "a--b/c", "a-/b", ""]
    {
        assert_fails(mock.hub().fetch(name, Files::Model), "there is no model at");
        assert_fails(mock.hub().remove(name), "is not a Hugging Face name");
    }
    assert!(mock.take_log().is_empty());
    assert_fails(mock.hub().fetch("owner/tinny", Files::Model), "check the spelling");

    mock.state().commit = "../escape".into();
    assert_fails(mock.hub().pull(REPO), "does not answer as a Hugging Face hub");

    // A server of the test's own that hangs up on everyone.
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    mock.settings.endpoint = Url::new(format!("http://{}", listener.local_addr().unwrap()));
    std::thread::spawn(move || listener.incoming().for_each(drop));
    assert_fails(mock.hub().pull(REPO), "cannot reach");
}

#[test]
fn a_connection_that_keeps_breaking_is_resumed() {
    let mock = Mock::new(&MODEL);
    mock.state().cut_after = Some(300);
    assert_has_weights(&mock);
    assert!(mock.take_log().contains(&format!("GET /cdn/{WEIGHTS} from 1500")));
}

#[test]
fn an_interrupted_download_leaves_nothing_complete_and_resumes() {
    for ignore_ranges in [false, true] {
        let mock = Mock::new(&MODEL);
        mock.state().cut_at = Some(700);
        assert_fails(mock.hub().pull(REPO), "run the command again to resume");
        assert_eq!(names_in(&mock.folder()), ["blobs"]);
        assert!(!mock.hub().list().unwrap()[0].complete);

        mock.take_log();
        mock.state().cut_at = None;
        mock.state().ignore_ranges = ignore_ranges;
        assert_has_weights(&mock);
        assert!(mock.take_log().contains(&format!("GET /cdn/{WEIGHTS} from 700")));
    }
}

#[test]
fn a_file_that_only_xet_serves_is_refused_with_advice() {
    let mock = Mock::new(&MODEL);
    mock.state().claimed_size = Some(50_000_000_001);
    assert_fails(mock.hub().pull("owner/tiny@refs/pr/1"), "`hf download owner/tiny --revision refs/pr/1`");
    assert!(!mock.take_log().iter().any(|line| line.starts_with("GET /cdn")));
}

#[test]
fn a_model_too_large_for_the_disk_is_refused_first() {
    let mock = Mock::new(&["config.json"]);
    let shard_bytes = 50_000_000_000;
    let shards = fs4::available_space(mock.home.path()).unwrap() / shard_bytes + 2;
    let shard = |number| (format!("model-{number}.safetensors"), format!("{number}").into_bytes());
    mock.state().files.extend((0..shards).map(shard));
    mock.state().claimed_size = Some(shard_bytes);
    assert_fails(mock.hub().pull(REPO), "free some space");
    assert!(!mock.take_log().iter().any(|line| line.starts_with("GET /cdn")));
}

#[test]
#[cfg(target_os = "linux")]
fn a_disk_that_fills_up_is_named() {
    let mock = Mock::new(&MODEL);
    let partial = format!("blobs/{}.incomplete", sha256(&mock.state().files[WEIGHTS]));
    fs::create_dir_all(mock.folder().join("blobs")).unwrap();
    std::os::unix::fs::symlink("/dev/full", mock.folder().join(partial)).unwrap();
    assert_fails(mock.hub().pull(REPO), "is full");
    assert_eq!(names_in(&mock.folder()), ["blobs"]);
}

#[test]
fn downloads_at_the_same_time_share_the_work() {
    let mock = Mock::new(&MODEL);
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| assert_has_weights(&mock)))));
    assert_eq!(mock.take_log().iter().filter(|line| line.starts_with("GET /cdn")).count(), 1);
}

#[test]
#[ignore = "needs the Hugging Face hub"]
fn a_real_model_downloads() {
    let home = tempfile::tempdir().unwrap();
    let hub = Hub::new(&celer_env_config::Hub { cache: Some(home.path().into()), ..Default::default() });
    let folder = hub.fetch("HuggingFaceTB/SmolLM2-135M-Instruct", Files::Model).unwrap();
    assert_eq!(folder.join(WEIGHTS).metadata().unwrap().len(), 269_060_552);
    assert!(hub.list().unwrap()[0].complete);
}

#[test]
fn an_embedder_comes_with_its_steps_even_if_the_cache_had_it_without_them() {
    let steps = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"];
    let mock =
        Mock::new(&[&MODEL[..], &steps, &["sentence_bert_config.json", "onnx/model.safetensors"]].concat());
    let modules =
        [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense"), ("3_Normalize", "Normalize")];
    let modules =
        modules.map(|(path, kind)| serde_json::json!({"path": path, "type": format!("models.{kind}")}));
    mock.state().files.insert("modules.json".into(), serde_json::to_vec(&modules).unwrap());

    let folder = mock.hub().fetch(REPO, Files::Model).unwrap();
    let is_whole =
        || steps.iter().all(|name| folder.join(name).is_file()) && folder.join("modules.json").is_file();
    assert!(is_whole() && !folder.join("onnx").exists());
    for lost in ["modules.json", steps[2]] {
        fs::remove_file(folder.join(lost)).unwrap();
        mock.hub().fetch(REPO, Files::Pipeline).unwrap();
        assert!(is_whole(), "{lost}");
    }
}

#[test]
fn the_hub_is_not_asked_again_for_steps_that_it_does_not_have() {
    let mock = Mock::new(&MODEL);
    mock.hub().fetch(REPO, Files::Model).unwrap();
    mock.take_log();
    mock.hub().fetch(REPO, Files::Pipeline).unwrap();
    assert_eq!(mock.take_log(), Vec::<String>::new());
}
