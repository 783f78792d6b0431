//! Makes the user and the model take turns, for templates that insist on it.

use celer_template::Message;

use super::append;

/// Starts with the user, and folds a turn into the one before it if the same role spoke plain text there.
pub(super) fn alternate(messages: &mut Vec<Message>) {
    if messages.first().is_none_or(|first| first.role() == "assistant") {
        messages.insert(0, Message::new("user", ""));
    }
    messages.dedup_by(|later, earlier| {
        let merges = later.role() == earlier.role() && later.role() != "tool" && earlier.calls().is_empty();
        if merges {
            append(earlier, "content", later.text());
            if let Some(reasoning) = later.reasoning() {
                append(earlier, "reasoning_content", reasoning);
            }
            later.0.retain(|name, _| !earlier.0.contains_key(name));
            earlier.0.append(&mut later.0);
        }
        merges
    });
}

/// Ends the model's turn with an empty answer where a user speaks in the middle of its calls.
pub(super) fn answer_before_user(messages: Vec<Message>) -> Vec<Message> {
    let mut completed: Vec<Message> = Vec::new();
    for message in messages {
        let last = completed.iter().rfind(|earlier| earlier.role() != "system");
        if message.role() == "user"
            && last.is_some_and(|last| last.role() == "tool" || !last.calls().is_empty())
        {
            completed.push(Message::new("assistant", ""));
        }
        completed.push(message);
    }
    completed
}
