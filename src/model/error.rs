//! Holdover's error type. Each message names the cause and what to do about it.

use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use holdover_actors::{Ending, Failure, FailureKind, Holder, InvalidScope, Refusal, ScopeState};
use holdover_guest::protocol::{Fault, FaultKind};

/// A result whose error is Holdover's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message is one line. [`Error::code`] gives a name that never changes.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is wrong, or the data directory cannot be used.
    #[error("{0}")]
    Settings(#[source] Cause),

    /// The text cannot name a scope.
    #[error(transparent)]
    InvalidScope(#[from] InvalidScope),

    /// The request makes no sense, or is past a limit.
    #[error("{0}")]
    InvalidRequest(String),

    /// The settings have no template of this name.
    #[error("there is no template {0:?}; add [templates.NAME] to the settings, or use another")]
    UnknownTemplate(String),

    /// The scope's template is no longer in the settings, or no longer its tenant's.
    #[error(
        "the scope's template {0:?} is no longer available; put it back in the settings, or move the scope to another with `holdover set-template SCOPE TEMPLATE`"
    )]
    TemplateRemoved(String),

    /// The scope was made with another template.
    #[error(
        "the scope uses the template {has:?}, not {asked:?}; name no template, or move it with `holdover set-template`"
    )]
    TemplateMismatch {
        /// The scope's template.
        has: String,
        /// The one that was asked for.
        asked: String,
    },

    /// The lease asks for an allowlist, and its sandbox has a network that Holdover does not relay.
    #[error("`allow` cannot narrow {0}; use a template with `network = \"allowlist\"`")]
    CannotNarrow(&'static str),

    /// The wait for the scope ran out. It says who had the scope, if that is known.
    #[error("the scope is in use{}", busy(.0.as_deref()))]
    ScopeBusy(Option<Box<Holder>>),

    /// The wait for a free sandbox ran out.
    #[error("every sandbox is in use; wait longer, or raise `max_sandboxes`")]
    NoRoom,

    /// Too many callers are waiting.
    #[error("too many callers are waiting; try again shortly")]
    QueueFull,

    /// The lease or hold is over, and the call did nothing that will be saved.
    #[error(
        "the lease has ended ({0}); acquire the scope again, and take a hold for work that outlives a release"
    )]
    LeaseEnded(Ending),

    /// The sandbox has run out of processes, holds or the like.
    #[error("{0}")]
    Exhausted(String),

    /// No snapshot covers this path, so a write to it would be lost.
    #[error("no snapshot covers {0}; write under /workspace, or mark the call as ephemeral")]
    PathNotSaved(String),

    /// The sandbox's filesystem refused a call.
    #[error("{message}")]
    File {
        /// The class of failure.
        kind: FileErrorKind,
        /// The path and the cause.
        message: String,
    },

    /// A glob or a regular expression is malformed.
    #[error("{0}")]
    InvalidPattern(String),

    /// The text to replace is not in the file exactly once.
    #[error("{0}")]
    EditMismatch(String),

    /// Nothing listens on this port in the sandbox.
    #[error(
        "nothing listens on port {0} of the sandbox's loopback; start the server first, as a service if it is to outlive its lease"
    )]
    PortClosed(u16),

    /// The server in the sandbox hung up, or gave an answer that makes no sense.
    #[error("the exchange with the sandbox's server failed: {0}")]
    PortFailed(String),

    /// The caller's own container is missing, is not running, or cannot take the guest.
    #[error("{0}")]
    ContainerUnusable(String),

    /// There is no background process of that name.
    #[error("{0}")]
    ProcessNotFound(String),

    /// A running process has that name.
    #[error("{0}")]
    ProcessExists(String),

    /// The tenant is at one of its quotas, and so gets no new scope.
    #[error(
        "the tenant has reached its `{key}` of {limit}, so it gets no new scope; delete a scope, or ask the operator for more"
    )]
    QuotaExceeded {
        /// The setting.
        key: &'static str,
        /// Its value.
        limit: u64,
    },

    /// The scope has no preview with this id.
    #[error("there is no such preview; it may have expired")]
    PreviewNotFound,

    /// The sandbox has no Jupyter kernel for a cell's language, or that kernel did not start.
    #[error("{0}")]
    KernelUnavailable(String),

    /// A service exited with a failure, or was killed. Only events carry this.
    #[error("it {0}; `holdover service logs` shows its output")]
    ServiceFailed(crate::model::ExitStatus),

    /// The scope has never been used, or was deleted.
    #[error("there is no scope {0:?}; `holdover ls` lists them")]
    ScopeNotFound(String),

    /// A fork's destination already has files.
    #[error("the scope {0:?} already exists; choose another name, or delete it first")]
    ScopeExists(String),

    /// The scope has no such snapshot.
    #[error("the scope has no snapshot {0}; `holdover log` lists them")]
    SnapshotNotFound(String),

    /// The files are past a snapshot's limits. They are still in the container.
    #[error(
        "the sandbox is too large to save: {0}; acquire it and delete something, or raise the limit"
    )]
    OverLimit(String),

    /// The container stopped, or was removed.
    #[error("the sandbox was lost: {reason}; {}", if *.removed { "the next acquire restores the last snapshot" } else { "its files are kept, so acquire it again" })]
    SandboxLost {
        /// What happened to it.
        reason: String,
        /// Whether its unsaved files went with it.
        removed: bool,
    },

    /// The link to the sandbox broke during the call, which may or may not have taken effect.
    #[error(
        "the connection to the sandbox broke ({0}); the call was not repeated, so check its effect before you retry"
    )]
    ConnectionLost(#[source] Cause),

    /// The guest program failed.
    #[error("the sandbox's guest failed: {0}")]
    Guest(String),

    /// The engine cannot be reached or used.
    #[error("{0}")]
    EngineUnavailable(#[source] Cause),

    /// The engine refused a request.
    #[error("the engine failed while {doing}: {cause}")]
    Engine {
        /// What was asked of it.
        doing: &'static str,
        /// Its answer.
        #[source]
        cause: Cause,
    },

    /// The image cannot be had, or cannot run here.
    #[error("{0}")]
    Image(String),

    /// The engine cannot keep a sandbox apart in the way that its template asks for.
    #[error("the engine cannot isolate the sandbox as its template asks: {0}")]
    IsolationUnavailable(String),

    /// A template's seed, synced folder or set-up command failed.
    #[error("the template's set-up failed: {0}")]
    Setup(String),

    /// One of a template's set-up commands failed.
    #[error("the template's set-up failed: command {position} of `setup` {status}{}", if .output.is_empty() { String::new() } else { format!(": {}", .output) })]
    SetupCommand {
        /// Which one, counted from 1.
        position: usize,
        /// How it ended.
        status: String,
        /// The last of what it wrote. Logs and events leave this out.
        output: String,
    },

    /// An upgrade would drop files outside the workspace, and changed nothing.
    #[error("the upgrade would drop {count} file(s) outside the workspace: {paths:?}{}; move what you need into /workspace, or confirm with `--yes` (`drop_changes` in the API)", if *.count > .paths.len() as u64 { " and more" } else { "" })]
    WouldDropFiles {
        /// The first of them.
        paths: Vec<std::path::PathBuf>,
        /// How many there are.
        count: u64,
    },

    /// A discard or a delete ended the save.
    #[error("the save was cancelled, because the scope is being discarded or deleted")]
    SaveCancelled,

    /// The task of the hold with this label panicked.
    #[error("the task of the hold {0:?} panicked; its message is in the log")]
    TaskPanicked(String),

    /// The snapshot store failed.
    #[error(
        "the snapshot store failed while {doing}: {cause}; check its space, its permissions and `store_url`"
    )]
    Store {
        /// What was asked of it.
        doing: String,
        /// Its answer.
        #[source]
        cause: Cause,
    },

    /// Stored data is missing or damaged.
    #[error(
        "stored data is damaged: {0}; run `holdover verify`, then restore the store from a backup or roll back"
    )]
    Corrupt(String),

    /// The catalog failed.
    #[error("the catalog failed: {0}")]
    Catalog(#[source] Cause),

    /// This replica is out of touch with PostgreSQL, or another has taken the scope over.
    #[error(
        "this replica can no longer be sure that it owns the scope; check its connection to the PostgreSQL catalog, and try again; what it could not save is kept"
    )]
    OwnershipLost,

    /// The scope's last save failed, for this reason, so its latest snapshot is out of date.
    #[error(
        "the scope's latest snapshot lacks work that could not be saved ({0}); save it with a checkpoint or a release, or give a snapshot by its number"
    )]
    Unsaved(String),

    /// The scope has work that only a container on this other replica holds.
    #[error(
        "the scope has unsaved work on the replica {0:?}; use it there, wait until that is saved, or give it up with `holdover discard`"
    )]
    UnsavedElsewhere(String),

    /// The stored data was written by a later version of Holdover.
    #[error(
        "the {what} has format {found}, and this version reads only up to {known}; upgrade Holdover"
    )]
    NewerFormat {
        /// The catalog or the store.
        what: &'static str,
        /// Its format.
        found: i64,
        /// The newest that this version knows.
        known: i64,
    },

    /// Something did not answer in time.
    #[error("{doing} timed out after {}; check that Docker and the store are responsive", humantime::format_duration(*.after))]
    TimedOut {
        /// What was being done.
        doing: &'static str,
        /// How long it was given.
        after: Duration,
    },

    /// A stream that the caller supplied failed.
    #[error("reading the caller's data failed: {0}")]
    Source(#[source] Arc<std::io::Error>),

    /// Holdover is closing or has closed.
    #[error("Holdover is closing; try again once it has restarted")]
    Closed,

    /// Closing ran out of time before the sandbox was saved.
    #[error(
        "`shutdown_timeout` passed before the save; the files stay in the container, and the next start saves them"
    )]
    ShutdownTimedOut,

    /// Closing left these scopes unsaved. Their files are still in their containers.
    #[error("{0}")]
    NotAllSaved(Box<crate::model::CloseReport>),

    /// A fault in Holdover itself.
    #[error("internal error: {0}; please report it")]
    Internal(String),
}

/// The rest of the message of [`Error::ScopeBusy`].
fn busy(holder: Option<&Holder>) -> String {
    const HOLDS_SHOWN: usize = 5;
    let Some(Holder { who, since, state, holds, .. }) = holder else {
        return "; wait longer".into();
    };
    let since = since.map(|time| format!(" since {}", humantime::format_rfc3339_seconds(time)));
    let advice = match state {
        ScopeState::Leased => "; for work within that lease, such as a subagent's, take a `child` of it; otherwise wait longer".into(),
        ScopeState::Draining => format!(
            ", which is released and waits for its holds {:?}; wait longer, or have them finish when they are `wanted`",
            &holds[..holds.len().min(HOLDS_SHOWN)]
        ),
        ScopeState::Detached => "; wait longer".into(),
        state => format!(", and is {state}; wait longer"),
    };
    format!(" by {who}{}{advice}", since.unwrap_or_default())
}

/// What went wrong underneath an [`Error`], in words. It dereferences to that text, and its
/// [`source`](std::error::Error::source) is the original error of the database, the store, the
/// engine or the system, if there was one.
#[derive(Clone)]
pub struct Cause {
    text: String,
    source: Option<Arc<dyn StdError + Send + Sync>>,
}

impl Cause {
    pub(crate) fn new(text: String, source: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self { text, source: Some(source.into().into()) }
    }

    /// The same source, with other words around the text.
    pub(crate) fn reworded(self, words: impl FnOnce(&str) -> String) -> Self {
        Self { text: words(&self.text), ..self }
    }

    /// The error, described by its root cause.
    pub(crate) fn of(source: impl StdError + Send + Sync + 'static) -> Self {
        Self::new(root_cause(&source), source)
    }
}

impl<T: Into<String>> From<T> for Cause {
    fn from(text: T) -> Self {
        Self { text: text.into(), source: None }
    }
}

impl std::ops::Deref for Cause {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

/// Only the text, since the original may quote a whole request.
impl fmt::Debug for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(formatter)
    }
}

impl StdError for Cause {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

/// Why the sandbox's filesystem refused a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileErrorKind {
    /// There is no such path.
    NotFound,
    /// The sandbox's user may not do that.
    PermissionDenied,
    /// The path is taken, or the directory is not empty.
    AlreadyExists,
    /// A directory where a file is needed, or the reverse.
    WrongKind,
    /// The disk is full.
    NoSpace,
}

impl Error {
    /// The stable name of this kind of error, as the HTTP API gives it.
    pub fn code(&self) -> &'static str {
        match self {
            Self::Settings(_) => "invalid_settings",
            Self::InvalidScope(_) => "invalid_scope",
            Self::InvalidRequest(_) | Self::CannotNarrow(_) => "invalid_request",
            Self::UnknownTemplate(_) | Self::TemplateRemoved(_) => "unknown_template",
            Self::TemplateMismatch { .. } => "template_mismatch",
            Self::ScopeBusy(_) | Self::NoRoom => "scope_busy",
            Self::QueueFull => "queue_full",
            Self::LeaseEnded(_) => "lease_ended",
            Self::Exhausted(_) => "exhausted",
            Self::PathNotSaved(_) => "path_not_saved",
            Self::File { kind: FileErrorKind::NotFound, .. } => "file_not_found",
            Self::File { kind: FileErrorKind::PermissionDenied, .. } => "permission_denied",
            Self::File { kind: FileErrorKind::AlreadyExists, .. } => "file_exists",
            Self::File { kind: FileErrorKind::WrongKind, .. } => "wrong_file_kind",
            Self::File { kind: FileErrorKind::NoSpace, .. } => "no_space",
            Self::InvalidPattern(_) => "invalid_pattern",
            Self::EditMismatch(_) => "edit_mismatch",
            Self::PortClosed(_) => "port_closed",
            Self::PortFailed(_) => "port_failed",
            Self::ContainerUnusable(_) => "container_unusable",
            Self::ProcessNotFound(_) => "process_not_found",
            Self::ProcessExists(_) => "process_exists",
            Self::QuotaExceeded { .. } => "quota_exceeded",
            Self::PreviewNotFound => "preview_not_found",
            Self::KernelUnavailable(_) => "kernel_unavailable",
            Self::ServiceFailed(_) => "service_failed",
            Self::ScopeNotFound(_) => "scope_not_found",
            Self::ScopeExists(_) => "scope_exists",
            Self::SnapshotNotFound(_) => "snapshot_not_found",
            Self::OverLimit(_) => "snapshot_too_large",
            Self::SandboxLost { .. } => "sandbox_lost",
            Self::ConnectionLost(_) => "connection_lost",
            Self::Guest(_) => "guest_failed",
            Self::EngineUnavailable(_) => "engine_unavailable",
            Self::Engine { .. } => "engine_failed",
            Self::Image(_) => "image_unavailable",
            Self::IsolationUnavailable(_) => "isolation_unavailable",
            Self::Setup(_) | Self::SetupCommand { .. } => "setup_failed",
            Self::WouldDropFiles { .. } => "would_drop_files",
            Self::SaveCancelled => "save_cancelled",
            Self::TaskPanicked(_) => "task_panicked",
            Self::Store { .. } => "store_failed",
            Self::Corrupt(_) => "snapshot_corrupt",
            Self::Catalog(_) => "catalog_failed",
            Self::Unsaved(_) => "unsaved",
            Self::UnsavedElsewhere(_) => "unsaved_elsewhere",
            Self::OwnershipLost => "ownership_lost",
            Self::NewerFormat { .. } => "newer_format",
            Self::TimedOut { .. } => "timed_out",
            Self::Source(_) => "source_failed",
            Self::Closed => "closed",
            Self::ShutdownTimedOut => "shutdown_timed_out",
            Self::NotAllSaved(_) => "not_all_saved",
            Self::Internal(_) => "internal",
        }
    }

    /// Whether a file call failed because the path does not exist.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::File { kind: FileErrorKind::NotFound, .. })
    }

    /// The same without anything that a sandbox wrote, for logs and events.
    pub(crate) fn redacted(mut self) -> Self {
        if let Self::SetupCommand { output, .. } = &mut self {
            output.clear();
        }
        self
    }

    pub(crate) fn settings(cause: impl Into<Cause>) -> Self {
        Self::Settings(cause.into())
    }

    pub(crate) fn sandbox_removed(reason: impl Into<String>) -> Self {
        Self::SandboxLost { reason: reason.into(), removed: true }
    }

    pub(crate) fn unexpected_answer() -> Self {
        Self::Guest("it gave an answer that does not fit the call".into())
    }

    /// Recovers an error that was wrapped to pass through a `Read` or a `Write`.
    pub(crate) fn from_io(error: std::io::Error) -> Self {
        error.downcast().unwrap_or_else(|other| Self::Source(Arc::new(other)))
    }
}

/// The text with its control characters escaped, so that it stays text, and on one line.
pub(crate) fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        match character.is_control() {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// The start of a text that an engine or a guest has sent, fit for a message.
pub(crate) fn brief(text: &str) -> String {
    format!("{:.1024}", printable(text))
}

/// The message of an error's innermost source, which is usually the most specific.
pub(crate) fn root_cause(mut error: &(dyn StdError + 'static)) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    printable(error.to_string().trim())
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::ScopeBusy(holder) => Self::ScopeBusy(holder),
            Refusal::NoRoom => Self::NoRoom,
            Refusal::QueueFull => Self::QueueFull,
            Refusal::LeaseEnded(reason) => Self::LeaseEnded(reason),
            Refusal::TooManyHolds => Self::Exhausted(format!(
                "a lease may have {} holds and calls at once; let some finish",
                holdover_actors::machine::MAX_PERMITS
            )),
            Refusal::Closed => Self::Closed,
            Refusal::ShutdownTimedOut => Self::ShutdownTimedOut,
            Refusal::SaveCancelled => Self::SaveCancelled,
            Refusal::TimedOut(doing, after) => Self::TimedOut { doing, after },
            Refusal::Crashed => Self::Internal("the scope's actor crashed".into()),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let message = printable(&fault.message);
        let file = |kind| Self::File { kind, message: message.clone() };
        match fault.kind {
            FaultKind::Other => Self::Guest(message),
            // A caller that cancels its own call gets no answer, so the lease's end did this.
            FaultKind::Cancelled => Self::LeaseEnded(Ending::Forced),
            FaultKind::NotFound => file(FileErrorKind::NotFound),
            FaultKind::PermissionDenied => file(FileErrorKind::PermissionDenied),
            FaultKind::AlreadyExists => file(FileErrorKind::AlreadyExists),
            FaultKind::WrongKind => file(FileErrorKind::WrongKind),
            FaultKind::NoSpace => file(FileErrorKind::NoSpace),
            FaultKind::NotSaved => Self::PathNotSaved(message),
            FaultKind::Invalid => Self::InvalidRequest(message),
            FaultKind::Exhausted => Self::Exhausted(message),
            FaultKind::OverLimit => Self::OverLimit(message),
            FaultKind::PortClosed => {
                message.parse().map_or_else(|_| Self::unexpected_answer(), Self::PortClosed)
            }
            FaultKind::ConnectionBroke => Self::PortFailed(message),
            FaultKind::EditMismatch => Self::EditMismatch(message),
            FaultKind::NotOwned => Self::OwnershipLost,
            FaultKind::NoSuchProcess => Self::ProcessNotFound(message),
            FaultKind::ProcessExists => Self::ProcessExists(message),
        }
    }
}

impl Failure for Error {
    fn failure_kind(&self) -> FailureKind {
        match self {
            Self::SandboxLost { removed: true, .. } => FailureKind::Lost,
            Self::TemplateMismatch { .. }
            | Self::UnknownTemplate(_)
            | Self::TemplateRemoved(_)
            | Self::CannotNarrow(_) => FailureKind::Declined,
            _ => FailureKind::Other,
        }
    }
}
