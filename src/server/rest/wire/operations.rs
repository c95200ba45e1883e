//! Events, health and maintenance.

use super::{answer, query, request};

query! {
    pub struct EventsQuery {
        /// Only this scope's events.
        pub scope: Option<String>,
        /// Also the progress of long pulls, saves and restores.
        #[serde(default)]
        pub progress: bool,
    }
}

request! {
    pub struct GcRequest {
        /// List what would be removed, and change nothing.
        pub dry_run: Option<bool>,
    }

    pub struct VerifyRequest {
        /// One of the caller's scopes. Without it, every tenant's, which only the operator may ask.
        pub scope: Option<String>,
    }
}

answer! {
    /// Each part is `ok`, or the code of its error.
    pub struct Health {
        /// `ok`, `failing` or `closing`.
        pub status: String,
        pub engine: String,
        pub store: String,
        pub catalog: String,
    }

    pub struct Diagnosis {
        pub version: String,
        pub checks: Vec<Check>,
    }

    pub struct Check {
        pub name: String,
        pub ok: bool,
        pub detail: String,
    }
}
