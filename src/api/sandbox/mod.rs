//! The calls that a lease or a hold can make.
//!
//! Each call first asks the scope's actor for a permit, which is what makes it count as a hold. Its
//! bytes then go straight to the channel.

mod activity;
mod autosave;
mod details;
mod exec;
mod files;
mod folders;
mod notebook;
mod processes;
mod search;
mod terminal;
mod text;
mod watch;

use std::sync::Arc;

use holdover_actors::machine::{Permit, PermitId};
use holdover_actors::{Ending, LeaseRef, PermitGuard, Receipt, Scope};
use tokio::sync::OwnedMutexGuard;
use tracing::{Instrument, Span};

use crate::api::Holdover;
use crate::guest::Client;
use crate::model::{Command, Error, Result};
use crate::scope::{Owner, Sandboxes, TurnLog, job};
use crate::settings::Template;
use crate::support::in_use::InUse;
pub use exec::{ExecEvent, Execution, Signaller, Stdin};
pub use files::FileReader;
pub use notebook::RunningCell;
pub use processes::{Lifetime, Process, ProcessInfo, ProcessOutput, ProcessState};
pub use search::{Found, Match, Search};
pub use terminal::{Keyboard, Terminal, TerminalEvent};
pub use text::Lines;
pub use watch::{FileEvent, FileEventKind, Watch, Watcher};

const MAX_LABEL_BYTES: usize = 256;

/// A scope's sandbox, as one lease or hold sees it.
///
/// [`Lease`](crate::Lease) and [`Hold`](crate::Hold) dereference to this. A clone of this keeps neither of them:
/// once that has ended, its calls fail with [`Error::LeaseEnded`].
///
/// Paths are absolute, or relative to `/workspace`. A call in flight counts as a hold.
#[derive(Clone)]
pub struct Sandbox {
    pub(crate) lease: Arc<Leased>,
    pub(crate) client: Client,
    /// The hold that calls go through, if not the lease itself.
    pub(crate) via: Option<PermitId>,
    /// The child that its processes end with, if any.
    pub(crate) child: Option<u32>,
    pub(crate) env: Arc<[(String, String)]>,
}

/// What all the handles of one lease share.
pub(crate) struct Leased {
    pub holdover: Holdover,
    pub id: String,
    pub scope: Scope,
    #[cfg_attr(not(feature = "server"), expect(dead_code))]
    pub template: String,
    /// The template's settings, as they were when the lease began.
    pub terms: Template,
    /// Whether the container is the caller's own.
    pub is_borrowed: bool,
    pub link: LeaseRef<Sandboxes>,
    pub tenure: crate::support::tenure::Tenure,
    pub span: Span,
    pub log: Arc<TurnLog>,
    /// A container of the caller's own has none.
    pub scope_id: Option<String>,
    /// A lock for each notebook context, which runs one cell at a time.
    pub contexts: InUse<String, tokio::sync::Mutex<()>>,
    /// Held through a pause or a resume.
    pub pausing: tokio::sync::Mutex<()>,
}

type CallPermit = PermitGuard<Sandboxes>;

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

    /// Gives a command the variables of the lease or the child that runs it.
    fn own(&self, command: impl Into<Command>) -> Command {
        command.into().under(&self.env, self.child)
    }

    /// The same sandbox, with file calls allowed on paths that no snapshot covers.
    #[must_use]
    pub fn ephemeral(&self) -> Self {
        Self { client: self.client.ephemeral(), ..self.clone() }
    }

    /// The same sandbox, with file calls made as `user`: a name, `uid` or `uid:gid`.
    #[must_use]
    pub fn as_user(&self, user: impl Into<String>) -> Self {
        Self { client: self.client.as_user(user.into()), ..self.clone() }
    }

    /// Saves the files now, without ending the lease. Processes are frozen meanwhile.
    pub async fn checkpoint(&self) -> Result<Receipt> {
        let pass = self.client.pass();
        self.as_owner(async move |mut owner| owner.checkpoint(pass).await).await
    }

    /// Counts as a use of the lease, which puts its expiry off. Every other call does too.
    pub async fn renew(&self) -> Result<()> {
        self.permit().await.map(drop)
    }

    async fn permit(&self) -> Result<CallPermit> {
        let permit = self
            .lease
            .link
            .permit(self.via, Permit::Call)
            .await
            .map_err(|refusal| self.explain(refusal.into()))?;
        self.lease.tenure.check().map(|()| permit)
    }

    /// Makes a call that is over when `work` is.
    pub(crate) async fn call<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.begin(work).await.map(|(value, _)| value)
    }

    /// Makes a request that gives nothing back.
    pub(super) async fn tell(&self, request: holdover_guest::protocol::Request) -> Result<()> {
        self.call(async { self.client.open(request).await?.done().await }).await
    }

    /// Makes a call that lasts until the guard is dropped.
    async fn begin<T>(&self, work: impl Future<Output = Result<T>>) -> Result<(T, CallPermit)> {
        let permit = self.permit().await?;
        let value =
            work.instrument(self.lease.span.clone()).await.map_err(|error| self.explain(error))?;
        self.lease.tenure.check().map(|()| (value, permit))
    }

    /// Begins a call that changes no file itself, and so need not delay a release.
    pub(crate) async fn observe<T>(
        &self,
        work: impl Future<Output = Result<T>>,
    ) -> Result<(T, Watching)> {
        let ((value, permit), lease) = (self.begin(work).await?, self.lease.link.clone());
        let until_release = async move {
            lease.released().await;
            drop(permit);
        };
        Ok((value, self.lease.holdover.io().spawn(until_release)))
    }

    /// Makes a call that the scope's actor carries out, as the scope's owner.
    pub(super) async fn as_owner<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        &self,
        work: impl FnOnce(OwnedMutexGuard<Owner>) -> F + Send + 'static,
    ) -> Result<T> {
        let client = self.client.clone();
        let (job, value) = job(async move |owner| {
            // The lease may have ended while the job waited for the owner.
            client.check_pass()?;
            work(owner).await
        });
        self.permit().await?.run(job).await.map_err(|error| self.explain(error))?;
        self.lease.tenure.check().and(value.await)
    }

    /// The channel knows only that a call was cut off. The lease knows why.
    pub(crate) fn explain(&self, error: Error) -> Error {
        match (error, self.lease.link.status().ending()) {
            (Error::LeaseEnded(_), Some(Ending::Lost)) if self.lease.tenure.check().is_err() => {
                Error::LeaseEnded(Ending::Lost)
            }
            (Error::LeaseEnded(_), Some(Ending::Lost)) => {
                self.client.link().death().unwrap_or(Error::SandboxLost {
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
pub(super) fn checked_name(what: &str, name: String) -> Result<String> {
    if name.is_empty() || name.len() > MAX_LABEL_BYTES || name.contains(char::is_control) {
        return Err(Error::InvalidRequest(format!(
            "{what} needs 1 to {MAX_LABEL_BYTES} bytes, with no control characters"
        )));
    }
    Ok(name)
}
