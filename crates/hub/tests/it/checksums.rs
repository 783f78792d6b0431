//! Damage in transit and in the cache.

use std::fs;

use crate::mock::{Mock, REPO, sha256};
use crate::{MODEL, WEIGHTS, assert_fails};

#[test]
fn any_file_that_arrives_damaged_is_thrown_away() {
    for name in MODEL {
        let mock = Mock::new(&MODEL);
        mock.state().corrupt = Some(name);
        assert_fails(mock.hub().pull(REPO), &format!("{name} from {REPO} arrived damaged"));
        mock.state().corrupt = None;
        assert_eq!(fs::read(mock.hub().pull(REPO).unwrap().join(name)).unwrap(), mock.state().files[name]);
    }
}

#[test]
fn a_small_file_is_named_as_git_names_it() {
    let mock = Mock::new(&MODEL);
    mock.state().files.insert("config.json".into(), b"{}\n".into());
    let link = mock.hub().pull(REPO).unwrap().join("config.json").read_link().unwrap();
    // From `echo {} | git hash-object --stdin`.
    assert!(link.ends_with("0967ef424bce6791893e9a57bb952f80fd536e93"), "{link:?}");
}

#[test]
fn pull_mends_a_cached_file_and_fetches_no_other() {
    let mut mock = Mock::new(&MODEL);
    let snapshot = mock.hub().pull(REPO).unwrap();
    for name in MODEL {
        let path = snapshot.join(name);
        let right = mock.state().files[name].clone();
        let wrong = vec![0; right.len()];
        let damages: [&dyn Fn(); 3] =
            [&|| fs::write(&path, &wrong).unwrap(), &|| fs::write(&path, &right[1..]).unwrap(), &|| {
                fs::remove_file(path.canonicalize().unwrap()).unwrap()
            }];
        for damage in damages {
            damage();
            mock.settings.offline = true;
            assert_fails(mock.hub().pull(REPO), "the cached copy of owner/tiny");
            mock.settings.offline = false;
            mock.take_log();
            mock.hub().pull(REPO).unwrap();
            assert_eq!(fs::read(&path).unwrap(), right);
            assert_eq!(mock.take_log().iter().filter(|line| line.starts_with("GET /owner")).count(), 1);
        }
        // A cache that was copied without its links.
        fs::remove_file(&path).unwrap();
        fs::write(&path, &wrong).unwrap();
        mock.hub().pull(REPO).unwrap();
        assert_eq!(fs::read(&path).unwrap(), right);
    }
}

#[test]
fn bad_bytes_from_an_earlier_run_do_not_fail_this_one() {
    let mock = Mock::new(&MODEL);
    let right = mock.state().files[WEIGHTS].clone();
    fs::create_dir_all(mock.folder().join("blobs")).unwrap();
    fs::write(mock.folder().join(format!("blobs/{}.incomplete", sha256(&right))), "wrong").unwrap();
    assert_eq!(fs::read(mock.hub().pull(REPO).unwrap().join(WEIGHTS)).unwrap(), right);
}
