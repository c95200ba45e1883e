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

mod agreement;
mod archive;
mod catalog;
mod channel;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod data_dir;
mod docker;
mod driver;
mod error;
mod events;
mod history;
mod holdover;
#[cfg(feature = "server")]
pub mod http;
mod image_cache;
mod instance;
mod lease;
mod life;
mod maintenance;
#[cfg(feature = "mcp")]
mod mcp;
mod metrics;
mod network;
mod records;
mod reserve;
mod runtime;
mod sandbox;
mod settings;
mod snapshot;
mod status;
mod tasks;
#[cfg(any(feature = "s3", feature = "tls"))]
mod tls;
#[cfg(feature = "actix-web")]
pub mod web;

pub use holdover_actors::{CallIds, Ending, InvalidScope, Isolation, Receipt, Scope};

pub use crate::docker::EngineInfo;
pub use crate::error::{Error, FileErrorKind, Result};
pub use crate::events::{Event, EventKind, Events, Work};
pub use crate::history::{Origin, Snapshot, SnapshotRef, Upgrade};
pub use crate::holdover::{Acquire, Builder, Holdover};
pub use crate::lease::{Hold, Lease, Release, Start};
pub use crate::life::CloseReport;
pub use crate::maintenance::{
    BackupReport, Damage, Garbage, GarbageKind, GcReport, MigrationReport, Skipped, VerifyReport,
};
pub use crate::network::{Allowed, Tunnel};
pub use crate::runtime::ByteStream;
pub use crate::sandbox::{
    Command, ExecEvent, Execution, ExitStatus, FileInfo, FileKind, FileReader, Found, Keyboard,
    Lifetime, Lines, Match, Output, Process, ProcessInfo, ProcessOutput, ProcessState, Sandbox,
    Search, Signaller, Stdin, Terminal, TerminalEvent, TerminalSize, WriteOptions,
};
pub use crate::settings::{
    Copied, Coverage, DEFAULT_TEMPLATE, ImageChange, Mount, Network, Secret, SeedScope, Settings,
    Template, Tenant,
};
pub use crate::snapshot::{Change, ChangeKind};
pub use crate::status::{Health, ScopeState, ScopeStatus};
pub use crate::tasks::Task;

#[cfg(all(doctest, feature = "actix-web"))]
#[doc = include_str!("../docs/embedding.md")]
struct EmbeddingExamplesCompile;
