//! A queue of tasks in their order of arrival.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use crate::event::RequestId;
use crate::task::Task;

/// Tasks sorted by id, so the oldest comes first and any can be found by a binary search.
#[derive(Default)]
pub(super) struct TaskQueue(VecDeque<Task>);

impl TaskQueue {
    pub(super) fn len(&self) -> usize {
        self.0.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Task> {
        self.0.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Task> {
        self.0.iter_mut()
    }

    /// Puts a task in its place, and returns the index of that place.
    pub(super) fn insert(&mut self, task: Task) -> usize {
        let index = self.0.partition_point(|other| other.sequence.id < task.sequence.id);
        self.0.insert(index, task);
        index
    }

    pub(super) fn get(&self, id: RequestId) -> Option<&Task> {
        Some(&self[self.index_of(id)?])
    }

    pub(super) fn find(&mut self, id: RequestId) -> Option<&mut Task> {
        self.0.get_mut(self.index_of(id)?)
    }

    pub(super) fn remove(&mut self, id: RequestId) -> Option<Task> {
        self.0.remove(self.index_of(id)?)
    }

    fn index_of(&self, id: RequestId) -> Option<usize> {
        self.0.binary_search_by_key(&id, |task| task.sequence.id).ok()
    }
}

impl Index<usize> for TaskQueue {
    type Output = Task;

    fn index(&self, index: usize) -> &Task {
        &self.0[index]
    }
}

impl IndexMut<usize> for TaskQueue {
    fn index_mut(&mut self, index: usize) -> &mut Task {
        &mut self.0[index]
    }
}
