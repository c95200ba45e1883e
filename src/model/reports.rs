//! What closing, collection, verification, backups and migration report.

use std::fmt;

use holdover_actors::Scope;
use serde::Serialize;

use crate::model::json::Owner;
use crate::model::{Error, Result};

/// The containers that [`Holdover::close`](crate::Holdover::close) left. The next start finds them.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct CloseReport {
    /// Scopes whose changes are only in their container, each with the reason.
    pub unsaved: Vec<(Scope, Error)>,
    /// Scopes that are saved, and whose container runs a service.
    pub serving: Vec<Scope>,
}

impl fmt::Display for CloseReport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 5;
        write!(
            formatter,
            "{} scope(s) could not be saved, and keep their containers",
            self.unsaved.len()
        )?;
        self.unsaved
            .iter()
            .take(SHOWN)
            .try_for_each(|(scope, error)| write!(formatter, "; {scope}: {error}"))
    }
}

/// Something that collection removed, or would remove.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Garbage {
    /// `snapshot`, `pack`, `stray_file`, `scope`, `container`, `volume`, `network` or `image_tag`.
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub kind: GarbageKind,
    /// The scope that it belongs to.
    #[serde(flatten, serialize_with = "Owner::one")]
    #[cfg_attr(feature = "server", schema(value_type = Owner))]
    pub scope: Option<Scope>,
    /// Its number, file name or Docker name.
    pub name: String,
    /// Its size in the store.
    pub bytes: u64,
}

/// The kinds of [`Garbage`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum GarbageKind {
    /// A snapshot that no rule of retention keeps.
    Snapshot,
    /// A pack that no kept snapshot needs, or whose needed part moves to a new one.
    Pack,
    /// A file in the store that the catalog does not know, such as a half-written pack.
    StrayFile,
    /// A scope that has gone unused for `expire_after`.
    Scope,
    /// A container of this store that holds no scope's files and is in no live pool.
    Container,
    /// A volume of a container that is gone, or of another version's guest.
    Volume,
    /// The network of a container that is gone.
    Network,
    /// Holdover's own tag on an image that no snapshot needs any more.
    ImageTag,
}

impl GarbageKind {
    /// Its name in the HTTP API and on the command line.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshot",
            Self::Pack => "pack",
            Self::StrayFile => "stray_file",
            Self::Scope => "scope",
            Self::Container => "container",
            Self::Volume => "volume",
            Self::Network => "network",
            Self::ImageTag => "image_tag",
        }
    }

    pub(crate) fn named(self, scope: Option<&Scope>, name: impl ToString, bytes: u64) -> Garbage {
        Garbage { kind: self, scope: scope.cloned(), name: name.to_string(), bytes }
    }
}

/// Something that a pass could not look at or finish.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Skipped {
    /// The scope, or `None` for the engine and for deleted scopes.
    #[serde(flatten, serialize_with = "Owner::one")]
    #[cfg_attr(feature = "server", schema(value_type = Owner))]
    pub scope: Option<Scope>,
    /// Why.
    #[serde(flatten)]
    #[cfg_attr(feature = "server", schema(value_type = super::json::Failure))]
    pub error: Error,
}

/// What a collection did, or would do.
#[derive(Debug, Clone, Default, Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct GcReport {
    /// What was removed.
    pub removed: Vec<Garbage>,
    /// What is left for the next time.
    pub skipped: Vec<Skipped>,
}

impl GcReport {
    pub(crate) fn add(&mut self, scope: Option<&Scope>, outcome: Result<Vec<Garbage>>) {
        match outcome {
            Ok(garbage) => self.removed.extend(garbage),
            Err(error) => self.skipped.push(Skipped { scope: scope.cloned(), error }),
        }
    }
}

/// What checking the stored data found.
#[derive(Debug, Clone, Default, Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct VerifyReport {
    /// How many scopes were checked.
    pub scopes: u64,
    /// How many snapshots were checked.
    pub snapshots: u64,
    /// The snapshots that cannot be restored.
    pub damaged: Vec<Damage>,
    /// Scopes whose latest snapshot was damaged, and that were saved afresh from their container.
    #[serde(serialize_with = "Owner::each")]
    #[cfg_attr(feature = "server", schema(value_type = Vec<Owner>))]
    pub repaired: Vec<Scope>,
    /// Scopes that could not be checked or repaired.
    pub skipped: Vec<Skipped>,
}

/// A snapshot that cannot be restored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Damage {
    /// Its scope.
    #[serde(flatten, serialize_with = "Owner::one")]
    #[cfg_attr(feature = "server", schema(value_type = Owner))]
    pub scope: Scope,
    /// Its number.
    pub snapshot: u64,
    /// The first thing found wrong with it.
    pub problem: String,
}

/// What [`Holdover::backup`](crate::Holdover::backup) did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct BackupReport {
    /// How many scopes were copied.
    pub scopes: u64,
    /// What their snapshots take.
    pub bytes: u64,
    /// Those that are not in the backup, each with the reason.
    pub skipped: Vec<Skipped>,
}

/// What [`Holdover::migrate_to`](crate::Holdover::migrate_to) did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct MigrationReport {
    /// How many scopes were copied.
    pub copied: u64,
    /// How many were there already.
    pub already_there: u64,
    /// Those that are not there, each with the reason.
    pub skipped: Vec<Skipped>,
}
