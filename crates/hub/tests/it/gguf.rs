//! Repositories that hold one model in many GGUF types.

use celer_hub::Files;

use crate::mock::{COMMIT, Mock, REPO};
use crate::{MODEL, assert_fails, names_in};

const PUBLISHED: [&str; 12] = [
    "README.md",
    "config.json",
    "imatrix_unsloth.gguf",
    "mmproj-Q8_0.gguf",
    "mmproj-F16.gguf",
    "mtp-Tiny-Q8_0.gguf",
    "Tiny-BF16.gguf",
    "Tiny-Q4_K_M.gguf",
    "Tiny-UD-Q4_K_M.gguf",
    "Tiny-UD-Q2_K_XL.gguf",
    "Q8_0/Tiny-Q8_0-00001-of-00002.gguf",
    "Q8_0/Tiny-Q8_0-00002-of-00002.gguf",
];

fn resolve(mock: &Mock, suffix: &str) -> anyhow::Result<String> {
    let path = mock.hub().fetch(format!("{REPO}{suffix}"), Files::Model)?;
    Ok(path.strip_prefix(mock.folder().join("snapshots").join(COMMIT))?.display().to_string())
}

/// The files that were fetched since the last call.
fn fetched(mock: &Mock) -> Vec<String> {
    let prefix = format!("GET /{REPO}/resolve/{COMMIT}/");
    let mut names =
        Vec::from_iter(mock.take_log().iter().filter_map(|line| Some(line.strip_prefix(&prefix)?.into())));
    names.sort();
    names
}

#[test]
fn a_type_fetches_only_its_own_file() {
    let mock = Mock::new(&PUBLISHED);
    for (suffix, files) in [
        (":q4_k_m", &PUBLISHED[7..8]),
        (":UD-Q4_K_M@main", &PUBLISHED[8..9]),
        ("@main:Q2_K_XL", &PUBLISHED[9..10]),
        (":Tiny-BF16.gguf", &PUBLISHED[6..7]),
        (":Q8_0", &PUBLISHED[10..]),
    ] {
        assert_eq!(resolve(&mock, suffix).unwrap(), files[0]);
        assert_eq!(fetched(&mock), files);
        assert_eq!(resolve(&mock, suffix).unwrap(), files[0]);
        assert_eq!(mock.take_log(), Vec::<String>::new());
    }
    for absent in ["Q4_K", "Q2_K", "F16"] {
        assert_fails(
            resolve(&mock, &format!(":{absent}")),
            "it has BF16, Q4_K_M, Q8_0, Tiny-UD-Q2_K_XL.gguf",
        );
    }
    assert_fails(resolve(&Mock::new(&MODEL), ":Q8_0"), "no GGUF files");
    assert_fails(resolve(&Mock::new(&PUBLISHED[..11]), ":Q8_0"), "lacks the part");
}

#[test]
fn no_type_takes_the_usual_one_or_the_nearest() {
    for (files, chosen) in [
        (&PUBLISHED[..], "Tiny-Q4_K_M.gguf"),
        (&["t.Q2_K.gguf", "t.Q8_0.gguf", "t.Q5_K_M.gguf", "t.f16.gguf"], "t.Q5_K_M.gguf"),
        (&["t_q8_0.gguf", "t_f32.gguf"], "t_q8_0.gguf"),
        (&["mmproj.gguf", "whichever.gguf"], "whichever.gguf"),
    ] {
        let mock = Mock::new(files);
        assert_eq!(resolve(&mock, "").unwrap(), chosen);
        assert_eq!(fetched(&mock), [chosen]);
        assert_eq!(resolve(&mock, "").unwrap(), chosen);
        assert_eq!(mock.take_log(), Vec::<String>::new());
    }
}

#[test]
fn a_type_that_was_named_does_not_become_the_usual_one() {
    let mut mock = Mock::new(&PUBLISHED);
    resolve(&mock, ":BF16").unwrap();
    mock.settings.offline = true;
    assert_eq!(resolve(&mock, "").unwrap(), "Tiny-BF16.gguf");
    assert_fails(resolve(&mock, ":Q8_0"), "HF_HUB_OFFLINE");
    mock.settings.offline = false;
    assert_eq!(resolve(&mock, "").unwrap(), "Tiny-Q4_K_M.gguf");

    let both = Mock::new(&[&MODEL[..], &["Tiny-Q4_K_M.gguf"]].concat());
    resolve(&both, ":Q4_K_M").unwrap();
    assert_eq!(resolve(&both, "").unwrap(), "");
    assert_eq!(resolve(&both, ":Q4_K_M").unwrap(), "Tiny-Q4_K_M.gguf");
}

#[test]
fn a_vision_tower_is_fetched_only_to_see() {
    let mock = Mock::new(&PUBLISHED);
    let name = format!("{REPO}:Q8_0");
    assert_eq!(mock.hub().locate(&name, Files::Model).unwrap().projector, None);
    mock.take_log();
    assert!(mock.hub().locate(&name, Files::Vision).unwrap().projector.unwrap().ends_with("mmproj-F16.gguf"));
    assert_eq!(fetched(&mock), ["mmproj-F16.gguf"]);

    let blind = Mock::new(&["Tiny-Q8_0.gguf"]);
    blind.hub().pull(&name).unwrap();
    blind.take_log();
    assert_eq!(blind.hub().locate(&name, Files::Vision).unwrap().projector, None);
    assert_eq!(blind.take_log(), Vec::<String>::new());
}

#[test]
fn a_pull_mends_a_damaged_file() {
    let mut mock = Mock::new(&PUBLISHED);
    let path = mock.hub().pull(REPO).unwrap();
    std::fs::write(&path, "damaged").unwrap();
    mock.settings.offline = true;
    assert_fails(mock.hub().pull(REPO), "a damaged Tiny-Q4_K_M.gguf");
    mock.settings.offline = false;
    assert_eq!(
        std::fs::read(mock.hub().pull(REPO).unwrap()).unwrap(),
        mock.state().files["Tiny-Q4_K_M.gguf"]
    );
}

#[test]
fn types_are_listed_and_removed_one_by_one() {
    let mock = Mock::new(&PUBLISHED);
    for suffix in [":Q8_0", ":BF16"] {
        resolve(&mock, suffix).unwrap();
    }
    let listed = mock.hub().list().unwrap().remove(0);
    assert!(listed.complete && listed.types == ["BF16", "Q8_0"], "{listed:?}");

    assert_fails(mock.hub().remove(&format!("{REPO}:Q4_K_M")), "is not in the cache");
    let freed = mock.hub().remove(&format!("{REPO}:Q8_0")).unwrap();
    assert_eq!(
        freed as usize,
        PUBLISHED[10..].iter().map(|name| mock.state().files[*name].len()).sum::<usize>()
    );
    assert_eq!(names_in(&mock.folder().join("blobs")).len(), 1);
    assert_eq!(mock.hub().list().unwrap()[0].types, ["BF16"]);
    mock.hub().remove(&format!("{REPO}:BF16")).unwrap();
    assert!(!mock.folder().exists());
}
