//! Recognises files that are often mistaken for a checkpoint's, and says what to use in their place.

use std::path::Path;

use anyhow::{Result, bail, ensure};

/// Fails with advice if `path` names a weight file.
pub(crate) fn refuse_weight_file(path: &Path) -> Result<()> {
    let file = path.display();
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("gguf") => bail!("{file} is a GGUF file; give its own path as the model, and not its folder's"),
        Some("bin" | "pt" | "pth" | "ckpt") => bail!(
            "{file} is a PyTorch pickle; use the model's safetensors release, or load it in transformers and \
             call save_pretrained"
        ),
        Some("safetensors") => {
            bail!("{file} is one weight file; give the folder that holds it and config.json")
        }
        _ => Ok(()),
    }
}

/// Fails with advice if these first bytes of a file are those of a Git LFS pointer.
pub(crate) fn refuse_lfs_pointer(start: &[u8]) -> Result<()> {
    ensure!(
        !start.starts_with(b"version https://git-lfs"),
        "it is a Git LFS pointer and not the file itself; run `git lfs pull` in its folder"
    );
    Ok(())
}
