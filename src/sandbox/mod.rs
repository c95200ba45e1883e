//! The calls that a lease or a hold can make.
//!
//! Each call first asks the scope's actor for leave, which is what makes it count as a hold. Its
//! bytes then go straight to the channel.

mod command;
mod exec;
mod files;
mod folders;
mod port;
mod processes;
mod search;
mod terminal;
mod text;

use std::sync::{Arc, Weak};

use holdover_actors::machine::{Claim, ClaimId};
use holdover_actors::{ClaimGuard, LeaseLink};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tracing::{Instrument, Span};

use crate::driver::Owner;
use crate::instance::Sandboxes;
use crate::{Ending, Error, Hold, Holdover, Receipt, Result, Scope, Template};
pub(crate) use command::is_valid_variable;
pub use command::{Command, ExitStatus, Output};
pub use exec::{ExecEvent, Execution, Signaller, Stdin};
pub use files::{FileInfo, FileKind, FileReader, WriteOptions};
pub(crate) use port::{Port, bytes_of};
pub use processes::{Lifetime, Process, ProcessInfo, ProcessOutput, ProcessState};

pub use search::{Found, Match, Search};
pub use terminal::{Keyboard, Terminal, TerminalEvent, TerminalSize};
pub use text::Lines;

const MAX_LABEL_BYTES: usize = 256;

/// A scope's sandbox, as one lease or hold sees it.
///
/// [`Lease`](crate::Lease) and [`Hold`] dereference to this. A clone does not keep either of them:
/// once that has ended, its calls fail with [`Error::LeaseEnded`].
///
/// Paths are absolute, or relative to `/workspace`. A call in flight counts as a hold.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) lease: Arc<Leased>,
    pub(crate) port: Port,
    /// The hold that calls go through, if not the lease itself.
    pub(crate) via: Option<ClaimId>,
}

/// What all the handles of one lease share.
pub(crate) struct Leased {
    pub holdover: Holdover,
    pub id: String,
    pub scope: Scope,
    pub template: String,
    pub env: Vec<(String, String)>,
    pub link: LeaseLink<Sandboxes>,
    pub owner: Weak<Mutex<Owner>>,
    /// Whether the container is the caller's own, and so has no owner.
    pub is_borrowed: bool,
    pub tenure: crate::catalog::Tenure,
    pub span: Span,
}

type Leave = ClaimGuard<Sandboxes>;

/// Keeps a lease from expiring until it is dropped, and is no hold.
pub(crate) type Watching = tokio_util::task::AbortOnDropHandle<()>;

impl std::fmt::Debug for Sandbox {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Sandbox").field("scope", &self.lease.scope).finish_non_exhaustive()
    }
}

impl Sandbox {
    /// The scope whose sandbox this is.
    pub fn scope(&self) -> &Scope {
        &self.lease.scope
    }

    /// Keeps the sandbox writable after the lease is released, until the hold is done or
    /// dropped, or `max_defer` has passed. The label names it in the receipt unless it was done.
    ///
    /// A task of your own ends with its runtime. [`Self::spawn`] runs one that does not.
    pub async fn hold(&self, label: impl Into<String>) -> Result<Hold> {
        let label = checked_name("a hold's label", label.into())?;
        let claim = self.lease.link.claim(self.via, Claim::Hold(label.clone())).await;
        let claim = claim.map_err(|refusal| self.explain(refusal.into()))?;
        Ok(Hold::new(
            Self { via: Some(claim.id()), port: self.port.for_hold(), ..self.clone() },
            claim,
            label,
        ))
    }

    /// The same sandbox, with file calls allowed on paths that no snapshot covers.
    #[must_use]
    pub fn ephemeral(&self) -> Self {
        Self { port: self.port.ephemeral(), ..self.clone() }
    }

    /// Saves the files now, without ending the lease. Processes are frozen meanwhile.
    pub async fn checkpoint(&self) -> Result<Receipt> {
        let turn = self.port.turn();
        self.call(self.as_owner(async move |mut owner| owner.checkpoint(turn).await)).await
    }

    /// Counts as a use of the lease, which puts its expiry off. Every other call does too.
    pub async fn renew(&self) -> Result<()> {
        self.leave().await.map(drop)
    }

    fn template(&self) -> Result<&Template> {
        self.lease.holdover.settings().template(&self.lease.template)
    }

    async fn leave(&self) -> Result<Leave> {
        let leave = self
            .lease
            .link
            .claim(self.via, Claim::Call)
            .await
            .map_err(|refusal| self.explain(refusal.into()))?;
        self.lease.tenure.check().map(|()| leave)
    }

    /// Makes a call that is over when `work` is.
    async fn call<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.begin(work).await.map(|(value, _)| value)
    }

    /// Makes a call that lasts until the guard is dropped.
    async fn begin<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(T, Leave)> {
        let leave = self.leave().await?;
        let value =
            work.instrument(self.lease.span.clone()).await.map_err(|error| self.explain(error))?;
        self.lease.tenure.check().map(|()| (value, leave))
    }

    /// Begins a call that changes no file itself, and so need not delay a release.
    pub(crate) async fn watch<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, Watching)> {
        let ((value, leave), lease) = (self.begin(work).await?, self.lease.link.clone());
        let until_release = async move {
            lease.released().await;
            drop(leave);
        };
        Ok((value, self.lease.holdover.io().spawn(until_release)))
    }

    async fn as_owner<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        work: impl FnOnce(OwnedMutexGuard<Owner>) -> F + Send + 'static,
    ) -> Result<T> {
        if self.lease.is_borrowed {
            return Err(Error::InvalidRequest("a container of your own has no snapshots and no services; acquire a scope for those".into()));
        }
        let (owner, port) = (
            self.lease.owner.upgrade().ok_or(Error::LeaseEnded(Ending::Forced))?,
            self.port.clone(),
        );
        let locked = async move {
            let owner = owner.lock_owned().await;
            port.check_turn()?;
            work(owner).await
        };
        self.lease.holdover.io().run(locked).await
    }

    /// The channel knows only that a call was cut off. The lease knows why.
    pub(crate) fn explain(&self, error: Error) -> Error {
        match (error, self.lease.link.status().ending()) {
            (Error::LeaseEnded(_), Some(Ending::Lost)) if self.lease.tenure.check().is_err() => {
                Error::LeaseEnded(Ending::Lost)
            }
            (Error::LeaseEnded(_), Some(Ending::Lost)) => {
                self.port.link().death().unwrap_or(Error::SandboxLost {
                    reason: "its container stopped".into(),
                    removed: false,
                })
            }
            (Error::LeaseEnded(_), Some(reason)) => Error::LeaseEnded(reason),
            (other, _) => other,
        }
    }
}

/// Names go into receipts, events and listings.
fn checked_name(what: &str, name: String) -> Result<String> {
    if name.is_empty() || name.len() > MAX_LABEL_BYTES || name.contains(char::is_control) {
        return Err(Error::InvalidRequest(format!(
            "{what} needs 1 to {MAX_LABEL_BYTES} bytes, with no control characters"
        )));
    }
    Ok(name)
}
