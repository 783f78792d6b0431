//! `/save` and `/load`. A saved chat is a request file, so `--request` and a server take it too.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};
use tempfile::NamedTempFile;

use super::Chat;
use crate::inputs::folder_of;
use crate::request_file::{self, RequestFile};
use crate::{files, input};

/// The mark of a file that may be saved over, in a field that every reader of requests ignores.
const SAVED_BY: &str = "celer chat";

impl Chat {
    pub(super) fn save(&self, path: &Path) -> Result<()> {
        let is_replaceable = is_replaceable(path);
        self.inputs.protect_from("/save", path, is_replaceable)?;
        ensure!(
            is_replaceable || path.symlink_metadata().is_err(),
            "{} exists, and is not a saved chat; choose another file",
            path.display()
        );
        let request = &self.conversation.request;
        let mut fields = Map::from_iter([("metadata".into(), json!({"saved_by": SAVED_BY}))]);
        fields.extend(self.settings.fields()?);
        if !request.chat_template_kwargs.is_empty() {
            fields.insert("chat_template_kwargs".into(), json!(request.chat_template_kwargs));
        }
        fields.insert("messages".into(), json!(request.messages));
        write_whole(path, &format!("{:#}\n", Value::Object(fields)))
            .with_context(|| format!("cannot write {}", path.display()))?;
        notice!("saved {} messages in {}", request.messages.len(), path.display());
        Ok(())
    }

    pub(super) fn load(&mut self, path: &Path) -> Result<()> {
        ensure!(path != input::DASH, "/load takes a file, and not stdin");
        let mut file = RequestFile::read(path)?;
        file.read_media()?;
        if file.has_pictures() {
            self.model.prompter().require_sight()?;
        }
        let settings = self.settings.with_fields(file.take_fields())?;
        let request = file.conversation;
        ensure!(
            request.tools.iter().flatten().next().is_none(),
            "{} has tools, which a chat can't call",
            path.display()
        );
        // A chat that could not go on from the file would be no better than a lost one.
        let mut next_turn = celer::Conversation::from(request.clone());
        next_turn.push("user", "Hello");
        self.model
            .prepare_chat(next_turn)
            .with_context(|| format!("the model can't go on from {}", path.display()))?;
        notice!("loaded {} messages from {}", request.messages.len(), path.display());
        (self.conversation.request, self.settings) = (request, settings);
        Ok(())
    }
}

/// Whether the file is empty, or is a chat that was saved before.
fn is_replaceable(path: &Path) -> bool {
    let is_saved_chat = |text: String| {
        serde_json::from_str::<Value>(&text).is_ok_and(|saved| saved["metadata"]["saved_by"] == SAVED_BY)
    };
    path.is_file()
        && files::read_file(path, request_file::MAX_BYTES)
            .is_ok_and(|text| text.is_empty() || is_saved_chat(text))
}

/// An earlier file stays as it was unless the new one is complete.
fn write_whole(path: &Path, text: &str) -> std::io::Result<()> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let mut file = NamedTempFile::new_in(folder_of(&target)).map_err(|error| error.kind())?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(target)?;
    Ok(())
}
