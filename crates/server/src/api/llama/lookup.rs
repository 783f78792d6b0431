//! The routes that don't run the model: `/tokenize`, `/detokenize`, `/apply-template` and `/props`.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::Extension;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Query, State};
use celer::{Detokenizer, Tokenizer};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::completion::settings;
use crate::api::{openai, prompt};
use crate::ask::Ask;
use crate::error::{Error, Result};
use crate::record::Record;
use crate::respond::Json;
use crate::service::Service;
use crate::shared::Shared;

pub(crate) fn tokenize(Ask { body, .. }: &Ask, service: &Service) -> Result<BTreeMap<&'static str, Tokens>> {
    let adds = body.get("add_special").or(false)?;
    let parses = body.get("parse_special").or(true)?;
    let tokenizer = service.tokenizer();
    let with_pieces = body.get("with_pieces").or(false)?;
    let ids =
        prompt::encode(&body.get("content"), service, |text, is_first| match (adds && is_first, parses) {
            (true, true) => tokenizer.encode_with_specials(text),
            (false, true) => tokenizer.encode(text),
            (true, false) => {
                Ok([tokenizer.encode_with_specials("")?, tokenizer.encode_as_text(text)?].concat())
            }
            (false, false) => tokenizer.encode_as_text(text),
        })?;
    Ok(BTreeMap::from([("tokens", Tokens { ids, pieces_from: with_pieces.then(|| tokenizer.clone()) })]))
}

/// Ids, perhaps each with its piece, which are spelled only as they are written.
pub(crate) struct Tokens {
    ids: Vec<u32>,
    pieces_from: Option<Tokenizer>,
}

impl Serialize for Tokens {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Some(tokenizer) = &self.pieces_from else { return self.ids.serialize(serializer) };
        serializer.collect_seq(self.ids.iter().map(|&id| {
            let bytes = tokenizer.token_bytes(id);
            json!({"id": id, "piece": str::from_utf8(bytes).map_or_else(|_| Value::from(bytes), Value::from)})
        }))
    }
}

pub(crate) fn detokenize(Ask { body, .. }: &Ask, service: &Service) -> Result<Value> {
    let mut reader = Detokenizer::new(service.tokenizer()).keep_special();
    let pieces = prompt::token_ids(&body.get("tokens"), service)?.into_iter().map(|id| {
        let piece = reader.push(id);
        Ok(celer_allowance::spend(piece.len()).map(|()| piece)?)
    });
    let text = pieces.collect::<Result<String>>()?;
    Ok(Value::from_iter([("content", text + &reader.finish())]))
}

pub(crate) fn apply_template(ask: &Ask, service: &Service) -> Result<Value> {
    Ok(
        json!({"prompt": service.prepare_chat(openai::read_conversation(&ask.body)?, &ask.cache_salt()?)?.text}),
    )
}

pub(crate) async fn props(
    State(shared): State<Arc<Shared>>,
    Extension(record): Extension<Arc<Record>>,
    query: Result<Query<HashMap<String, String>>, QueryRejection>,
) -> Result<Json> {
    let Query(query) = query.map_err(Error::invalid)?;
    let model = shared.find(query.get("model").map(String::as_str), None).await?;
    let service = Service::of(&model, shared, record).await?;
    let prompter = service.model.prompter();
    let options = &service.shared.options;
    let template = prompter.template.as_ref().and_then(|template| template.source(false).ok());
    let spell = |id: Option<u32>| id.map(|id| String::from_utf8_lossy(prompter.tokenizer.token_bytes(id)));
    Ok(Json(json!({
        "default_generation_settings": {
            "n_ctx": service.model.context(),
            "params": settings(&prompter.sampling, options.max_tokens, &[]),
        },
        "total_slots": options.parallel,
        "model_alias": service.name(),
        "model_path": service.name(),
        "chat_template": template.unwrap_or_default(),
        "bos_token": spell(prompter.tokenizer.bos()).unwrap_or_default(),
        "modalities": {"vision": service.sees(), "audio": false},
        "build_info": concat!("celer ", env!("CARGO_PKG_VERSION")),
    })))
}
