//! Lists the sandboxes that are up, so that traffic can reach their ports without a lease.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use holdover_actors::{Notices, Scope};
use tokio::sync::Notify;

use crate::guest::Link;
use crate::support::runtime::lock;

/// The sandboxes that are up in this process.
#[derive(Default)]
pub struct Ports {
    open: Mutex<HashMap<Scope, Open>>,
    opened: Notify,
}

#[derive(Clone)]
struct Open {
    link: Weak<Link>,
    notices: Notices,
}

impl Ports {
    pub fn open(&self, scope: &Scope, link: &Arc<Link>, notices: &Notices) {
        lock(&self.open)
            .insert(scope.clone(), Open { link: Arc::downgrade(link), notices: notices.clone() });
        self.opened.notify_waiters();
    }

    pub fn close(&self, scope: &Scope) {
        lock(&self.open).remove(scope);
    }

    pub fn notices(&self, scope: &Scope) -> Option<Notices> {
        lock(&self.open).get(scope).map(|open| open.notices.clone())
    }

    pub fn link(&self, scope: &Scope) -> Option<Arc<Link>> {
        lock(&self.open).get(scope)?.link.upgrade().filter(|link| link.is_connected())
    }

    pub async fn once_open(&self, scope: &Scope) -> (Arc<Link>, Notices) {
        loop {
            let opened = self.opened.notified();
            let found = lock(&self.open).get(scope).cloned();
            match found.and_then(|open| Some((open.link.upgrade()?, open.notices))) {
                Some(open) if open.0.is_connected() => return open,
                _ => opened.await,
            }
        }
    }
}
