//! What llama.cpp's converter made of the reference checkpoints. Each file is stored as zstd's difference from its
//! checkpoint's safetensors.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

const KINDS: [&str; 4] = ["tiny", "heads", "pooled", "vision"];
const EXPECTED_FILES: [&str; 4] = ["expected.", "draft_", "seen.", "conversations."];

fn oracle() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/oracle")
}

/// A file or a folder among the stored ones.
pub fn stored(name: &str) -> PathBuf {
    oracle().join("converted").join(name)
}

/// The name of every case, such as `tiny/llama`.
pub fn cases() -> Vec<String> {
    KINDS
        .iter()
        .flat_map(|kind| names(&stored(kind)).into_iter().map(move |name| format!("{kind}/{name}")))
        .collect()
}

/// Makes the case a part of the oracle in the folder `to`, and returns the path of its model.
pub fn unpack(case: &str, to: &Path) -> PathBuf {
    let (original, folder) = (oracle().join(case), to.join(case));
    copy(&original, &folder, |name| EXPECTED_FILES.iter().any(|start| name.starts_with(start)));
    copy(&stored(case), &folder, |name| !name.ends_with(".zst"));
    if case.starts_with("vision/") {
        copy(&oracle().join("vision/pictures"), &to.join("vision/pictures"), |_| true);
    }

    let is_weights = |name: &String| name.starts_with("model") && name.ends_with(".safetensors");
    let weights =
        names(&original).into_iter().filter(is_weights).map(|name| fs::read(original.join(name)).unwrap());
    let weights = Vec::from_iter(weights).concat();
    for name in names(&stored(case)) {
        let Some(whole) = name.strip_suffix(".zst") else { continue };
        let (difference, mut bytes) = (fs::read(stored(case).join(&name)).unwrap(), Vec::new());
        zstd::Decoder::with_ref_prefix(&difference[..], &weights).unwrap().read_to_end(&mut bytes).unwrap();
        fs::write(folder.join(whole), bytes).unwrap();
    }
    folder.join("model.gguf")
}

fn copy(from: &Path, to: &Path, is_wanted: impl Fn(&str) -> bool) {
    fs::create_dir_all(to).unwrap();
    for name in names(from).iter().filter(|name| is_wanted(name)) {
        fs::write(to.join(name), fs::read(from.join(name)).unwrap()).unwrap();
    }
}

fn names(folder: &Path) -> Vec<String> {
    let entries = folder.read_dir().unwrap();
    let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}
