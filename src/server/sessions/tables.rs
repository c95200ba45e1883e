//! A table that forgets its old entries, since a gateway may have a tenant for each of its users.

use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::support::runtime::lock;

/// How long [`Recent`] keeps a value.
const LIFETIME: Duration = Duration::from_secs(600);

/// Each tenant's values of the last ten minutes. Once a tenant's weigh more than `MOST`, its oldest
/// are dropped, and never another tenant's.
pub struct Recent<V, const MOST: usize>(Mutex<HashMap<String, Kept<V>>>);

struct Kept<V> {
    values: HashMap<String, V>,
    oldest_first: VecDeque<(Instant, String, usize)>,
    weight: usize,
}

impl<V> Kept<V> {
    fn trim(&mut self, most: usize) -> &mut Self {
        while let Some((_, key, weight)) =
            self.oldest_first.pop_front_if(|(at, ..)| self.weight > most || at.elapsed() > LIFETIME)
        {
            self.values.remove(&key);
            self.weight -= weight;
        }
        self
    }
}

impl<V, const MOST: usize> Default for Recent<V, MOST> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<V: Clone, const MOST: usize> Recent<V, MOST> {
    pub fn insert(&self, tenant: &str, key: &str, value: V, weight: usize) {
        let mut tenants = lock(&self.0);
        if tenants.len() == tenants.capacity() {
            tenants.retain(|_, kept| !kept.trim(MOST).values.is_empty());
        }
        let new = || Kept { values: HashMap::new(), oldest_first: VecDeque::new(), weight: 0 };
        let kept = tenants.entry(tenant.into()).or_insert_with(new).trim(MOST);
        kept.values.insert(key.into(), value);
        kept.oldest_first.push_back((Instant::now(), key.into(), weight));
        kept.weight += weight;
        kept.trim(MOST);
    }

    pub fn get(&self, tenant: &str, key: &str) -> Option<V> {
        lock(&self.0).get_mut(tenant)?.trim(MOST).values.get(key).cloned()
    }

    pub fn count(&self, tenant: &str) -> usize {
        lock(&self.0).get_mut(tenant).map_or(0, |kept| kept.trim(MOST).values.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_pushes_out_only_its_own_oldest_values() {
        let recent = Recent::<u32, 10>::default();
        recent.insert("quiet", "0", 7, 4);
        (0..100).for_each(|number| recent.insert("busy", &number.to_string(), number, 4));
        assert_eq!(
            ["97", "98", "99"].map(|key| recent.get("busy", key)),
            [None, Some(98), Some(99)]
        );
        assert_eq!((recent.get("quiet", "0"), recent.count("busy")), (Some(7), 2));
    }
}
