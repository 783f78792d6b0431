//! Finds an NVRTC that suits both the driver and the GPU, wherever it is installed.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::library::{NvrtcLibrary, Version};
use super::target::{Code, Target};
use crate::driver;

const OLDEST: Version = Version { major: 12, minor: 1 };

/// One major version of NVRTC.
struct Release {
    major: i32,
    file: &'static str,
    /// What to ask pip for.
    wheel: &'static str,
}

/// The newest comes first.
const RELEASES: [Release; 2] = [
    Release {
        major: 13,
        file: if cfg!(windows) { "nvrtc64_130_0.dll" } else { "libnvrtc.so.13" },
        wheel: "'nvidia-cuda-nvrtc==13.*'",
    },
    Release {
        major: 12,
        file: if cfg!(windows) { "nvrtc64_120_0.dll" } else { "libnvrtc.so.12" },
        wheel: "nvidia-cuda-nvrtc-cu12",
    },
];

/// A copy of NVRTC, and the best that it can compile for the GPU.
pub(super) struct Installation {
    pub(super) library: NvrtcLibrary,
    pub(super) target: Target,
}

/// Looks in `folders`, then on the loader's path, and then in the toolkit's usual place. It takes the first NVRTC
/// that knows the GPU's architecture, or failing that, the first that can compile to PTX for it.
pub(super) fn find(folders: &[PathBuf], architecture: u32, hopper: bool) -> Result<Installation> {
    let releases = releases_for(driver::version().ok());
    // Only the path is kept. If the library stayed loaded, the loader would give it again for its bare name.
    let mut ptx_path = None;
    for path in candidate_paths(folders, releases) {
        let Some(found) = open(&path, architecture, hopper) else { continue };
        if found.target.code == Code::Cubin {
            return Ok(found);
        }
        tracing::info!("passing over {}: {} lacks sm_{architecture}", path.display(), found.library.version);
        ptx_path.get_or_insert(path);
    }

    let found = ptx_path.and_then(|path| open(&path, architecture, hopper));
    let found = found.with_context(|| how_to_install(&releases[0]))?;
    tracing::info!(
        "no NVRTC here has sm_{architecture}, so {} compiles to PTX for {} and the driver does the rest; with a \
         newer NVRTC, models start sooner",
        found.library.version,
        found.target
    );
    Ok(found)
}

/// The releases that suit the driver, which can't load the code of a later major version than its own.
fn releases_for(driver_version: Option<i32>) -> &'static [Release] {
    let Some(version) = driver_version else { return &RELEASES };
    let newest = RELEASES.iter().position(|release| release.major <= driver::major_of(version));
    &RELEASES[newest.unwrap_or(RELEASES.len() - 1)..]
}

fn candidate_paths(folders: &[PathBuf], releases: &[Release]) -> Vec<PathBuf> {
    let loader_path = Path::new("");
    let toolkit = Path::new("/usr/local/cuda/lib64");
    let mut paths = Vec::new();
    for folder in folders.iter().map(PathBuf::as_path).chain([loader_path, toolkit]) {
        paths.extend(releases.iter().map(|release| folder.join(release.file)));
    }
    paths
}

/// The library at `path`, unless it is missing or of no use to this GPU.
fn open(path: &Path, architecture: u32, hopper: bool) -> Option<Installation> {
    match try_open(path, architecture, hopper) {
        Ok(found) => found,
        Err(reason) => {
            tracing::info!("passing over {}: {reason:#}", path.display());
            None
        }
    }
}

fn try_open(path: &Path, architecture: u32, hopper: bool) -> Result<Option<Installation>> {
    let Some(library) = NvrtcLibrary::load(path)? else { return Ok(None) };
    let version = library.version;
    ensure!(version >= OLDEST, "{version} is too old");
    let target = Target::choose(architecture, hopper, &library.architectures()?)
        .with_context(|| format!("{version} lacks sm_{architecture}"))?;
    Ok(Some(Installation { library, target }))
}

fn how_to_install(Release { major, file, wheel }: &Release) -> String {
    format!(
        "NVRTC, NVIDIA's run-time compiler, was not found in a version that suits the driver and the GPU. Install it with \
         `pip install --target ~/.local/share/celer {wheel}` or `conda install -c conda-forge \
         cuda-nvrtc={major}`, or set CELER_NVRTC_DIR to the folder that holds {file}"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nvrtc_is_no_newer_than_the_driver() {
        let majors = |driver| Vec::from_iter(releases_for(driver).iter().map(|release| release.major));
        assert_eq!(majors(Some(12_080)), [12]);
        assert_eq!(majors(Some(13_000)), [13, 12]);
        assert_eq!(majors(Some(14_000)), [13, 12]);
        assert_eq!(majors(None), [13, 12]);
    }

    #[test]
    fn the_manual_gives_the_same_advice_on_installing() {
        let manual = include_str!("../../../../docs/installation.md");
        for advice in RELEASES.iter().map(how_to_install) {
            let commands: Vec<_> = advice.split('`').skip(1).step_by(2).collect();
            assert!(commands.len() == 2 && commands.iter().all(|line| manual.contains(line)), "{advice}");
        }
    }
}
