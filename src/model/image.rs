//! Images, as snapshots and container records remember them. These types are a stored format.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

/// Names one exact image, and says how to get it again. Stored with each snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageRef {
    /// The engine's own id for it.
    pub id: String,
    /// The name that it was asked for by.
    pub name: String,
    /// `repository@sha256:…`, if it came from a registry.
    pub digest: Option<String>,
    /// A hash of its layers, its architecture, and its user, variables and volumes. Unlike the id, it
    /// is the same on every engine and after a cached build. Format 1 did not record it, and Kubernetes
    /// does not show it.
    pub content: Option<String>,
}

impl ImageRef {
    /// Whether a snapshot that was taken on one fits the other.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let same = |ours: &Option<String>, theirs: &Option<String>| {
            Some(ours.as_ref()? == theirs.as_ref()?)
        };
        self.id == other.id
            || same(&self.content, &other.content).or(same(&self.digest, &other.digest))
                == Some(true)
    }
}

/// An image that the engine has. Stored with each container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub reference: ImageRef,
    pub user: String,
    pub env: Vec<(String, String)>,
    pub volumes: Vec<String>,
}

/// Names this build's guest.
pub fn guest_hash() -> &'static str {
    static HASH: LazyLock<String> =
        LazyLock::new(|| blake3::hash(holdover_guest::PROGRAM).to_hex()[..16].to_owned());
    &HASH
}
