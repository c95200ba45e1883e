//! Leases and holds.

use std::collections::BTreeMap;

use super::{answer, query, request};

request! {
    pub struct AcquireRequest {
        /// Any text of up to 256 bytes without control characters, other than `.` and `..`.
        #[schema(min_length = 1, max_length = 256, example = "user:alice")]
        pub scope: Option<String>,
        /// Instead of a scope: a running container that you manage. Only the operator may name one.
        pub container: Option<String>,
        /// The template of a new scope. A scope that has another is refused.
        pub template: Option<String>,
        /// How long to wait for the scope's turn. Starting the sandbox does not count.
        #[schema(maximum = 86_400_000)]
        pub wait_ms: Option<u64>,
        /// How long the lease may go unused before it is released.
        #[schema(minimum = 1, maximum = 86_400_000)]
        pub ttl_ms: Option<u64>,
        /// Variables for this lease's commands. They are never stored or logged.
        pub env: Option<BTreeMap<String, String>>,
        /// Names the lease in logs, and to callers who time out waiting for it.
        #[schema(min_length = 1, max_length = 256)]
        pub label: Option<String>,
        /// Narrows the template's allowlist until the lease and its holds are over, for services too.
        #[schema(max_items = 1024, example = json!(["*.example.com"]))]
        pub allow: Option<Vec<String>>,
        /// How long holds may outlast the release, if that is less than the template's `max_defer`.
        #[schema(maximum = 86_400_000)]
        pub max_defer_ms: Option<u64>,
        /// Headers that the proxy adds until the lease and its holds are over. They are never stored or logged.
        #[schema(max_items = 64)]
        pub credentials: Option<Vec<CredentialRequest>>,
        /// Save its files within seconds of each change. Each such save replaces the one before.
        pub autosave: Option<bool>,
    }

    pub struct AllowRequest {
        /// Without it, the template's list is all that counts.
        #[schema(max_items = 1024)]
        pub allow: Option<Vec<String>>,
    }

    /// Unlike a template's, it cannot name one of the server's variables.
    pub struct CredentialRequest {
        /// It must also be on the allowlist.
        #[schema(example = "https://api.example.com")]
        pub origin: String,
        #[schema(example = "Authorization")]
        pub header: String,
        pub value: String,
    }

    pub struct ChildRequest {
        /// Names the child in the receipt, should it be abandoned.
        #[schema(min_length = 1, max_length = 256, example = "reviewer")]
        pub label: String,
        /// Variables for its commands, which get none of the lease's. They are never stored or logged.
        pub env: Option<BTreeMap<String, String>>,
    }

    pub struct HoldRequest {
        /// Names the hold in the receipt, should it be abandoned.
        #[schema(min_length = 1, max_length = 256, example = "memory-flush")]
        pub label: String,
    }
}

query! {
    pub struct ReleaseQuery {
        /// Wait for the save, and answer with its receipt.
        #[serde(default)]
        pub wait: bool,
    }

    pub struct EndHoldQuery {
        /// Say that its writes were not all made, so that the receipt names it.
        #[serde(default)]
        pub unfinished: bool,
    }

    pub struct HoldQuery {
        /// Answer only once the hold is `wanted` or has `ended`. One that has ended is a 410.
        #[param(inline)]
        pub until: Option<HoldNews>,
        /// With `until`, answer after this long at the latest.
        #[param(maximum = 86_400_000)]
        pub wait_ms: Option<u64>,
    }
}

answer! {
    pub struct Lease {
        pub id: String,
        pub scope: String,
        /// `new`, `warm` or `restored`.
        pub start: String,
        /// The scope's latest snapshot, if it has one.
        pub snapshot: Option<u64>,
        /// How long it may go unused before it expires.
        pub ttl_ms: u64,
        /// Whether the sandbox has changes that an earlier release could not save.
        pub unsaved: bool,
        /// Whether it starts from the last snapshot because the replica with its container is out of touch.
        pub took_over: bool,
    }

    #[serde(rename_all = "snake_case")]
    pub enum HoldNews {
        Wanted,
        Ended,
    }

    pub struct HoldStatus {
        pub label: String,
        /// Whether a caller, another process or a shutdown waits for the scope.
        pub wanted: bool,
        /// How long it has until it is abandoned. There is no limit until the lease is released.
        pub remaining_ms: Option<u64>,
    }

    pub struct Id {
        pub id: String,
    }
}
