//! Starting from the cache, listing it and removing from it.

use std::fs;

use celer_hub::Files;

use crate::mock::{COMMIT, Mock, REPO};
use crate::{MODEL, assert_fails, names_in};

/// Leaves a snapshot as another tool might have.
fn plant(mock: &Mock, names: &[&str]) {
    let snapshot = mock.folder().join("snapshots").join(COMMIT);
    fs::create_dir_all(&snapshot).unwrap();
    fs::create_dir_all(mock.folder().join("refs")).unwrap();
    fs::write(mock.folder().join("refs/main"), format!("{COMMIT}\n")).unwrap();
    names.iter().for_each(|name| fs::write(snapshot.join(name), name.repeat(100)).unwrap());
}

#[test]
fn a_cached_model_or_a_folder_needs_no_network() {
    let mut mock = Mock::new(&MODEL);
    plant(&mock, &MODEL);
    for offline in [false, true] {
        mock.settings.offline = offline;
        for files in [Files::Config, Files::Template, Files::Tokenizer, Files::Model] {
            assert!(mock.hub().fetch(REPO, files).unwrap().ends_with(COMMIT));
        }
    }
    assert_eq!(mock.hub().fetch(mock.home.path(), Files::Model).unwrap(), mock.home.path());
    assert_fails(mock.hub().fetch("owner/other", Files::Model), "HF_HUB_OFFLINE");
    assert_fails(mock.hub().pull("owner/other"), "HF_HUB_OFFLINE");
    assert!(mock.hub().pull(REPO).unwrap().ends_with(COMMIT));
    assert!(mock.take_log().is_empty());
}

#[test]
fn a_copy_without_its_image_processor_is_completed_once_for_a_model_that_is_to_see() {
    const PROCESSOR: &str = "preprocessor_config.json";
    let mock = Mock::new(&[&MODEL[..], &[PROCESSOR]].concat());
    plant(&mock, &MODEL);
    assert!(!mock.hub().fetch(REPO, Files::Model).unwrap().join(PROCESSOR).exists());
    assert!(mock.hub().fetch(REPO, Files::Vision).unwrap().join(PROCESSOR).exists());
    assert_eq!(mock.take_log().iter().filter(|line| line.starts_with("GET /")).count(), 2);
    mock.hub().fetch(REPO, Files::Vision).unwrap();
    assert!(mock.take_log().is_empty());
}

#[test]
fn a_snapshot_with_a_shard_missing_is_completed() {
    let files = [
        "config.json",
        "tokenizer.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ];
    let mut mock = Mock::new(&files);
    plant(&mock, &files[..3]);
    mock.settings.offline = true;
    assert_fails(mock.hub().fetch(REPO, Files::Model), "lacks some of its weights");

    mock.settings.offline = false;
    assert_eq!(names_in(&mock.hub().fetch(REPO, Files::Model).unwrap()).len(), 4);
    assert_eq!(mock.take_log().iter().filter(|line| line.starts_with("GET /owner")).count(), 1);
}

#[test]
fn pull_updates_and_remove_keeps_shared_blobs() {
    let (mock, newer) = (Mock::new(&MODEL), "2".repeat(40));
    let hub = mock.hub();
    assert!(hub.list().unwrap().is_empty());
    hub.pull(REPO).unwrap();
    mock.state().commit = newer.clone();
    mock.state().files.insert("config.json".into(), b"{}".into());
    assert!(hub.fetch(REPO, Files::Model).unwrap().ends_with(COMMIT));
    assert!(hub.pull(REPO).unwrap().ends_with(&newer));

    let listed = hub.list().unwrap();
    assert_eq!((listed.len(), listed[0].name.as_str(), listed[0].complete), (1, REPO, true));
    assert_eq!(listed[0].revisions, [COMMIT, "main"]);

    let old_config = 100 * "config.json".len() as u64;
    assert_fails(hub.remove("owner/tiny@v9"), "not in the cache");
    assert_eq!(hub.remove(&format!("{REPO}@{COMMIT}")).unwrap(), old_config);
    assert!(hub.list().unwrap()[0].complete);
    assert_eq!(hub.remove(REPO).unwrap(), listed[0].bytes - old_config);
    assert!(hub.list().unwrap().is_empty());
    assert_fails(hub.remove(REPO), "not in the cache");
}
