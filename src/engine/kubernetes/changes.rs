//! One watch on the store's pods, which wakes whoever waits for one of them.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::core::v1::Pod;
use kube::core::PartialObjectMeta;
use kube::runtime::watcher::{Config, Event, watcher};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

use crate::support::runtime::lock;

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// By the pod's name.
type Listeners = Mutex<HashMap<String, watch::Sender<()>>>;

pub struct Changes {
    listeners: Arc<Listeners>,
    _watching: AbortOnDropHandle<()>,
}

/// Hears of the changes to one pod that come after it was made.
pub struct Listener {
    name: String,
    changed: watch::Receiver<()>,
    all: Weak<Listeners>,
}

impl Changes {
    pub fn watch(client: Client, selector: String) -> Self {
        let listeners = Arc::<Listeners>::default();
        let watching = tokio::spawn(relay(client, selector, listeners.clone()));
        Self { listeners, _watching: AbortOnDropHandle::new(watching) }
    }

    pub fn of(&self, name: &str) -> Listener {
        let changed = lock(&self.listeners).entry(name.to_owned()).or_default().subscribe();
        Listener { name: name.to_owned(), changed, all: Arc::downgrade(&self.listeners) }
    }
}

impl Listener {
    pub async fn next(&mut self) {
        if self.changed.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Some(all) = self.all.upgrade() else { return };
        let mut all = lock(&all);
        // Under the lock, so that of two that go at once, one sees that it is the last.
        self.changed = watch::channel(()).1;
        if all.get(&self.name).is_some_and(watch::Sender::is_closed) {
            all.remove(&self.name);
        }
    }
}

async fn relay(client: Client, selector: String, listeners: Arc<Listeners>) {
    let pods = Api::<PartialObjectMeta<Pod>>::default_namespaced(client);
    let (mut events, mut is_failing) =
        (watcher(pods, Config::default().labels(&selector)).boxed(), false);
    while let Some(event) = events.next().await {
        let was_failing = std::mem::replace(&mut is_failing, event.is_err());
        match event {
            Ok(Event::Apply(pod) | Event::Delete(pod)) => {
                lock(&listeners).get(&pod.name_any()).inspect(|pod| pod.send_replace(()));
            }
            // Anything may have happened before the list.
            Ok(Event::InitDone) => lock(&listeners).values().for_each(|pod| pod.send_replace(())),
            Ok(Event::Init | Event::InitApply(_)) => {}
            Err(error) => {
                if !was_failing {
                    tracing::warn!(%error, "the watch on the pods broke, and is begun again");
                }
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }
}
