//! Keeps a command from writing over what it reads, whichever paths name them.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use celer::{LoadOptions, Speculation};
use celer_hub::{Files, Located};
use walkdir::WalkDir;

/// The files and folders that a command reads.
pub(crate) struct Inputs {
    files: Vec<PathBuf>,
    /// Of models and adapters. Every file in one counts, since an index may name any.
    folders: Vec<PathBuf>,
    /// Those of bare configs and of GGUF files. They may hold anything, so only the files that are named as a model's count.
    config_folders: Vec<PathBuf>,
}

impl Inputs {
    /// The model with its adapter and its draft model. One that is not cached is downloaded, as loading would.
    pub(crate) fn of_model(model: &Path, options: &LoadOptions) -> Result<Self> {
        let mut inputs = Self {
            files: options.chat_template.iter().chain(&options.projector).cloned().collect(),
            folders: options
                .adapter
                .iter()
                .chain(options.adapters.iter().map(|(_, folder)| folder))
                .cloned()
                .collect(),
            config_folders: Vec::new(),
        };
        let draft = match &options.speculation {
            Some(Speculation::DraftModel { model, .. }) => Some(model.as_path()),
            _ => None,
        };
        for (model, files) in
            [(model, Files::Model)].into_iter().chain(draft.map(|draft| (draft, Files::Weights)))
        {
            let wanted = if options.synthetic { Files::Config } else { files };
            let Located { path, projector, parameters, .. } =
                celer::hub(&options.settings).locate(model, wanted)?;
            inputs.files.extend(projector.into_iter().chain(parameters));
            if path.is_dir() {
                inputs.folders.push(path);
            } else {
                inputs.config_folders.push(folder_of(&path).into());
                inputs.files.push(path);
            }
        }
        Ok(inputs)
    }

    pub(crate) fn and_file(mut self, file: Option<&Path>) -> Self {
        self.files.extend(file.map(Path::to_owned));
        self
    }

    /// Refuses an output that is an input, or that the next load would take for a part of the model.
    ///
    /// People keep results beside their model, so a file there may be written again if `is_earlier_output`.
    pub(crate) fn protect_from(&self, flag: &str, output: &Path, is_earlier_output: bool) -> Result<()> {
        let mut folders = self.folders.iter().chain(&self.config_folders);
        if is_loaded_by_name(output)
            && let Some(folder) = folders.find(|folder| is_same(folder, folder_of(output)))
        {
            let (output, folder) = (output.display(), folder.display());
            bail!("{flag} {output} names an input, a file of the model in {folder}; choose another file");
        }
        // Only a regular file can be lost, and comparing a pipe would open it.
        if !output.is_file() {
            return Ok(());
        }
        let in_folders = self.folders.iter().flat_map(|folder| paths(WalkDir::new(folder)));
        let beside_configs =
            self.config_folders.iter().flat_map(|folder| paths(WalkDir::new(folder).max_depth(1)));
        let of_models = in_folders.chain(beside_configs.filter(|path| is_named_as_a_model_file(path)));
        let mut inputs = self.files.iter().cloned().chain(of_models.take_while(|_| !is_earlier_output));
        match inputs.find(|input| input.is_file() && is_same(input, output)) {
            Some(input) => {
                bail!(
                    "{flag} {} is also the input {}; choose another file",
                    output.display(),
                    input.display()
                )
            }
            None => Ok(()),
        }
    }
}

fn paths(walk: WalkDir) -> impl Iterator<Item = PathBuf> {
    walk.follow_links(true).into_iter().flatten().map(walkdir::DirEntry::into_path)
}

/// Whether both lead to one file or folder, through symbolic links and hard ones.
fn is_same(a: &Path, b: &Path) -> bool {
    b.exists() && same_file::is_same_file(a, b).unwrap_or(false)
}

pub(crate) fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn is_named_as_a_model_file(path: &Path) -> bool {
    path.extension().is_some_and(|end| {
        ["gguf", "json", "jinja", "model", "safetensors"].iter().any(|known| end == *known)
    })
}

/// Whether loading looks for a file of this name, so that even a new one would change the model.
fn is_loaded_by_name(path: &Path) -> bool {
    const STARTS: [&str; 13] = [
        "adapter",
        "added_tokens.",
        "chat_template.",
        "config.",
        "config_sentence_transformers.",
        "generation_config.",
        "model-0",
        "model.",
        "modules.",
        "sentence_",
        "special_tokens_map.",
        "tokenizer.",
        "tokenizer_config.",
    ];
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    is_named_as_a_model_file(path) && STARTS.iter().any(|start| name.starts_with(start))
}
