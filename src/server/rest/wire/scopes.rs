//! Scopes and their history.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{answer, query, request};
use crate::model::{Result, SnapshotRef};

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
        /// Leave a scope that is on that image already as it is, and answer with its latest snapshot.
        pub if_outdated: Option<bool>,
    }

    pub struct PreviewRequest {
        #[schema(minimum = 1, maximum = 65_535)]
        pub port: u16,
        /// How long the link works. The default is a day.
        #[schema(minimum = 1, maximum = 2_592_000_000u64)]
        pub ttl_ms: Option<u64>,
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

    pub struct CommandsQuery {
        /// Begin before the entry with this `id`.
        pub before: Option<u64>,
        /// The size of a page, which is 1000 by default.
        #[param(minimum = 1, maximum = 1000)]
        pub limit: Option<u64>,
    }

    pub struct DiffQuery {
        /// A number or a name. By default, the snapshot before `to`.
        pub from: Option<String>,
        /// A number or a name. By default, the latest.
        pub to: Option<String>,
        /// Only what is under this folder. Globs and the paths of a patch are relative to it.
        pub folder: Option<String>,
        /// Only the paths that match one of these globs. One with no `/` matches names.
        #[serde(default)]
        #[param(required = false)]
        pub include: Vec<String>,
        /// None of the paths that match one of these.
        #[serde(default)]
        #[param(required = false)]
        pub exclude: Vec<String>,
    }

    pub struct TemplateQuery {
        /// The template of a new scope.
        pub template: Option<String>,
    }
}

answer! {
    pub struct NewPreview {
        #[serde(flatten)]
        pub preview: crate::model::Preview,
        /// The link. It is not stored, so this is the only time that it is given.
        pub url: String,
    }

    pub struct Released {
        /// Whether there was a lease to release.
        pub released: bool,
    }

    pub struct SnapshotName {
        pub name: String,
        pub snapshot: u64,
    }
}
