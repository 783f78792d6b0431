//! Keeps texts in memory for the client that made them, within a budget.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::access::Client;

/// What an entry takes besides its text: its id, twice, and its places in the tables.
const ENTRY_BYTES: usize = 256;

/// When it is full, the client that holds the most loses what it has used least recently. So one client can't
/// push out another's fair share.
pub(crate) struct Store {
    budget: usize,
    shelves: Mutex<HashMap<Client, Shelf>>,
}

/// One client's entries.
#[derive(Default)]
struct Shelf {
    entries: HashMap<String, Entry>,
    /// The ids, by when they were last used.
    by_use: BTreeMap<u64, String>,
    clock: u64,
    bytes: usize,
}

struct Entry {
    text: Arc<str>,
    used: u64,
}

impl Shelf {
    fn put(&mut self, id: &str, text: Arc<str>) {
        self.take(id);
        self.clock += 1;
        self.bytes += text.len() + ENTRY_BYTES;
        self.by_use.insert(self.clock, id.into());
        self.entries.insert(id.into(), Entry { text, used: self.clock });
    }

    fn take(&mut self, id: &str) -> Option<Arc<str>> {
        let Entry { text, used } = self.entries.remove(id)?;
        self.by_use.remove(&used);
        self.bytes -= text.len() + ENTRY_BYTES;
        Some(text)
    }
}

impl Store {
    pub(crate) fn new(budget: usize) -> Self {
        Self { budget, shelves: Mutex::default() }
    }

    fn shelves(&self) -> MutexGuard<'_, HashMap<Client, Shelf>> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn put(&self, client: Client, id: &str, text: String) {
        let mut shelves = self.shelves();
        shelves.entry(client).or_default().put(id, text.into());
        while shelves.values().map(|shelf| shelf.bytes).sum::<usize>() > self.budget {
            let Some(fullest) = shelves.values_mut().max_by_key(|shelf| shelf.bytes) else { break };
            let Some(oldest) = fullest.by_use.values().next().cloned() else { break };
            fullest.take(&oldest);
        }
    }

    /// Counts as a use.
    pub(crate) fn get(&self, client: Client, id: &str) -> Option<Arc<str>> {
        let mut shelves = self.shelves();
        let shelf = shelves.get_mut(&client)?;
        let text = shelf.take(id)?;
        shelf.put(id, text.clone());
        Some(text)
    }

    pub(crate) fn take(&self, client: Client, id: &str) -> Option<Arc<str>> {
        self.shelves().get_mut(&client)?.take(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_with_the_most_loses_what_it_used_least_recently() {
        let store = Store::new(4 * (ENTRY_BYTES + 1));
        let (quiet, busy) = (Client(Some(0)), Client(Some(1)));
        for (client, id) in [(quiet, "old"), (busy, "a"), (busy, "b"), (busy, "c")] {
            store.put(client, id, "x".into());
        }
        assert!(store.get(busy, "a").is_some() && store.get(quiet, "a").is_none());
        store.put(busy, "d", "x".into());
        let kept = ["a", "b", "c", "d"].map(|id| store.get(busy, id).is_some());
        assert_eq!((kept, store.get(quiet, "old").is_some()), ([true, false, true, true], true));
    }
}
