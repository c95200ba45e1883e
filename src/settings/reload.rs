//! The settings in force, and their replacement while Holdover runs.

use std::sync::Arc;

use tokio::sync::watch;

use super::Settings;

/// A reader takes the settings once for each piece of work, and so sees one version.
pub(crate) struct CurrentSettings(watch::Sender<Arc<Settings>>);

impl CurrentSettings {
    pub fn new(settings: Settings) -> Self {
        Self(watch::Sender::new(settings.into()))
    }

    pub fn get(&self) -> Arc<Settings> {
        self.0.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Settings>> {
        self.0.subscribe()
    }

    pub fn replace(&self, settings: Settings) {
        self.0.send_replace(settings.into());
    }
}

impl Settings {
    /// Takes from `running` each key that only a restart can change, and names those that differed.
    pub(crate) fn keep_fixed_keys(&mut self, running: &Self) -> Vec<String> {
        let mut differing = Vec::new();
        macro_rules! keep {
            ($($key:ident),*) => {$(
                if std::mem::replace(&mut self.$key, running.$key.clone()) != running.$key {
                    differing.push(stringify!($key).to_owned());
                }
            )*};
        }
        keep!(data_dir, catalog_url, store_url, cache_size, ownership_ttl, replica, advertise_url);
        keep!(engine, kubernetes, docker_host, listen, engine_timeout, store_timeout);
        differing
    }
}
