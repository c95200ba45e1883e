//! The containers of one simulated machine, and the scripts that stand in for their programs.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use holdover_actors::Scope;
use holdover_guest::protocol::{SYSTEM_ROOT, WORKSPACE};
use tokio_util::sync::DropGuard;

use super::processes::Table;
use super::script::{Run, Script};
use super::tree::{Entries, Node};
use crate::engine::{Blueprint, Status, Stop};
use crate::model::{Error, Result};
use crate::support::runtime::{lock, random_id};

/// What lasts only while a container runs.
#[derive(Default)]
pub struct Boot {
    /// Dropping it ends the host's connection. It is dropped before `processes`, because a guest
    /// that dies with its commands does not report their ends.
    pub connection: Option<DropGuard>,
    pub id: String,
    pub machine: String,
    pub has_own_kernel: bool,
    pub processes: Table,
    /// The last snapshot that the host committed, with its tag.
    pub base: Option<(Vec<u8>, Entries)>,
    pub is_parked: bool,
}

/// What outlasts a boot.
pub struct Container {
    pub(super) label: String,
    /// `None` if it was made for a pool.
    pub scope: Option<Scope>,
    pub files: Node,
    /// What was last flushed, and so outlasts a power cut.
    pub(super) flushed: Node,
    /// The top-level names of the filesystems that are marked as filled.
    pub marked: BTreeSet<&'static [u8]>,
    pub epoch: i64,
    pub(super) loses_root: bool,
    was_killed: bool,
    /// Whether the catalog may have forgotten that a lease has run in it.
    pub(super) is_misjudged: bool,
    /// Whether it has been parked or rolled back, which such a catalog may think that it still is.
    pub(super) is_reused: bool,
    /// The base that the next boot begins with.
    pub(super) parked_base: Option<(Vec<u8>, Entries)>,
    made_in_boot: u64,
}

pub(super) struct Slot {
    pub container: Container,
    /// Or else how it stopped, if it has ever run.
    pub boot: std::result::Result<Boot, Option<Stop>>,
}

#[derive(Default)]
pub(super) struct State {
    pub slots: BTreeMap<String, Slot>,
    pub boots: u64,
    /// Files as they were before an accident destroyed or damaged them.
    pub destroyed: Vec<Node>,
}

#[derive(Default)]
pub struct Machine {
    pub id: String,
    /// Whether each container has a kernel of its own, and a new root at every start, as on gVisor.
    has_guest_kernels: bool,
    pub(super) state: Mutex<State>,
    /// Each with the text that a command must contain. The last that fits is run.
    scripts: Mutex<Vec<(String, Script)>>,
    /// The text of every command that has been run.
    pub commands: Mutex<Vec<(Scope, String)>>,
    pub failing_saves: Mutex<HashSet<Scope>>,
    /// How many parked containers have been woken.
    pub wakes: AtomicU64,
}

impl Slot {
    pub fn stop(&mut self, how: Stop) {
        if let Ok(boot) = &self.boot {
            let how = if boot.is_parked && how == Stop::Flushed { Stop::Parked } else { how };
            self.boot = Err(Some(how));
            self.container.was_killed |= !how.is_flushed();
            self.container.is_reused |= how == Stop::Parked;
            if how.is_flushed() {
                self.container.flushed = self.container.files.clone();
            }
        }
    }
}

/// The same workspace in a new root. Gives the old root.
fn renew_root(root: &mut Node) -> Node {
    let (mut old, workspace) = (std::mem::replace(root, Node::image()), Path::new(WORKSPACE));
    // A script may have removed the workspace, which then starts empty.
    drop(
        old.get(workspace)
            .and_then(|kept| root.put(workspace, kept.clone()))
            .and_then(|()| old.remove(workspace)),
    );
    old
}

impl Machine {
    pub fn new(has_guest_kernels: bool) -> Self {
        Self { id: random_id(), has_guest_kernels, ..Self::default() }
    }

    pub fn add_script<F: Future<Output = i32> + Send + 'static>(
        &self,
        part: &str,
        script: impl Fn(Run) -> F + Send + Sync + 'static,
    ) {
        lock(&self.scripts).push((part.into(), Arc::new(move |run| Box::pin(script(run)))));
    }

    pub(super) fn script_for(&self, run: &Run) -> Option<Script> {
        lock(&self.commands).push((run.scope().clone(), run.text().into()));
        let scripts = lock(&self.scripts);
        scripts
            .iter()
            .rfind(|(part, _)| run.text().contains(part))
            .map(|(_, script)| script.clone())
    }

    pub(super) fn saves_fail(&self, scope: Option<&Scope>) -> bool {
        scope.is_some_and(|scope| lock(&self.failing_saves).contains(scope))
    }

    pub(super) fn while_running<T>(
        &self,
        name: &str,
        work: impl FnOnce(&mut Container, &mut Boot) -> T,
    ) -> Option<T> {
        let mut state = lock(&self.state);
        let Slot { container, boot } = state.slots.get_mut(name)?;
        Some(work(container, boot.as_mut().ok()?))
    }

    /// The regular files of a container's workspace, by relative path.
    pub fn workspace(&self, name: &str) -> Option<BTreeMap<String, Vec<u8>>> {
        let state = lock(&self.state);
        let files = state.slots.get(name)?.container.files.get(WORKSPACE.as_ref()).ok()?.files();
        Some(files.map(|(path, bytes)| (path.to_string_lossy().into(), bytes.to_vec())).collect())
    }

    pub fn create(&self, Blueprint { name, scope, .. }: Blueprint, label: &str) -> Result<()> {
        let mut state = lock(&self.state);
        let container = Container {
            label: label.into(),
            scope: scope.cloned(),
            files: Node::image(),
            flushed: Node::image(),
            marked: BTreeSet::new(),
            epoch: 0,
            loses_root: false,
            was_killed: false,
            is_misjudged: false,
            is_reused: false,
            parked_base: None,
            made_in_boot: state.boots,
        };
        state.slots.insert(name.to_owned(), Slot { container, boot: Err(None) });
        Ok(())
    }

    pub fn start(&self, name: &str) -> Result<()> {
        let State { slots, boots, destroyed } = &mut *lock(&self.state);
        let missing = || Error::Engine {
            doing: "starting the container",
            cause: "there is no such container".into(),
        };
        let Slot { container, boot } = slots.get_mut(name).ok_or_else(missing)?;
        if boot.is_err() {
            if std::mem::take(&mut container.loses_root) || self.has_guest_kernels {
                destroyed.push(renew_root(&mut container.files));
                renew_root(&mut container.flushed);
                container.marked.remove(SYSTEM_ROOT);
            }
            *boot = Ok(Boot {
                id: random_id(),
                machine: if self.has_guest_kernels { random_id() } else { boots.to_string() },
                has_own_kernel: self.has_guest_kernels,
                processes: Table::default(),
                base: container.parked_base.take(),
                is_parked: false,
                connection: None,
            });
        }
        Ok(())
    }

    pub fn status(&self, name: &str) -> Status {
        match lock(&self.state).slots.get(name).map(|slot| &slot.boot) {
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
        state.slots.get(name).is_some_and(|slot| slot.container.made_in_boot == state.boots)
    }

    pub fn stop(&self, name: &str, how: Stop) -> Result<()> {
        lock(&self.state).slots.get_mut(name).into_iter().for_each(|slot| slot.stop(how));
        Ok(())
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let state = &mut *lock(&self.state);
        let removed = state.slots.remove(name).map(|slot| slot.container);
        state.destroyed.extend(
            removed
                .filter(|gone| (gone.was_killed || gone.is_reused) && gone.is_misjudged)
                .map(|gone| gone.files),
        );
        Ok(())
    }

    pub fn containers(&self, label: &str) -> Vec<(String, bool)> {
        let state = lock(&self.state);
        let ours = state.slots.iter().filter(|(_, slot)| slot.container.label == label);
        ours.map(|(name, slot)| (name.clone(), !matches!(slot.boot, Err(None)))).collect()
    }
}
