//! Retries, a hub that is down, proxies, and the secrets in their addresses.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use celer_env_config::Url;

use crate::mock::{HANG_UP, Mock, REPO};
use crate::{MODEL, assert_fails};

const REQUESTS: [&str; 4] = ["GET /api", "HEAD /owner", "GET /owner", "GET /cdn"];

#[test]
fn every_request_outlasts_five_failures() {
    let mock = Mock::new(&MODEL);
    let failures = ["429 Slow", "500 Oops", HANG_UP, "503 Down", "408 Late"];
    mock.state().mishaps =
        REQUESTS.iter().flat_map(|&request| failures.map(|head| (request, head))).collect();
    mock.hub().pull(REPO).unwrap();
    assert!(mock.state().mishaps.is_empty());
}

#[test]
fn a_failure_that_lasts_ends_the_pull_and_a_refusal_is_not_retried() {
    for (head, tries, message) in [
        ("502 Bad", 6, "answered 502"),
        (HANG_UP, 6, "cannot reach"),
        ("429 Slow\r\nretry-after: 86400", 1, "a wait of 86400 s"),
        ("404 No", 1, "not found"),
    ] {
        for request in ["GET /api", "GET /cdn"] {
            let mock = Mock::new(&MODEL);
            mock.state().mishaps = vec![(request, head); 20];
            assert_fails(mock.hub().pull(REPO), message);
            assert_eq!(20 - mock.state().mishaps.len(), tries, "{request}: {head}");
        }
    }
}

#[test]
fn the_wait_that_the_hub_asks_for_is_kept() {
    let (mock, start) = (Mock::new(&MODEL), Instant::now());
    mock.state().mishaps = vec![("GET /cdn", "429 Slow\r\nretry-after: 1")];
    mock.hub().pull(REPO).unwrap();
    assert!(start.elapsed() >= Duration::from_secs(1));
}

#[test]
fn a_cached_copy_will_do_while_the_hub_is_down() {
    let mock = Mock::new(&MODEL);
    let snapshot = mock.hub().pull(REPO).unwrap();
    mock.state().mishaps = vec![("GET /api", HANG_UP); 12];
    assert_eq!(mock.hub().pull(REPO).unwrap(), snapshot);
    std::fs::write(snapshot.join("tokenizer.json"), "cut").unwrap();
    assert_fails(mock.hub().pull(REPO), "a damaged tokenizer.json");
}

/// Starts a SOCKS5 proxy that knows the mock hub by any name, and wants the user `me` with the password `s@same`.
fn socks_proxy(hub_port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let serve = move |client: TcpStream| -> io::Result<u64> {
        let bytes = |count: usize| {
            let mut bytes = vec![0; count];
            (&client).read_exact(&mut bytes).map(|()| bytes)
        };
        let counted = || bytes(bytes(1)?[0].into());
        let _version_and_methods = (bytes(1)?, counted()?);
        (&client).write_all(&[5, 2])?;
        let login = (bytes(1)?, counted()?, counted()?);
        (&client).write_all(&[1, u8::from(login != (vec![1], b"me".into(), b"s@same".into()))])?;
        assert_eq!(bytes(4)?, [5, 1, 0, 3], "the proxy is given a name, not an address");
        let _name_and_port = (counted()?, bytes(2)?);
        (&client).write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0])?;
        let hub = TcpStream::connect(("127.0.0.1", hub_port))?;
        std::thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &client, &mut &hub));
            io::copy(&mut &hub, &mut &client)
        })
    };
    std::thread::spawn(move || {
        listener.incoming().flatten().for_each(|client| drop(std::thread::spawn(move || serve(client))));
    });
    port
}

#[test]
fn a_socks_proxy_carries_every_request() {
    for scheme in ["socks5", "socks5h"] {
        let mut mock = Mock::new(&MODEL);
        let port = socks_proxy(mock.port);
        mock.settings.endpoint = Url::new("http://hub.invalid");
        mock.settings.proxy = Some(Url::new(format!("{scheme}://me:wrong@127.0.0.1:{port}")));
        assert_fails(mock.hub().pull(REPO), "password authentication failed");
        mock.settings.proxy = Some(Url::new(format!("{scheme}://me:s%40same@127.0.0.1:{port}")));
        mock.hub().pull(REPO).unwrap();
    }
}

#[test]
fn a_host_in_no_proxy_is_reached_directly() {
    let mut mock = Mock::new(&MODEL);
    mock.settings.proxy = Some(Url::new(format!("socks5://me:wrong@127.0.0.1:{}", socks_proxy(mock.port))));
    mock.settings.no_proxy = vec!["127.0.0.1".into(), ".localhost".into()];
    mock.hub().pull(REPO).unwrap();
}

#[test]
fn no_error_holds_a_secret() {
    let mut mock = Mock::new(&MODEL);
    let check = |mock: &Mock, model: &str, expected: &str| {
        let printed = format!("{:?} {:?}", mock.hub().pull(model).unwrap_err(), mock.hub());
        assert!(printed.contains(expected) && !printed.contains("sesame"), "{printed}");
    };
    mock.settings.endpoint = Url::new(format!("http://me:sesame@127.0.0.1:{}", mock.port));
    for (head, expected) in [
        ("500 Oops", "answered 500"),
        ("401 No\r\nx-error-code: GatedRepo", "is gated"),
        ("302 Found\r\nlocation: /é?signature=sesame", "cannot reach"),
        ("302 Found\r\nlocation: http://[/a b?signature=sesame", "cannot reach"),
        (HANG_UP, "cannot reach"),
    ] {
        mock.state().mishaps = vec![("GET /owner", head); 6];
        check(&mock, REPO, expected);
    }
    check(&mock, "https://me:sesame@hub.invalid/owner/tiny", "not a Hugging Face name");
    for proxy in ["ftp://me:sesame@proxy.invalid", "socks5://me:1/sesame@proxy.invalid"] {
        mock.settings.proxy = Some(Url::new(proxy));
        check(&mock, REPO, "is not an address like");
    }
}
