//! The containers of one simulated machine, and the accidents that can happen to them.

use std::collections::BTreeMap;
use std::sync::Mutex;

use holdover_guest::protocol::Lifetime;
use tokio_util::sync::DropGuard;

use crate::engine::{Status, Stop};
use crate::model::{Error, Result};
use crate::support::runtime::{lock, random_id};

/// By name. There are no folders.
pub type Files = BTreeMap<Vec<u8>, Vec<u8>>;

#[derive(Default)]
pub struct Filesystem {
    pub files: Files,
    /// What was last flushed, and so outlasts a power cut.
    flushed: Files,
    pub is_marked: bool,
}

/// What lasts only while a container runs.
pub struct Boot {
    pub id: String,
    pub machine: String,
    pub has_own_kernel: bool,
    pub processes: BTreeMap<String, Lifetime>,
    /// The last snapshot that the host committed, with its tag.
    pub base: Option<(Vec<u8>, [Files; 2])>,
    /// Dropping it ends the host's connection.
    pub connection: Option<DropGuard>,
}

pub struct Container {
    label: String,
    /// `/` and `/workspace`.
    pub filesystems: [Filesystem; 2],
    pub epoch: i64,
    /// Or else how it stopped, if it has ever run.
    pub boot: std::result::Result<Boot, Option<Stop>>,
    loses_root: bool,
    was_killed: bool,
    /// Whether the catalog may have forgotten that a lease has run in it.
    is_misjudged: bool,
    made_in_boot: u64,
}

#[derive(Default)]
pub struct State {
    pub containers: BTreeMap<String, Container>,
    boots: u64,
    /// The content of the files that accidents have destroyed or damaged.
    destroyed: Vec<Vec<u8>>,
}

pub struct Machine {
    pub id: String,
    /// Whether each container has a kernel of its own, and a new root at every start, as on gVisor.
    has_guest_kernels: bool,
    pub state: Mutex<State>,
}

impl Container {
    fn stop(&mut self, how: Stop) {
        if self.boot.is_ok() {
            self.boot = Err(Some(how));
            self.was_killed |= how != Stop::Flushed;
            if how == Stop::Flushed {
                self.filesystems.iter_mut().for_each(|disk| disk.flushed = disk.files.clone());
            }
        }
    }

    fn contents(&self) -> impl Iterator<Item = Vec<u8>> {
        self.filesystems.iter().flat_map(|disk| disk.files.values().cloned())
    }
}

impl Machine {
    pub fn new(has_guest_kernels: bool) -> Self {
        Self { id: random_id(), has_guest_kernels, state: Mutex::default() }
    }

    pub fn create(&self, name: &str, label: &str) -> Result<()> {
        let (label, filesystems) = (label.to_owned(), Default::default());
        let container = Container {
            label,
            filesystems,
            epoch: 0,
            boot: Err(None),
            loses_root: false,
            was_killed: false,
            is_misjudged: false,
            made_in_boot: lock(&self.state).boots,
        };
        lock(&self.state).containers.insert(name.to_owned(), container);
        Ok(())
    }

    pub fn start(&self, name: &str) -> Result<()> {
        let State { containers, boots, destroyed } = &mut *lock(&self.state);
        let missing = || Error::Engine {
            doing: "starting the container",
            cause: "there is no such container".into(),
        };
        let container = containers.get_mut(name).ok_or_else(missing)?;
        if container.boot.is_err() {
            if std::mem::take(&mut container.loses_root) || self.has_guest_kernels {
                destroyed.extend(std::mem::take(&mut container.filesystems[0]).files.into_values());
            }
            let machine = if self.has_guest_kernels { random_id() } else { boots.to_string() };
            container.boot = Ok(Boot {
                id: random_id(),
                machine,
                has_own_kernel: self.has_guest_kernels,
                processes: BTreeMap::new(),
                base: None,
                connection: None,
            });
        }
        Ok(())
    }

    pub fn status(&self, name: &str) -> Status {
        match lock(&self.state).containers.get(name).map(|container| &container.boot) {
            None => Status::Gone,
            Some(Ok(_)) => Status::Running,
            Some(Err(how)) => Status::Stopped {
                how: how.unwrap_or(Stop::Flushed),
                reason: "its container stopped".into(),
            },
        }
    }

    pub fn has_stayed_up(&self, name: &str) -> bool {
        let state = lock(&self.state);
        state.containers.get(name).is_some_and(|container| container.made_in_boot == state.boots)
    }

    pub fn stop(&self, name: &str, how: Stop) -> Result<()> {
        lock(&self.state)
            .containers
            .get_mut(name)
            .into_iter()
            .for_each(|container| container.stop(how));
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let state = &mut *lock(&self.state);
        let removed =
            state.containers.remove(name).filter(|gone| gone.was_killed && gone.is_misjudged);
        state.destroyed.extend(removed.iter().flat_map(Container::contents));
        Ok(())
    }

    /// A catalog that has gone back may take a container for one that has nothing new, and replace it
    /// if it is killed. That is a stated limit, so its writes without a receipt count as destroyed.
    pub fn note_catalog_went_back(&self) {
        lock(&self.state)
            .containers
            .values_mut()
            .for_each(|container| container.is_misjudged = true);
    }

    pub fn containers(&self, label: &str) -> Vec<(String, bool)> {
        let state = lock(&self.state);
        let ours = state.containers.iter().filter(|(_, container)| container.label == label);
        ours.map(|(name, container)| (name.clone(), !matches!(container.boot, Err(None)))).collect()
    }

    /// Somebody else removes a container.
    pub fn destroy(&self, name: &str) {
        let state = &mut *lock(&self.state);
        state.destroyed.extend(state.containers.remove(name).iter().flat_map(Container::contents));
    }

    /// Its next start gives the container a new root.
    pub fn doom_root(&self, name: &str) {
        lock(&self.state)
            .containers
            .get_mut(name)
            .into_iter()
            .for_each(|container| container.loses_root = true);
    }

    /// Each file of a store's containers that was not flushed is left whole, old, empty or missing.
    pub fn cut_power(&self, label: &str, random: &mut fastrand::Rng) {
        let State { containers, boots, destroyed } = &mut *lock(&self.state);
        *boots += 1;
        for container in containers.values_mut().filter(|container| container.label == label) {
            container.stop(Stop::PowerLost);
            for Filesystem { files, flushed, .. } in &mut container.filesystems {
                files.retain(|name, content| {
                    let old = flushed.get(name);
                    let left = match random.u8(..4) {
                        _ if old == Some(content) => return true,
                        0 => return true,
                        1 => old.cloned(),
                        2 => Some(Vec::new()),
                        _ => None,
                    };
                    destroyed.push(std::mem::replace(content, left.clone().unwrap_or_default()));
                    left.is_some()
                });
                *flushed = files.clone();
            }
        }
    }

    /// The content of every file that is in a container, or that an accident has destroyed.
    pub fn all_contents(&self) -> Vec<Vec<u8>> {
        let state = lock(&self.state);
        state
            .containers
            .values()
            .flat_map(Container::contents)
            .chain(state.destroyed.clone())
            .collect()
    }

    pub fn runs(&self, process: &str) -> bool {
        let state = lock(&self.state);
        state.containers.values().any(|container| {
            container.boot.as_ref().is_ok_and(|boot| boot.processes.contains_key(process))
        })
    }
}
