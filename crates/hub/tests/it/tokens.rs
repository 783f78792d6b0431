//! Which token is sent, and refreshing that of a browser login.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{SystemTime, UNIX_EPOCH};

use celer_env_config::Secret;

use crate::MODEL;
use crate::mock::{Mock, REPO};

const HOUR: u64 = 3600;
const OTHER_TOKEN: &str = "[CI; 100% é]\nhf_token = hf_other\n\n";

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// The token that a pull sends, and its requests for a new one.
fn pull(mock: &Mock) -> (Option<String>, Vec<String>) {
    mock.hub().pull(REPO).unwrap();
    let (posts, rest): (Vec<_>, Vec<_>) =
        mock.take_log().into_iter().partition(|line| line.starts_with("POST"));
    (rest[0].split_once(" as ").map(|(_, token)| token.into()), posts)
}

/// Leaves the files as `hf auth login` does, and returns the text of `stored_tokens`.
fn log_in(mock: &Mock, expires_at: u64) -> String {
    let stored = format!(
        "[oauth-me]\nhf_token = hf_old\nrefresh_token = once+only\nexpires_at = {expires_at}\n\n{OTHER_TOKEN}"
    );
    fs::write(mock.home.path().join("stored_tokens"), &stored).unwrap();
    fs::write(mock.home.path().join("token"), "hf_old").unwrap();
    stored
}

fn read(mock: &Mock, name: &str) -> String {
    fs::read_to_string(mock.home.path().join(name)).unwrap()
}

#[test]
fn each_source_of_a_token_outranks_those_before_it() {
    let mut mock = Mock::new(&MODEL);
    fs::write(mock.home.path().join("token"), "hf_home\n").unwrap();
    assert_eq!(pull(&mock).0.unwrap(), "hf_home");
    mock.settings.token_path = Some(mock.home.path().join("elsewhere"));
    assert_eq!(pull(&mock).0, None);
    fs::write(mock.home.path().join("elsewhere"), "hf_path").unwrap();
    assert_eq!(pull(&mock).0.unwrap(), "hf_path");
    mock.settings.token = Some(Secret::new("hf_variable"));
    assert_eq!(pull(&mock).0.unwrap(), "hf_variable");
    mock.settings.anonymous = true;
    assert_eq!(pull(&mock).0, None);
}

#[test]
fn a_login_is_refreshed_in_its_last_day_and_saved() {
    let mock = Mock::new(&MODEL);
    mock.state().oauth =
        r#"{"access_token": "hf_new", "refresh_token": "next", "expires_in": 360000}"#.into();
    log_in(&mock, now() + 25 * HOUR);
    assert_eq!(pull(&mock), (Some("hf_old".into()), vec![]));

    log_in(&mock, now() + 23 * HOUR);
    let (token, posts) = pull(&mock);
    assert_eq!((token.unwrap().as_str(), posts.len()), ("hf_new", 1));
    assert!(posts[0].contains("grant_type=refresh_token&refresh_token=once%2Bonly&client_id="), "{posts:?}");
    assert_eq!(read(&mock, "token"), "hf_new");
    let stored = read(&mock, "stored_tokens");
    let rest =
        stored.strip_prefix("[oauth-me]\nhf_token = hf_new\nrefresh_token = next\nexpires_at = ").unwrap();
    let (expires_at, others) = rest.split_once("\n\n").unwrap();
    assert!(expires_at.parse::<u64>().unwrap().abs_diff(now() + 100 * HOUR) < 60);
    assert_eq!(others, OTHER_TOKEN);
    for name in ["token", "stored_tokens"] {
        assert_eq!(mock.home.path().join(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    assert_eq!(pull(&mock), (Some("hf_new".into()), vec![]));
}

#[test]
fn programs_that_start_together_spend_the_refresh_token_once() {
    let mock = Mock::new(&MODEL);
    mock.state().oauth = r#"{"access_token": "hf_new", "expires_in": 360000}"#.into();
    log_in(&mock, 0);
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(|| mock.hub().pull(REPO).unwrap()))));
    let log = mock.take_log();
    assert_eq!(log.iter().filter(|line| line.starts_with("POST")).count(), 1);
    assert!(!log.iter().any(|line| line.ends_with("as hf_old")), "{log:?}");
    assert!(read(&mock, "stored_tokens").contains("refresh_token = once+only"));
}

#[test]
fn a_refresh_that_fails_changes_nothing() {
    for answer in [r#"{"error": "invalid_grant"}"#, "<html>"] {
        let mock = Mock::new(&MODEL);
        mock.state().oauth = answer.into();
        let stored = log_in(&mock, 0);
        assert_eq!(pull(&mock).0.unwrap(), "hf_old");
        assert_eq!((read(&mock, "token"), read(&mock, "stored_tokens")), ("hf_old".into(), stored));
    }
}
