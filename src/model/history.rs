//! A scope's snapshots, and the ways to name one.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use serde::de::value::{self, StrDeserializer};
use serde::{Deserialize, Serialize};

use crate::model::{Error, Result, json};

/// A durable, numbered state of a scope's files.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Snapshot {
    /// Its number, which grows within the scope.
    #[serde(rename = "snapshot")]
    pub number: u64,
    /// When it was made.
    #[serde(with = "json")]
    #[cfg_attr(feature = "server", schema(value_type = String, format = DateTime))]
    pub created_at: SystemTime,
    /// The label of the lease that made it.
    pub label: Option<String>,
    /// What made it: `turn`, `checkpoint`, `autosave`, `rollback`, `fork`, `seed`, `import`, `upgrade` or `rescue`.
    #[cfg_attr(feature = "server", schema(value_type = String))]
    pub origin: Origin,
    /// Its names. A named snapshot is never collected.
    pub names: Vec<String>,
    /// The name of the image that it was taken on.
    pub image: Option<String>,
    /// How many files it holds.
    pub files: u64,
    /// The size of their content.
    pub bytes: u64,
    /// How many files differ from the snapshot before.
    pub changed_files: u64,
    /// How many bytes it added to the store.
    pub bytes_written: u64,
}

/// What made a snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Origin {
    /// A release, a recovery, or a service's periodic save.
    Turn,
    /// A checkpoint in mid-lease.
    Checkpoint,
    /// A lease's own save of what had changed. It is kept only while it is the latest, or is named.
    Autosave,
    /// A rollback.
    Rollback,
    /// A fork of another scope.
    Fork,
    /// The template's `seed_scope`.
    Seed,
    /// An imported tar.
    Import,
    /// A move to the template's image.
    Upgrade,
    /// Work that was unsaved at a takeover by another replica, or at a power cut. It was never the
    /// scope's current state, and `latest` passes over it.
    Rescue,
}

impl Origin {
    /// Its name in the catalog and the HTTP API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Turn => "turn",
            Self::Checkpoint => "checkpoint",
            Self::Autosave => "autosave",
            Self::Rollback => "rollback",
            Self::Fork => "fork",
            Self::Seed => "seed",
            Self::Import => "import",
            Self::Upgrade => "upgrade",
            Self::Rescue => "rescue",
        }
    }

    pub(crate) fn parse(name: &str) -> Option<Self> {
        Self::deserialize(StrDeserializer::<value::Error>::new(name)).ok()
    }
}

/// Picks one of a scope's snapshots. It parses from `latest`, a number or a name.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum SnapshotRef {
    /// The current one.
    #[default]
    Latest,
    /// The one with this number.
    Number(u64),
    /// The one with this name.
    Name(String),
}

impl From<u64> for SnapshotRef {
    fn from(number: u64) -> Self {
        Self::Number(number)
    }
}

impl FromStr for SnapshotRef {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.parse() {
            Ok(number) => Ok(Self::Number(number)),
            Err(_) if text == "latest" => Ok(Self::Latest),
            Err(_) => check_name(text).map(|()| Self::Name(text.to_owned())),
        }
    }
}

impl fmt::Display for SnapshotRef {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => formatter.write_str("latest"),
            Self::Number(number) => number.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_reserved = matches!(name, "latest" | "." | "..")
        || name.trim_start_matches(['+', '-']).bytes().all(|byte| byte.is_ascii_digit());
    if is_reserved || name.len() > 128 || name.contains(char::is_control) {
        return Err(Error::InvalidRequest("a snapshot's name has 1 to 128 bytes and no control characters, and is neither a number nor `latest`".into()));
    }
    Ok(())
}
