//! A Holdover for your own tests, which needs no Docker and touches no disk.
//!
//! It has the real queues, holds, snapshots and history. Only its sandboxes are simulated: their
//! files are in memory, and scripts stand in for their programs.
//!
//! ```
//! use holdover::testing::Fake;
//! use holdover::{Holdover, Scope};
//!
//! # #[tokio::main] async fn main() -> holdover::Result<()> {
//! let holdover = Holdover::fake().await?;
//! let (fake, alice) = (Fake::of(&holdover)?, Scope::user("alice"));
//! fake.reply("pytest", "3 passed\n");
//!
//! let lease = holdover.acquire(alice.clone()).await?;
//! lease.write("report", lease.exec("pytest -q").await?.stdout).await?;
//! lease.release().await?;
//! assert_eq!(fake.files(&alice).await?["report"], b"3 passed\n");
//! # Ok(()) }
//! ```

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use holdover_actors::Scope;
use holdover_actors::machine::Changes;

use crate::api::Holdover;
use crate::instance::fake::Machine;
pub use crate::instance::fake::Run;
use crate::instance::life::{Launch, Life};
use crate::model::{Error, Event, EventKind, FileKind, Result};
use crate::settings::Settings;
use crate::support::runtime::{lock, within};

impl Holdover {
    /// One for tests, with simulated sandboxes and the default settings. [`Fake::of`] gives its
    /// controls. Each is on its own, and leaves nothing behind even if it is not closed.
    pub async fn fake() -> Result<Self> {
        Self::fake_with(Settings::default()).await
    }

    /// Like [`Self::fake`], with your templates and limits. The settings' data directory, catalog,
    /// store and engine are left alone.
    pub async fn fake_with(settings: Settings) -> Result<Self> {
        settings.validate()?;
        let machine = Arc::new(Machine::new(false));
        let mut holdover = Self::new(Life::begin(Launch::fake(settings, machine.clone())).await?);
        holdover.machine = Some(machine);
        Ok(holdover)
    }
}

/// Scripts a fake's commands, shows its files, and injects failures.
#[derive(Clone)]
pub struct Fake {
    holdover: Holdover,
    machine: Arc<Machine>,
}

impl Fake {
    /// The controls of a Holdover from [`Holdover::fake`]. Any other has none.
    pub fn of(holdover: &Holdover) -> Result<Self> {
        let is_real = || {
            Error::InvalidRequest("this Holdover is real; make one with `Holdover::fake()`".into())
        };
        Ok(Self {
            machine: holdover.machine.clone().ok_or_else(is_real)?,
            holdover: holdover.clone(),
        })
    }

    /// Runs `script` in the place of each command or process whose text contains `part`. It gives
    /// the exit code, and is dropped if the command is killed.
    ///
    /// The latest script that fits is used. A command that has none exits with 127, and one whose
    /// script panics with 101.
    pub fn script<F: Future<Output = i32> + Send + 'static>(
        &self,
        part: &str,
        script: impl Fn(Run) -> F + Send + Sync + 'static,
    ) {
        self.machine.add_script(part, script);
    }

    /// A script that prints this, and exits with 0.
    pub fn reply(&self, part: &str, stdout: impl Into<Vec<u8>>) {
        let stdout = stdout.into();
        self.script(part, move |run| {
            run.stdout(&stdout);
            std::future::ready(0)
        });
    }

    /// The text of each command and process that has been started in the scope, in order.
    pub fn commands(&self, scope: &Scope) -> Vec<String> {
        let all = lock(&self.machine.commands);
        all.iter().filter(|(own, _)| own == scope).map(|(_, text)| text.clone()).collect()
    }

    /// The regular files under the scope's `/workspace` by relative path: those of its sandbox if it
    /// has one, and otherwise those of its last snapshot. It waits for nothing.
    pub async fn files(&self, scope: &Scope) -> Result<BTreeMap<String, Vec<u8>>> {
        let container = self.holdover.status(scope).await?.container;
        match container.and_then(|name| self.machine.workspace(&name)) {
            Some(files) => Ok(files),
            None => self.saved_files(scope).await,
        }
    }

    /// The same for the scope's last snapshot. Without one, there are none.
    pub async fn saved_files(&self, scope: &Scope) -> Result<BTreeMap<String, Vec<u8>>> {
        let (mut files, mut folders) = (BTreeMap::new(), vec![PathBuf::new()]);
        let Some(snapshot) = self.holdover.status(scope).await?.snapshot else { return Ok(files) };
        while let Some(folder) = folders.pop() {
            for entry in self.holdover.list_snapshot(scope, snapshot, &folder).await? {
                let path = folder.join(entry.name);
                match entry.kind {
                    FileKind::Directory => folders.push(path),
                    FileKind::File => {
                        let chunks = self.holdover.read_snapshot(scope, snapshot, &path).await?;
                        files.insert(
                            path.to_string_lossy().into(),
                            chunks.map_ok(Vec::from).try_concat().await?,
                        );
                    }
                    _ => {}
                }
            }
        }
        Ok(files)
    }

    /// Removes the scope's container from under it, with whatever was not saved, and waits until
    /// Holdover has noticed. A lease's calls and its release then fail with `sandbox_lost`.
    pub async fn lose_sandbox(&self, scope: &Scope) -> Result<()> {
        let mut events = self.holdover.events();
        let container = self.holdover.status(scope).await?.container;
        self.machine
            .remove(&container.ok_or_else(|| nothing_to("has no sandbox to lose", scope))?)?;
        let noticed = async {
            while let Some(event) = events.next().await {
                if let Ok(Event { scope: Some(own), kind: EventKind::SandboxEnded { .. }, .. }) =
                    event
                    && own == *scope
                {
                    return Ok(());
                }
            }
            Err(Error::Closed)
        };
        within(self.holdover.settings().engine_timeout, "noticing a lost sandbox", noticed).await
    }

    /// Makes the scope's saves and checkpoints fail, until [`Self::mend_saves`]. Its sandbox keeps
    /// the files, and its next lease is [`unsaved`](crate::Lease::unsaved).
    pub fn fail_saves(&self, scope: &Scope) {
        lock(&self.machine.failing_saves).insert(scope.clone());
    }

    /// Lets the scope's saves work again.
    pub fn mend_saves(&self, scope: &Scope) {
        lock(&self.machine.failing_saves).remove(scope);
    }

    /// Ends the scope's lease as if `max_defer` had just passed. Its holds are abandoned, and its
    /// receipt is `forced`.
    pub async fn force_release(&self, scope: &Scope) -> Result<()> {
        let lease = self.holdover.instance.registry.lease_of(scope.clone()).await;
        let lease = lease.filter(|lease| lease.status().ending().is_none());
        let lease = lease.ok_or_else(|| nothing_to("has no lease or hold to end", scope))?;
        lease.cut_off(Changes::Save);
        lease.ended().await;
        Ok(())
    }
}

fn nothing_to(what: &str, scope: &Scope) -> Error {
    Error::InvalidRequest(format!("{scope} {what}; acquire it first"))
}
