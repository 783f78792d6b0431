//! A fixed set of numbered places, blocks or slots, that are shared by count and can be found by content.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

/// Stands for every token up to the end of one block.
pub(crate) type Key = u128;

#[derive(Default)]
struct Place {
    holders: u32,
    key: Option<Key>,
    /// When its last holder left.
    released: u64,
}

pub(crate) struct Pool {
    capacity: usize,
    /// Only the places that have ever been used. The others may have no memory behind them yet.
    places: Vec<Place>,
    /// Unheld, with nothing worth keeping.
    empty: BinaryHeap<Reverse<u32>>,
    /// Unheld but still findable, by time of release.
    cached: BTreeMap<u64, u32>,
    by_key: HashMap<Key, u32>,
    clock: u64,
}

impl Pool {
    pub(crate) fn new(capacity: usize) -> Self {
        let (places, empty, cached, by_key) = Default::default();
        Self { capacity, places, empty, cached, by_key, clock: 0 }
    }

    pub(crate) fn capacity(&self) -> usize {
        self.capacity
    }

    pub(crate) fn held(&self) -> usize {
        self.places.len() - self.empty.len() - self.cached.len()
    }

    pub(crate) fn available(&self) -> usize {
        self.capacity - self.held()
    }

    /// Takes the lowest empty place, else one never used, else the one that has been cached longest.
    pub(crate) fn allocate(&mut self) -> Option<u32> {
        let index = if let Some(Reverse(index)) = self.empty.pop() {
            index
        } else if self.places.len() < self.capacity {
            self.places.push(Place::default());
            self.places.len() as u32 - 1
        } else {
            self.cached.pop_first()?.1
        };
        let place = &mut self.places[index as usize];
        place.holders = 1;
        if let Some(key) = place.key.take() {
            self.by_key.remove(&key);
        }
        Some(index)
    }

    pub(crate) fn release(&mut self, index: u32) {
        let place = &mut self.places[index as usize];
        place.holders -= 1;
        if place.holders > 0 {
            return;
        }
        if place.key.is_some() {
            self.clock += 1;
            place.released = self.clock;
            self.cached.insert(self.clock, index);
        } else {
            self.empty.push(Reverse(index));
        }
    }

    /// Makes a held place findable, unless another already has that content. Nobody may write it again.
    pub(crate) fn publish(&mut self, index: u32, key: Key) {
        if *self.by_key.entry(key).or_insert(index) == index {
            self.places[index as usize].key = Some(key);
        }
    }

    pub(crate) fn contains(&self, key: Key) -> bool {
        self.by_key.contains_key(&key)
    }

    /// Becomes one more holder of the place with this content.
    pub(crate) fn share(&mut self, key: Key) -> Option<u32> {
        let index = *self.by_key.get(&key)?;
        let place = &mut self.places[index as usize];
        if place.holders == 0 {
            self.cached.remove(&place.released);
        }
        place.holders += 1;
        Some(index)
    }

    /// Drops this content, so that its place is reused before others.
    pub(crate) fn forget(&mut self, key: Key) {
        if let Some(index) = self.share(key) {
            self.by_key.remove(&key);
            self.places[index as usize].key = None;
            self.release(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn touched_places_go_first_and_the_oldest_cached_one_last() {
        let mut pool = Pool::new(5);
        assert_eq!([(); 4].map(|()| pool.allocate().unwrap()), [0, 1, 2, 3]);
        pool.publish(0, 100);
        pool.publish(2, 102);
        [2, 3, 0, 1].into_iter().for_each(|index| pool.release(index));
        assert_eq!([(); 4].map(|()| pool.allocate().unwrap()), [1, 3, 4, 2]);
        assert_eq!((pool.share(102), pool.share(100), pool.allocate()), (None, Some(0), None));
    }

    proptest! {
        #[test]
        fn a_held_place_is_never_handed_out_and_a_key_finds_its_content(
            actions in prop::collection::vec((0..5u8, 0..8usize), 0..200),
        ) {
            let mut pool = Pool::new(6);
            let (mut held, mut content) = (Vec::new(), [None; 6]);
            for (action, pick) in actions {
                let key = pick as Key;
                match action {
                    0 | 1 => match pool.allocate() {
                        Some(index) => {
                            prop_assert!(!held.contains(&index));
                            content[index as usize] = (action == 1).then_some(key);
                            if action == 1 {
                                pool.publish(index, key);
                            }
                            held.push(index);
                        }
                        None => prop_assert!((0..6).all(|index| held.contains(&index))),
                    },
                    2 if !held.is_empty() => pool.release(held.swap_remove(pick % held.len())),
                    3 => if let Some(index) = pool.share(key) {
                        prop_assert_eq!(content[index as usize], Some(key));
                        held.push(index);
                    },
                    _ => pool.forget(key),
                }
                prop_assert_eq!(pool.held(), (0..6).filter(|index| held.contains(index)).count());
            }
        }
    }
}
