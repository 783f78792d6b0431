//! A scratch copy of a reference checkpoint, with ways to change it and to run it.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use celer::{LoadOptions, Loader, Precision, Settings};
use celer_core::{DType, Slab};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const ORACLE: &str = "../../testdata/oracle/tiny";
pub(crate) const WEIGHTS: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// The files of the `llama3` case.
pub(crate) const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tensor {
    pub(crate) dtype: Dtype,
    pub(crate) shape: Vec<usize>,
    pub(crate) bytes: Vec<u8>,
}

pub(crate) type Tensors = BTreeMap<String, Tensor>;

impl Tensor {
    pub(crate) fn new(shape: &[usize], values: &[f32]) -> Self {
        Self { dtype: Dtype::F32, shape: shape.into(), bytes: Slab::dense(DType::F32, 1, values).codes }
    }

    pub(crate) fn values(&self) -> Vec<f32> {
        let dtype = match self.dtype {
            Dtype::F32 => DType::F32,
            Dtype::F16 => DType::F16,
            Dtype::BF16 => DType::Bf16,
            _ => DType::U32,
        };
        (0..self.bytes.len() / dtype.bytes()).map(|index| dtype.read(&self.bytes, index)).collect()
    }

    pub(crate) fn transposed(&self) -> Self {
        let [rows, cols] = self.shape[..] else { panic!("only a matrix can be transposed") };
        let values = self.values();
        let mut transposed = Vec::new();
        for col in 0..cols {
            transposed.extend((0..rows).map(|row| values[row * cols + col]));
        }
        Self::new(&[cols, rows], &transposed)
    }
}

pub(crate) struct Sample {
    pub(crate) folder: PathBuf,
    pub(crate) options: LoadOptions,
    pub(crate) scratch: TempDir,
}

impl Sample {
    pub(crate) fn of(case: &str) -> Self {
        Self::copy(&Path::new(ORACLE).join(case))
    }

    pub(crate) fn copy(case: &Path) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let folder = scratch.path().join("my modèle 模型");
        copy_folder(case, &folder);
        let mut options = LoadOptions::new(Settings::default());
        options.backend = Some("cpu".into());
        options.precision = Precision::F32;
        options.threads = Some(1);
        options.score_width = 48;
        options.adapter = Some(folder.join("adapter")).filter(|adapter| adapter.exists());
        Self { folder, options, scratch }
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.folder.join(file)
    }

    pub(crate) fn read(&self, file: &str) -> Vec<u8> {
        fs::read(self.path(file)).unwrap()
    }

    pub(crate) fn write(&self, file: &str, bytes: impl AsRef<[u8]>) -> &Self {
        fs::write(self.path(file), bytes).unwrap();
        self
    }

    pub(crate) fn remove(&self, file: &str) -> &Self {
        fs::remove_file(self.path(file)).unwrap();
        self
    }

    pub(crate) fn json(&self, file: &str) -> Value {
        serde_json::from_slice(&self.read(file)).unwrap()
    }

    pub(crate) fn edit(&self, file: &str, change: impl FnOnce(&mut Value)) -> &Self {
        let mut value = self.json(file);
        change(&mut value);
        self.write(file, format!("{value:#}"))
    }

    /// Sets keys of the config.
    pub(crate) fn set(&self, keys: Value) -> &Self {
        self.edit("config.json", |config| {
            config.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone())
        })
    }

    pub(crate) fn unset(&self, key: &str) -> &Self {
        self.edit("config.json", |config| drop(config.as_object_mut().unwrap().remove(key).unwrap()))
    }

    pub(crate) fn tensors(&self, file: &str) -> Tensors {
        let bytes = self.read(file);
        let own = |view: TensorView| Tensor {
            dtype: view.dtype(),
            shape: view.shape().into(),
            bytes: view.data().into(),
        };
        SafeTensors::deserialize(&bytes)
            .unwrap()
            .iter()
            .map(|(name, view)| (name.into(), own(view)))
            .collect()
    }

    pub(crate) fn save(&self, file: &str, tensors: &Tensors) -> &Self {
        let views = tensors
            .iter()
            .map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.bytes).unwrap()));
        self.write(file, safetensors::serialize(views, None).unwrap())
    }

    pub(crate) fn edit_tensors(&self, change: impl FnOnce(&mut Tensors)) -> &Self {
        let mut tensors = self.tensors(WEIGHTS);
        change(&mut tensors);
        self.save(WEIGHTS, &tensors)
    }

    /// The logits of the model in `folder` for this case's tokens, a row for each.
    pub(crate) fn logits_of(&self, folder: &Path) -> Result<Vec<Vec<f32>>> {
        let tokens: Vec<_> =
            self.tensors("expected.safetensors")["tokens"].values().iter().map(|&id| id as u32).collect();
        let mut rows = Vec::new();
        Loader::open(folder, self.options.clone())?.engine()?.score(
            &[&tokens],
            tokens.len(),
            |_, _, logits| {
                rows.push(logits);
                Ok(())
            },
        )?;
        Ok(rows)
    }

    pub(crate) fn logits(&self) -> Vec<Vec<f32>> {
        self.logits_of(&self.folder).unwrap()
    }

    pub(crate) fn expected(&self) -> Vec<Vec<f32>> {
        let logits = &self.tensors("expected.safetensors")["logits"];
        logits.values().chunks(logits.shape[1]).map(Vec::from).collect()
    }

    #[track_caller]
    pub(crate) fn gives_the_reference(&self) {
        assert_close(&self.logits(), &self.expected());
    }

    #[track_caller]
    pub(crate) fn is_refused(&self, words: &str) {
        let message = format!("{:#}", self.logits_of(&self.folder).map(drop).expect_err(words));
        assert!(message.contains(words), "no {words:?} in: {message}");
    }
}

/// The relative distance at each position, sorted.
pub(crate) fn errors(ours: &[Vec<f32>], expected: &[Vec<f32>]) -> Vec<f32> {
    assert_eq!(ours.len(), expected.len());
    let error = |(ours, expected): (&Vec<f32>, &Vec<f32>)| {
        let distance: f32 = ours.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (distance / expected.iter().map(|b| b * b).sum::<f32>()).sqrt()
    };
    let mut errors: Vec<_> = ours.iter().zip(expected).map(error).collect();
    errors.sort_by(f32::total_cmp);
    errors
}

/// The oracle's tolerance for f32.
#[track_caller]
pub(crate) fn assert_close(ours: &[Vec<f32>], expected: &[Vec<f32>]) {
    let errors = errors(ours, expected);
    assert!(errors.iter().all(|&error| error <= 1e-4), "errors of {errors:?}");
}

pub(crate) fn cases_in(folder: &str) -> Vec<PathBuf> {
    let mut cases: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    cases.sort();
    assert!(!cases.is_empty());
    cases
}

fn copy_folder(from: &Path, to: &Path) {
    fs::create_dir(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let target = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy_folder(&entry.path(), &target);
        } else {
            fs::write(target, fs::read(entry.path()).unwrap()).unwrap();
        }
    }
}
