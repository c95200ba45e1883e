//! What the simulation does to a machine, and what it asks of it afterwards.

use std::path::Path;

use holdover_guest::protocol::ProcessState;

use super::Machine;
use super::machine::{Container, State};
use super::tree::Node;
use crate::engine::Stop;
use crate::support::runtime::lock;

impl Machine {
    /// One on which every command runs until it is killed.
    pub fn with_endless_commands(has_guest_kernels: bool) -> Self {
        let machine = Self::new(has_guest_kernels);
        machine.add_script("", |_| std::future::pending());
        machine
    }

    /// A catalog that has gone back may take a container for one that has nothing new, and replace it
    /// if it is killed. That is a stated limit, so its writes without a receipt count as destroyed.
    pub fn note_catalog_went_back(&self) {
        lock(&self.state).slots.values_mut().for_each(|slot| slot.container.is_misjudged = true);
    }

    /// Somebody else removes a container.
    pub fn destroy(&self, name: &str) {
        let state = &mut *lock(&self.state);
        state.destroyed.extend(state.slots.remove(name).map(|slot| slot.container.files));
    }

    /// Its next start gives the container a new root.
    pub fn doom_root(&self, name: &str) {
        lock(&self.state)
            .slots
            .get_mut(name)
            .into_iter()
            .for_each(|slot| slot.container.loses_root = true);
    }

    /// Each file of a store's containers that was not flushed is left whole, old, empty or missing.
    pub fn cut_power(&self, label: &str, random: &mut fastrand::Rng) {
        let State { slots, boots, destroyed } = &mut *lock(&self.state);
        *boots += 1;
        for slot in slots.values_mut().filter(|slot| slot.container.label == label) {
            slot.stop(Stop::PowerLost);
            let Container { files, flushed, .. } = &mut slot.container;
            let before = files.clone();
            for (relative, _) in before.files() {
                let path = Path::new("/").join(relative);
                let (old, file) = (flushed.get(&path).ok(), before.get(&path).unwrap());
                let damage = match (random.u8(..4), old) {
                    _ if old == Some(file) => continue,
                    (0, _) => continue,
                    (1, Some(old)) => files.put(&path, old.clone()),
                    (2, _) => files.write(&path, |_| Ok(Vec::new())),
                    _ => files.remove(&path),
                };
                destroyed.push(damage.map(|()| file.clone()).unwrap());
            }
            *flushed = files.clone();
        }
    }

    /// The content of every file that is in a container, or that an accident has destroyed.
    pub fn all_contents(&self) -> Vec<Vec<u8>> {
        let state = lock(&self.state);
        let trees = state.slots.values().map(|slot| &slot.container.files).chain(&state.destroyed);
        trees.flat_map(Node::files).map(|(_, bytes)| bytes.to_vec()).collect()
    }

    pub fn runs(&self, name: &str) -> bool {
        let state = lock(&self.state);
        let mut all =
            state.slots.values().flat_map(|slot| &slot.boot).flat_map(|boot| boot.processes.list());
        all.any(|process| process.name == name && process.state == ProcessState::Running)
    }
}
