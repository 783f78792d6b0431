//! The files in which sentence-transformers would say how the model embeds or reranks.

use anyhow::Result;
use serde_json::json;

use crate::Files;
use crate::keys::Keys;
use crate::model::Model;
use crate::tensor::Tensor;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pooling {
    Mean,
    First,
    Last,
    /// A classifier gives the model's result.
    Rank,
}

impl Pooling {
    pub(crate) fn read(keys: Keys, key: &str) -> Result<Option<Self>> {
        Ok(Some(match keys.optional::<i64>(key)? {
            None | Some(-1 | 0) => return Ok(None),
            Some(1) => Self::Mean,
            Some(2) => Self::First,
            Some(3) => Self::Last,
            Some(4) => Self::Rank,
            Some(_) => return Err(keys.invalid(key, "from 0 to 4")),
        }))
    }

    /// What transformers and sentence-transformers call it.
    pub(crate) fn mode(self) -> &'static str {
        match self {
            Self::Mean => "mean",
            Self::First | Self::Rank => "cls",
            Self::Last => "lasttoken",
        }
    }
}

pub(crate) fn restore(model: &mut Model, files: &mut Files) -> Result<()> {
    let pooling = Pooling::read(model.keys, "pooling_type")?;
    if pooling == Some(Pooling::Rank) || model.tensors.has("cls.output.weight") {
        return classifier(model);
    }
    let is_encoder = model.keys.optional("attention.causal")? == Some(false);
    let Some(pooling) = pooling.or(is_encoder.then_some(Pooling::Mean)) else { return Ok(()) };

    let mut steps =
        vec![("Pooling", json!({"pooling_mode": pooling.mode(), "word_embedding_dimension": model.hidden}))];
    for dense in ["dense_2.weight", "dense_3.weight"].into_iter().filter_map(|name| model.tensors.first(name))
    {
        let settings = json!({
            "activation_function": "torch.nn.modules.linear.Identity",
            "bias": false,
            "in_features": dense.width(),
            "out_features": dense.height(),
        });
        steps.push(("Dense", settings));
    }
    let module = |kind: &str, path: &str| json!({"path": path, "type": format!("sentence_transformers.models.{kind}")});
    let mut modules = vec![module("Transformer", "")];
    for (number, (kind, settings)) in (1..).zip(steps) {
        let folder = format!("{number}_{kind}");
        modules.push(module(kind, &folder));
        files.insert(format!("{folder}/config.json"), settings);
    }
    // The file does not say whether the model normalizes. llama.cpp's server and Ollama always do.
    modules.push(module("Normalize", ""));
    files.insert("modules.json".into(), modules.into());
    Ok(())
}

/// Of a language model that reranks, the converter keeps the head's rows for `yes` and `no`. The score is their difference.
fn classifier(model: &mut Model) -> Result<()> {
    let labels = model.keys.optional::<Vec<String>>("classifier.output_labels")?;
    if labels.is_some_and(|labels| labels == ["yes", "no"]) {
        model.tensors.rewrite(&["cls.output.weight"], Tensor::difference_of_rows)?;
    }
    let labels = model.tensors.required("cls.output.weight")?.len() / model.hidden;
    model.set(json!({"architectures": ["AutoModelForSequenceClassification"], "num_labels": labels}));
    Ok(())
}
