//! How the caches and NVRTC are located.

use std::path::Path;

use celer_env_config::Settings;
use celer_env_config::cuda::CudaSettings;

#[test]
fn each_cache_variable_outranks_those_before_it() {
    let steps = [
        (("HOME", "/u"), "/u/.cache/huggingface/hub", "/u/.cache/celer/kernels"),
        (("XDG_CACHE_HOME", "/xdg"), "/xdg/huggingface/hub", "/xdg/celer/kernels"),
        (("HF_HOME", "~/hf"), "/u/hf/hub", "/xdg/celer/kernels"),
        (("HUGGINGFACE_HUB_CACHE", "/old\r"), "/old", "/xdg/celer/kernels"),
        (("HF_HUB_CACHE", "/my models"), "/my models", "/xdg/celer/kernels"),
        (("CELER_CACHE_DIR", "~k"), "/my models", "~k"),
    ];
    let mut pairs = Vec::new();
    for (pair, models, kernels) in steps {
        pairs.push(pair);
        let settings = Settings::from_pairs(pairs.clone());
        assert_eq!(settings.hub.cache.unwrap(), Path::new(models));
        assert_eq!(settings.kernel_cache.unwrap(), Path::new(kernels));
    }
    assert_eq!(Settings::from_pairs(pairs).hub.home.unwrap(), Path::new("/u/hf"));
}

#[test]
fn nvrtc_is_sought_in_the_named_folder_and_then_the_usual_ones_that_exist() {
    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| root.path().join(path);
    let usual = [
        "cuda/lib64",
        "conda/lib",
        "conda/lib/python3.12/site-packages/nvidia/cu13/lib",
        "venv/lib/python3.11/site-packages/nvidia/cuda_nvrtc/lib",
        "me/.local/lib/python3.13/site-packages/nvidia/cu13/lib",
        "me/.local/lib/python3.13/dist-packages/nvidia/cu13/lib",
        "me/.local/share/celer/nvidia/cuda_nvrtc/lib",
    ]
    .map(at);
    usual.iter().for_each(|folder| std::fs::create_dir_all(folder).unwrap());
    let pairs = [
        ("HOME", at("me")),
        ("VIRTUAL_ENV", at("venv")),
        ("CONDA_PREFIX", at("conda")),
        ("CUDA_PATH", at("cuda")),
        ("CUDA_HOME", at("cuda")),
        ("CELER_NVRTC_DIR", at("missing")),
    ];
    // The system's own Python comes last, and may have NVRTC too.
    let planted = |settings: Settings| {
        let folders = settings.backend::<CudaSettings>().nvrtc_dirs.clone();
        Vec::from_iter(folders.into_iter().take_while(|folder| folder.starts_with(&root)))
    };
    let folders = planted(Settings::from_pairs(pairs));
    assert_eq!((&folders[0], &folders[1..]), (&at("missing"), &usual[..]));

    let folders = planted(Settings::from_pairs([("PYTHONUSERBASE", at("venv")), ("HOME", at("me"))]));
    assert_eq!(folders, [&*usual[3], &usual[6]]);
}
