//! A file's tensors under GGUF's names, on their way to having transformers'.
//!
//! The methods name a tensor without its layer, and act in every layer. A name such as `attn_q` stands for both
//! `attn_q.weight` and `attn_q.bias`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use celer_gguf_file::StoredTensor;

use crate::tensor::Tensor;

/// GGUF's names with transformers'. Within a layer, neither has the layer's prefix.
pub(crate) type Renames = &'static [(&'static str, &'static str)];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    layer: Option<usize>,
    rest: String,
}

impl Name {
    /// What follows `module` in it, such as `.weight`.
    fn leaf_of(&self, module: &str) -> Option<&str> {
        self.rest.strip_prefix(module).filter(|leaf| leaf.is_empty() || leaf.starts_with('.'))
    }
}

pub(crate) struct Tensors(BTreeMap<Name, Tensor>);

impl Tensors {
    /// `layer_prefix` is what comes before a layer's number.
    pub(crate) fn new(stored: Vec<StoredTensor>, layer_prefix: &str) -> Result<Self> {
        let name = |name: &str| {
            let in_layer = name.strip_prefix(layer_prefix).and_then(|rest| rest.split_once('.'));
            match in_layer.and_then(|(number, rest)| Some((number.parse::<u16>().ok()?, rest))) {
                Some((layer, rest)) => Name { layer: Some(layer.into()), rest: rest.into() },
                None => Name { layer: None, rest: name.into() },
            }
        };
        let named = stored.into_iter().map(|stored| Ok((name(&stored.name), Tensor::new(stored)?)));
        named.collect::<Result<_>>().map(Self)
    }

    /// The tensor with exactly this name in one layer.
    pub(crate) fn in_layer(&self, layer: usize, name: &str) -> Option<&Tensor> {
        self.0.get(&Name { layer: Some(layer), rest: name.into() })
    }

    /// The tensor with exactly this name, outside the layers or in the first that has one.
    pub(crate) fn first(&self, name: &str) -> Option<&Tensor> {
        self.0.iter().find(|(known, _)| known.rest == name).map(|(_, tensor)| tensor)
    }

    pub(crate) fn required(&self, name: &str) -> Result<&Tensor> {
        self.first(name).with_context(|| format!("the file has no tensor `{name}`"))
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.first(name).is_some()
    }

    fn take(&mut self, module: &str) -> Vec<(Name, Tensor)> {
        self.0.extract_if(.., |name, _| name.leaf_of(module).is_some()).collect()
    }

    /// Takes a module out of every layer.
    pub(crate) fn remove(&mut self, module: &str) -> Vec<Tensor> {
        self.take(module).into_iter().map(|(_, tensor)| tensor).collect()
    }

    pub(crate) fn move_into_layer(&mut self, module: &str, layer: usize) {
        for (name, tensor) in self.take(module) {
            self.0.insert(Name { layer: Some(layer), ..name }, tensor);
        }
    }

    /// Puts a tensor of the module `from` into the module `to`.
    fn put(&mut self, name: &Name, [from, to]: [&str; 2], tensor: Tensor) -> Result<()> {
        let rest = [to, name.leaf_of(from).unwrap_or_default()].concat();
        match self.0.insert(Name { layer: name.layer, rest }, tensor) {
            Some(twin) => bail!("{twin} is there under another name too"),
            None => Ok(()),
        }
    }

    /// Gives modules the names that llama.cpp has for them today.
    pub(crate) fn respell(&mut self, spellings: &[(&str, &str)]) -> Result<()> {
        for &(from, to) in spellings {
            self.take(from).into_iter().try_for_each(|(name, tensor)| self.put(&name, [from, to], tensor))?;
        }
        Ok(())
    }

    pub(crate) fn rewrite(
        &mut self,
        modules: &[&str],
        change: impl Fn(&Tensor) -> Result<Tensor>,
    ) -> Result<()> {
        for (name, tensor) in &mut self.0 {
            if modules.iter().any(|module| name.leaf_of(module).is_some()) {
                *tensor = change(tensor)?;
            }
        }
        Ok(())
    }

    /// The converter adds one to gains that transformers stores as their distance from one.
    pub(crate) fn subtract_one(&mut self, norms: &[&str]) -> Result<()> {
        self.rewrite(norms, |gain| Ok(gain.mapped(|value| value - 1.0)))
    }

    /// Cuts a module into `parts`. `heights` is given a layer's number and the whole's height, and may leave it whole.
    pub(crate) fn split<const N: usize>(
        &mut self,
        whole: &str,
        parts: [&str; N],
        heights: impl Fn(&Self, usize, usize) -> Option<[usize; N]>,
    ) -> Result<()> {
        for (name, tensor) in self.take(whole) {
            let Some(heights) = heights(self, name.layer.unwrap_or_default(), tensor.height()) else {
                self.0.insert(name, tensor);
                continue;
            };
            for (part, tensor) in parts.into_iter().zip(tensor.split(heights)?) {
                self.put(&name, [whole, part], tensor)?;
            }
        }
        Ok(())
    }

    pub(crate) fn split_in_halves(&mut self, whole: &str, parts: [&str; 2]) -> Result<()> {
        self.split(whole, parts, |_, _, height| Some([height / 2; 2]))
    }

    /// Makes one module of `parts`, wherever the first of them is.
    pub(crate) fn join(
        &mut self,
        parts: &[&str],
        whole: &str,
        join: impl Fn(&[Tensor]) -> Result<Tensor>,
    ) -> Result<()> {
        for (name, first) in self.take(parts[0]) {
            let mut tensors = vec![first];
            for part in &parts[1..] {
                let rest = [part, name.leaf_of(parts[0]).unwrap_or_default()].concat();
                let tensor = self.0.remove(&Name { rest, ..name });
                tensors.push(tensor.with_context(|| format!("{} has no `{part}` beside it", tensors[0]))?);
            }
            self.put(&name, [parts[0], whole], join(&tensors)?)?;
        }
        Ok(())
    }

    /// Gives each tensor the first of the `renames` that fits it. One that has none keeps its name, and will be found
    /// to be of no use. `in_layer` adds the prefix of a layer.
    pub(crate) fn rename_into(
        self,
        named: &mut BTreeMap<String, Tensor>,
        renames: &[Renames],
        in_layer: impl Fn(usize, &str) -> String,
    ) -> Result<()> {
        for (name, tensor) in self.0 {
            let mut renames = renames.iter().copied().flatten();
            let renamed = renames.find_map(|(from, to)| Some([*to, name.leaf_of(from)?].concat()));
            let renamed = renamed.unwrap_or(name.rest);
            let whole_name = name.layer.map(|layer| in_layer(layer, &renamed)).unwrap_or(renamed);
            if let Some(twin) = named.insert(whole_name, tensor) {
                bail!("{twin} is there under another name too");
            }
        }
        Ok(())
    }
}
