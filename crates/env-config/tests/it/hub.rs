//! The hub's tokens and proxies, and the secrets in addresses.

use celer_env_config::{Environment, Settings, Url};

#[test]
fn an_address_prints_without_its_secrets_however_it_is_spelt() {
    for (address, printed) in [
        ("https://mirror.example:8/hub", "https://mirror.example:8/hub"),
        ("https://me:sesame@mirror.example/hub", "https://(hidden)@mirror.example/hub"),
        ("https://sesame@mirror.example", "https://(hidden)@mirror.example"),
        ("socks5h://me:sesame/sesame#sesame@sesame@proxy:1", "socks5h://(hidden)@proxy:1"),
        ("me:sesame://sesame@proxy:1", "(hidden)@proxy:1"),
        ("https://mirror.example?key=sesame", "https://mirror.example?(hidden)"),
        ("https://mirror.example?key=sesame@sesame", "https://(hidden)"),
    ] {
        assert_eq!(Url::new(address).to_string(), printed);
        for name in ["HF_ENDPOINT", "HTTPS_PROXY", "http_proxy", "ALL_PROXY"] {
            let pairs = [(name, address)];
            let (settings, environment) = (Settings::from_pairs(pairs), Environment::from_pairs(pairs));
            let description = environment.describe();
            let json = serde_json::to_string(&description).unwrap();
            // An environment's debug form has its warnings.
            let all = format!("{settings:?} {environment:?} {description} {description:?} {json}");
            assert!(all.contains(printed) && !all.contains("sesame"), "{name}={address}");
        }
    }
}

#[test]
fn each_proxy_variable_outranks_those_before_it() {
    let for_https = ["HTTP_PROXY", "ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy"];
    let for_http = ["ALL_PROXY", "HTTP_PROXY", "http_proxy"];
    for (endpoint, names) in [("https://hub", &for_https[..]), ("http://hub", &for_http)] {
        let mut pairs = vec![("HF_ENDPOINT", endpoint)];
        for &name in names {
            pairs.push((name, name));
            assert_eq!(Settings::from_pairs(pairs.clone()).hub.proxy, Some(Url::new(name)));
        }
    }
    let pairs = [("HF_ENDPOINT", "http://hub"), ("HTTPS_PROXY", "proxy"), ("NO_PROXY", "a.example, b,")];
    let hub = Settings::from_pairs(pairs).hub;
    assert_eq!((hub.proxy, hub.no_proxy), (None, vec!["a.example".into(), "b".into()]));
}

#[test]
fn the_older_name_of_the_token_yields_to_the_newer() {
    for (newer, expected) in [("hf_new", "hf_new"), ("", "hf_old")] {
        let settings = Settings::from_pairs([("HUGGING_FACE_HUB_TOKEN", "hf_old"), ("HF_TOKEN", newer)]);
        assert_eq!(settings.hub.token.unwrap().expose(), expected);
    }
}
