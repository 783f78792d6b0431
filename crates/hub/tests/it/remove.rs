//! What `rm` takes and what it spares, and the files that repositories share.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use celer_hub::Files;

use crate::mock::{COMMIT, Mock, REPO, sha256, xet_hash};
use crate::{MODEL, WEIGHTS, assert_fails, names_in};

#[test]
fn a_name_goes_alone_while_another_has_its_commit() {
    let mock = Mock::new(&MODEL);
    let hub = mock.hub();
    hub.pull(REPO).unwrap();
    hub.pull("owner/tiny@refs/pr/1").unwrap();
    assert_fails(hub.remove("owner/tiny@refs/pr"), "not in the cache");
    assert_fails(hub.remove(&format!("{REPO}@{}", "2".repeat(40))), "not in the cache");
    assert_eq!(hub.remove("owner/tiny@refs/pr/1").unwrap(), COMMIT.len() as u64);
    let listed = &hub.list().unwrap()[0];
    assert!(listed.complete && listed.revisions == ["main"]);

    fs::create_dir(mock.folder().join("trees")).unwrap();
    fs::write(mock.folder().join(format!("trees/{COMMIT}.json")), "").unwrap();
    assert_eq!(hub.remove("owner/tiny@main").unwrap(), listed.bytes);
    assert!(!mock.folder().exists());
}

#[test]
fn the_last_revision_spares_the_download_of_another() {
    let mock = Mock::new(&MODEL);
    mock.hub().pull(REPO).unwrap();
    fs::write(mock.folder().join("blobs/abc.incomplete"), "half").unwrap();
    mock.hub().remove(&format!("{REPO}@{COMMIT}")).unwrap();
    assert_eq!(names_in(&mock.folder().join("blobs")), ["abc.incomplete"]);
    assert_eq!(mock.hub().remove(REPO).unwrap(), 4);
}

#[test]
fn what_a_link_leads_to_is_spared() {
    let snapshot = format!("snapshots/{COMMIT}");
    for (part, model) in
        [("", REPO), ("blobs", REPO), ("blobs", "owner/tiny@main"), (&snapshot, "owner/tiny@main")]
    {
        let mock = Mock::new(&MODEL);
        mock.hub().pull(REPO).unwrap();
        let link = PathBuf::from_iter(&mock.folder().join(part));
        let moved = mock.home.path().join("moved");
        fs::rename(&link, &moved).unwrap();
        symlink(&moved, &link).unwrap();
        let before = names_in(&moved);
        let freed = mock.hub().remove(model).unwrap();
        assert_eq!(names_in(&moved), before, "{part} of {model}");
        assert!(freed <= COMMIT.len() as u64, "{part} of {model} freed {freed}");
    }
}

/// The mock's weights, as Python leaves them after it has downloaded `owner/twin`.
struct Shared {
    file: PathBuf,
    manifest: PathBuf,
    size: u64,
}

impl Shared {
    fn plant(mock: &Mock) -> Self {
        let root = mock.home.path().join("hub");
        let weights = mock.state().files[WEIGHTS].clone();
        let hash = xet_hash(&weights);
        let blob = format!("models--owner--twin/blobs/{}", sha256(&weights));
        let relative = format!("blobs/{}/{hash}", &hash[..2]);
        let file = root.join(&relative);
        let manifest = root.join(format!("{relative}.refs"));
        for path in [&file, &root.join(&blob)] {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
        }
        fs::write(root.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
        fs::write(&file, &weights).unwrap();
        fs::write(&manifest, format!("{blob}\n")).unwrap();
        symlink(format!("../../{relative}"), root.join(blob)).unwrap();
        Self { file, manifest, size: weights.len() as u64 }
    }

    fn users(&self) -> Vec<String> {
        let manifest = fs::read_to_string(&self.manifest).unwrap();
        manifest.lines().map(|line| line.split('/').next().unwrap().into()).collect()
    }
}

fn fetched_weights(mock: &Mock) -> bool {
    mock.take_log().iter().any(|line| line.starts_with("GET /cdn"))
}

#[test]
fn a_shared_file_is_reused_and_counted_and_goes_with_its_last_user() {
    for model in [REPO, "owner/tiny@main"] {
        let mock = Mock::new(&MODEL);
        let (hub, shared) = (mock.hub(), Shared::plant(&mock));
        let weights = hub.fetch(REPO, Files::Model).unwrap().join(WEIGHTS);
        assert!(!fetched_weights(&mock));
        assert_eq!(weights.canonicalize().unwrap(), shared.file.canonicalize().unwrap());
        assert_eq!(shared.users(), ["models--owner--twin", "models--owner--tiny"]);

        let all_files: usize = mock.state().files.values().map(Vec::len).sum();
        let whole = (all_files + COMMIT.len()) as u64;
        assert_eq!(Vec::from_iter(hub.list().unwrap().iter().map(|model| model.bytes)), [whole, shared.size]);
        assert_eq!(hub.remove("owner/twin").unwrap(), 0);
        assert_eq!(shared.users(), ["models--owner--tiny"]);
        assert_eq!(hub.remove(model).unwrap(), whole);
        assert!(!shared.file.exists() && !shared.manifest.exists());
    }
}

#[test]
fn a_shared_file_is_kept_if_its_manifest_is_stale_or_lost() {
    let mock = Mock::new(&MODEL);
    let shared = Shared::plant(&mock);
    mock.hub().pull(REPO).unwrap();
    fs::write(&shared.manifest, "").unwrap();
    mock.hub().remove(REPO).unwrap();
    assert_eq!(shared.users(), ["models--owner--twin"]);
    fs::remove_file(&shared.manifest).unwrap();
    assert_eq!(mock.hub().remove("owner/twin").unwrap(), 0);
    assert!(shared.file.exists());
}

#[test]
fn a_damaged_shared_file_is_neither_used_nor_written_through() {
    let mock = Mock::new(&MODEL);
    let shared = Shared::plant(&mock);
    mock.hub().pull(REPO).unwrap();
    let damaged = vec![0; shared.size as usize];
    fs::write(&shared.file, &damaged).unwrap();
    assert_eq!(fs::read(mock.hub().pull(REPO).unwrap().join(WEIGHTS)).unwrap(), mock.state().files[WEIGHTS]);
    assert_eq!(
        (fs::read(&shared.file).unwrap(), shared.users()),
        (damaged, vec!["models--owner--twin".into()])
    );
}

#[test]
fn the_shared_store_can_be_turned_off() {
    let mut mock = Mock::new(&MODEL);
    let shared = Shared::plant(&mock);
    mock.settings.reuse_shared_blobs = false;
    mock.hub().pull(REPO).unwrap();
    assert!(fetched_weights(&mock) && shared.users() == ["models--owner--twin"]);
}
