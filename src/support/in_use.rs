//! A table that cleans up after itself.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use super::runtime::lock;

/// One value for each key, which lasts while somebody holds it.
pub struct InUse<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for InUse<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Hash + Eq, V> InUse<K, V> {
    pub fn get_or(&self, key: K, new: impl FnOnce() -> V) -> Arc<V> {
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, value| value.strong_count() > 0);
        }
        let known = all.entry(key).or_default();
        let value = known.upgrade().unwrap_or_else(|| Arc::new(new()));
        *known = Arc::downgrade(&value);
        value
    }
}
