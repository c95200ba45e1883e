//! Docker sandboxes for AI-agent gateways that remember everything and lose nothing.
//!
//! A gateway acquires a user's sandbox for one call, answers, and releases it while transcript and
//! memory writes are still in flight. Holdover waits for those writes, saves only what changed, and
//! queues the next call behind the save.
//!
//! ```no_run
//! use holdover::{Holdover, Scope, Settings};
//!
//! # async fn summarise() -> String { String::new() }
//! # async fn example() -> holdover::Result<()> {
//! let holdover = Holdover::start(Settings::load()?).await?;
//! let lease = holdover.acquire(Scope::user("alice")).await?;
//! let output = lease.exec("pytest -q").await?;
//!
//! lease.spawn("memory-flush", async |hold| hold.write("MEMORY.md", summarise().await).await).await?;
//!
//! let release = lease.release(); // returns at once; dropping the lease does too
//! let receipt = release.await?; // only if you want to know
//! holdover.close().await?;
//! # Ok(()) }
//! ```
//!
//! Start at [`Holdover`]. A [`Lease`] and a [`Hold`] both give you the calls of a [`Sandbox`].
//!
//! # Features
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `actix-web` | The `web` module: a middleware and extractor for your own handlers. |
//! | `server` | The `http` module: the HTTP API, to mount or to serve. |
//! | `mcp` | The Model Context Protocol, at the API's `/mcp`. |
//! | `postgres` | A catalog in PostgreSQL, for several machines. |
//! | `s3` | Snapshots in S3. |
//! | `tls` | TLS to a Docker engine on another machine. |
//! | `cli` (default) | The `holdover` binary, and all of the above. |
//! | `testing` | `Holdover::fake` and the `testing` module, for tests without Docker. |

mod api;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod engine;
mod guest;
mod instance;

#[cfg(test)]
mod layers;
mod model;
mod network;
mod scope;
#[cfg(feature = "actix-web")]
mod server;
mod settings;
#[cfg(test)]
mod simulation;
mod store;
mod support;
#[cfg(feature = "actix-web")]
pub mod web;

pub use holdover_actors::{
    CallIds, Ending, Holder, InvalidScope, Isolation, Receipt, Scope, ScopeState,
};
/// The version whose registry [`Holdover::register_metrics`] takes.
pub use prometheus_client;

#[cfg(feature = "testing")]
pub use crate::api::fake as testing;
pub use crate::api::{
    Acquire, Builder, Child, Diff, Discard, ExecEvent, Execution, FileEvent, FileEventKind,
    FileReader, Found, Hold, Holdover, Keyboard, Lease, Lifetime, Lines, Match, Process,
    ProcessInfo, ProcessOutput, ProcessState, Release, RunningCell, Sandbox, Search, Signaller,
    Stdin, Task, Terminal, TerminalEvent, Upgrade, Watch, Watcher,
};
pub use crate::model::{
    Allowed, BackupReport, Cause, Cell, CellError, CellEvent, CellOutput, CellStatus, CloseReport,
    Command, CommandRecord, Damage, EngineInfo, Error, Event, EventKind, ExitStatus, FileDetails,
    FileErrorKind, FileInfo, FileKind, Garbage, GarbageKind, GcReport, Health, MigrationReport,
    MimeBundle, Origin, Output, Preview, Reloaded, Resources, Result, RunningProcess, ScopeStatus,
    Skipped, Snapshot, SnapshotRef, Start, TerminalSize, TurnRecord, Usage, VerifyReport, Work,
    WriteOptions,
};
pub use crate::network::Tunnel;
#[cfg(feature = "server")]
pub use crate::server::rest as http;
pub use crate::settings::{
    Copied, Coverage, Credential, DEFAULT_TEMPLATE, EngineKind, ImageChange, Kubernetes, Mount,
    Network, PodOptions, Secret, SeedScope, Settings, Template, Tenant, Toleration, VolumeClaim,
};
pub use crate::store::snapshot::{Change, ChangeKind};
pub use crate::support::events::Events;
pub use crate::support::runtime::ByteStream;

#[cfg(all(doctest, feature = "server"))]
#[doc = include_str!("../docs/embedding.md")]
struct EmbeddingExamplesCompile;
