//! Multi-token prediction (MTP), as in [DeepSeek V3](https://arxiv.org/abs/2412.19437): one more decoder layer, which
//! serves as the model's draft head. It shares the model's embedding table and output head.

use anyhow::Result;
use celer_core::ops;
use celer_core::{Config, DraftInput, DraftOutput, Graph, OwnHead, Value, Weights};

use crate::{Block, Decoder, linear};

/// The modules of a model's MTP head. Where a checkpoint has several, the first makes the whole draft.
#[derive(Clone, Debug)]
pub struct Mtp {
    /// The module that holds all the others.
    root: Weights,
    embedding_norm: Weights,
    state_norm: Weights,
    /// Projects the two, side by side, to the hidden size.
    projection: Weights,
    layer: Weights,
    final_norm: Weights,
}

impl Mtp {
    /// As Qwen stores it, in a module of its own.
    pub fn in_own_module(config: &Config) -> Result<Option<Self>> {
        let root = Weights::default().at("mtp");
        Ok((config.optional("mtp_num_hidden_layers")? != Some(0usize)).then(|| Self {
            embedding_norm: root.at("pre_fc_norm_embedding"),
            state_norm: root.at("pre_fc_norm_hidden"),
            projection: root.at("fc"),
            layer: root.at("layers.0"),
            final_norm: root.at("norm"),
            root,
        }))
    }

    /// As DeepSeek and GLM store it, as the layer after the model's last.
    pub fn after_last_layer(config: &Config) -> Result<Option<Self>> {
        let root = Weights::default().at("model.layers").at(config.count("num_hidden_layers")?);
        Ok((config.optional("num_nextn_predict_layers")? != Some(0usize)).then(|| Self {
            embedding_norm: root.at("enorm"),
            state_norm: root.at("hnorm"),
            projection: root.at("eh_proj"),
            layer: root.clone(),
            final_norm: root.at("shared_head.norm"),
            root,
        }))
    }

    /// For [`Architecture::with_own_head`](celer_core::Architecture::with_own_head).
    pub fn root(head: Result<Option<Self>>) -> Result<Option<Weights>> {
        Ok(head?.map(|head| head.root))
    }

    fn describe(
        &self,
        g: &mut Graph,
        input: DraftInput,
        decoder: &Decoder,
        [attention, mlp]: [&dyn Block; 2],
    ) -> Result<DraftOutput> {
        let norm = |g: &mut Graph, x, module: &Weights| decoder.norm.apply(g, x, module.clone());
        let state = match input {
            DraftInput::Model(states) => decoder.apply_final_norm(g, states[0])?,
            DraftInput::Own(state) => norm(g, state, &self.final_norm)?,
        };
        let embedding = decoder.embed(g)?;
        let halves = [norm(g, embedding, &self.embedding_norm)?, norm(g, state, &self.state_norm)?];
        let x = g.op(ops::CONCAT, halves, 1)?;
        let x = linear(g, x, self.projection.clone(), decoder.hidden, false)?;
        let x = decoder.layer(g, x, &self.layer, attention, mlp)?;

        let state = g.op(ops::SELECT_ROWS, [x], ())?;
        let x = norm(g, state, &self.final_norm)?;
        Ok(DraftOutput { state, logits: decoder.logits(g, x)? })
    }
}

impl Decoder {
    /// Like [`head`](Self::head), and adds the MTP head with these blocks if the graph [wants it](Graph::own_head).
    pub fn head_with_mtp(
        &self,
        g: &mut Graph,
        x: Value,
        mtp: Option<Mtp>,
        blocks: [&dyn Block; 2],
    ) -> Result<Value> {
        let logits = self.head(g, x)?;
        if let Some(mtp) = mtp.filter(|_| g.own_head == OwnHead::Described) {
            // Some checkpoints repeat the shared weights here.
            g.ignore(mtp.root.at("embed_tokens"));
            g.ignore(mtp.root.at("shared_head.head"));
            g.add_draft_head(&[x], |g, input| mtp.describe(g, input, self, blocks))?;
        }
        Ok(logits)
    }
}
