//! Finds a place for each system turn.

use celer_template::Message;

use super::{Repair, append, paragraphs};
use crate::abilities::SystemPlace;

/// Takes out the system turns that open the conversation.
pub(super) fn take_opening(messages: &mut Vec<Message>) -> Vec<String> {
    let count = messages.iter().take_while(|message| message.role() == "system").count();
    messages.drain(..count).map(|message| message.text().to_owned()).collect()
}

impl Repair<'_> {
    pub(super) fn place_opening_system(&self, messages: &mut Vec<Message>, texts: Vec<String>) {
        if texts.is_empty() {
            return;
        }
        let text = texts.join("\n\n");
        let is_user = |message: &&mut Message| message.role() == "user";
        let user_turn = match self.can.system {
            SystemPlace::Own => return messages.insert(0, Message::new("system", text)),
            SystemPlace::FirstUser => messages.first_mut().filter(is_user),
            SystemPlace::LastUser => messages.iter_mut().rfind(is_user),
        };
        match user_turn {
            Some(turn) => turn.set("content", paragraphs(&text, turn.text())),
            None => messages.insert(0, Message::new("user", text)),
        }
    }

    /// Keeps later system turns where they stand, in a role that the template takes there.
    ///
    /// After a tool's result that is the tool's role. A user's turn would start a new exchange, and many templates
    /// then rewrite the one before: they drop its reasoning, or move the tools' definitions.
    pub(super) fn place_later_system(&self, messages: Vec<Message>) -> Vec<Message> {
        let mut placed: Vec<Message> = Vec::new();
        for message in messages {
            if message.role() != "system" {
                placed.push(message);
                continue;
            }
            let text = format!("<system>\n{}\n</system>", message.text());
            match placed.last_mut().filter(|last| last.role() == "tool") {
                Some(result) if !self.can.extra_results => append(result, "content", &text),
                Some(result) => {
                    let mut extra = Message::new("tool", text);
                    let fields = ["tool_call_id", "name"].into_iter();
                    extra.0.extend(
                        fields.filter_map(|name| Some((name.to_owned(), result.0.get(name)?.clone()))),
                    );
                    placed.push(extra);
                }
                None => placed.push(Message::new("user", text)),
            }
        }
        placed
    }
}
