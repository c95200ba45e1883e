use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{answer, query, request, timestamp};
use crate::model::{Result, ScopeStatus, SnapshotRef};
use crate::store::snapshot::ChangeKind;

/// A snapshot's number, its name, or `latest`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a snapshot's number or name")]
pub enum WhichSnapshot {
    Number(u64),
    Name(String),
}

impl Default for WhichSnapshot {
    fn default() -> Self {
        Self::Name(SnapshotRef::Latest.to_string())
    }
}

impl WhichSnapshot {
    pub fn parse(self) -> Result<SnapshotRef> {
        match self {
            Self::Number(number) => Ok(number.into()),
            Self::Name(name) => name.parse(),
        }
    }
}

request! {
    pub struct SnapshotRequest {
        pub snapshot: WhichSnapshot,
    }

    pub struct UpgradeRequest {
        /// Go ahead even if files outside the workspace are dropped.
        pub drop_changes: Option<bool>,
    }

    pub struct TemplateRequest {
        pub template: String,
    }

    pub struct ForkRequest {
        /// The name of the new scope.
        #[schema(min_length = 1, max_length = 256)]
        pub to: String,
        pub snapshot: Option<WhichSnapshot>,
    }
}

query! {
    pub struct ScopesQuery {
        /// Begin after this name. Pass the last one of a full page to get the next.
        #[serde(default)]
        pub after: String,
        /// The size of a page, which is 1000 by default.
        #[param(minimum = 1, maximum = 10_000)]
        pub limit: Option<usize>,
    }

    pub struct DiffQuery {
        /// A number or a name. By default, the snapshot before `to`.
        pub from: Option<String>,
        /// A number or a name. By default, the latest.
        pub to: Option<String>,
    }

    pub struct ImportQuery {
        /// The template of a new scope.
        pub template: Option<String>,
    }
}

answer! {
    pub struct Scope {
        pub scope: String,
        /// `starting`, `leased`, `draining`, `stopping`, `snapshotting`, `idle`, `unsaved`,
        /// `maintaining`, `shutting_down`, `detached` or `gone`.
        pub state: String,
        pub template: Option<String>,
        /// The name of its container.
        pub container: Option<String>,
        pub snapshot: Option<u64>,
        /// The labels of its holds.
        pub holds: Vec<String>,
        /// How many callers are in its queue.
        pub waiting: usize,
        pub stored_bytes: u64,
        #[schema(format = DateTime)]
        pub used_at: Option<String>,
        /// Why its last save failed, until one works.
        pub save_error: Option<String>,
    }

    pub struct Released {
        /// Whether there was a lease to release.
        pub released: bool,
    }

    pub struct Snapshot {
        pub snapshot: u64,
        #[schema(format = DateTime)]
        pub created_at: String,
        /// `turn`, `checkpoint`, `rollback`, `fork`, `seed`, `import`, `upgrade` or `rescue`.
        pub origin: String,
        pub names: Vec<String>,
        pub image: Option<String>,
        pub files: u64,
        pub bytes: u64,
        pub changed_files: u64,
        pub bytes_written: u64,
    }

    pub struct SnapshotName {
        pub name: String,
        pub snapshot: u64,
    }

    pub struct Change {
        pub path: String,
        /// `added`, `modified` or `removed`.
        pub change: String,
        pub directory: bool,
    }
}

impl From<ScopeStatus> for Scope {
    fn from(
        ScopeStatus {
            scope,
            state,
            template,
            container,
            snapshot,
            holds,
            waiting,
            stored_bytes,
            used_at,
            save_error,
        }: ScopeStatus,
    ) -> Self {
        Self {
            scope: scope.to_string(),
            state: state.to_string(),
            template,
            container,
            snapshot,
            holds,
            waiting,
            stored_bytes,
            used_at: used_at.map(timestamp),
            save_error,
        }
    }
}

impl From<crate::model::Snapshot> for Snapshot {
    fn from(
        crate::model::Snapshot {
            number,
            created_at,
            origin,
            names,
            image,
            files,
            bytes,
            changed_files,
            bytes_written,
        }: crate::model::Snapshot,
    ) -> Self {
        Self {
            snapshot: number,
            created_at: timestamp(created_at),
            origin: origin.as_str().into(),
            names,
            image,
            files,
            bytes,
            changed_files,
            bytes_written,
        }
    }
}

impl From<crate::store::snapshot::Change> for Change {
    fn from(change: crate::store::snapshot::Change) -> Self {
        let kind = match change.kind {
            ChangeKind::Added => "added",
            ChangeKind::Modified => "modified",
            ChangeKind::Removed => "removed",
        };
        Self {
            path: change.path.to_string_lossy().into_owned(),
            change: kind.into(),
            directory: change.is_directory,
        }
    }
}
