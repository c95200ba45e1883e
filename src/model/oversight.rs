//! What an operator can see: turns, commands, processes, usage, previews and reloads.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::json;

macro_rules! records {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
        #[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
        #[non_exhaustive]
        $item
    )*};
}

records! {
    /// Where one turn's time went. A phase that it has not reached is 0, and its present one grows.
    pub struct TurnRecord {
        /// Its lease's label.
        pub label: Option<String>,
        /// When the lease was asked for.
        #[serde(with = "json")]
        #[cfg_attr(feature = "server", schema(value_type = String, format = DateTime))]
        pub at: SystemTime,
        /// Microseconds in the scope's queue.
        pub wait_us: u64,
        /// Microseconds to get the sandbox ready.
        pub start_us: u64,
        /// Microseconds until the release. While it drains, this includes that.
        pub lease_us: u64,
        /// Microseconds for which its holds kept the sandbox after that.
        pub drain_us: u64,
        /// Microseconds to stop its processes and save.
        pub save_us: u64,
        /// Whether it is over.
        pub ended: bool,
        /// The snapshot in its receipt.
        pub snapshot: Option<u64>,
        /// The code of the error that it ended with.
        pub error: Option<String>,
    }

    /// One entry of a scope's audit trail.
    pub struct CommandRecord {
        /// It grows with time. Pass it as `before` for the entries before this one.
        pub id: u64,
        /// When it began.
        #[serde(with = "json")]
        #[cfg_attr(feature = "server", schema(value_type = String, format = DateTime))]
        pub at: SystemTime,
        /// Its lease's label.
        pub label: Option<String>,
        /// `command`, `process` or `cell`.
        pub kind: String,
        /// The first 4 KiB of its text. Its variables, input and output are not recorded.
        pub command: String,
        /// Who ran it, if not the template's user.
        pub user: Option<String>,
        /// How long it took.
        pub duration_ms: Option<u64>,
        /// The status that it exited with.
        pub exit_code: Option<i32>,
        /// How it ended, in words. There is none while it runs, or if Holdover died meanwhile.
        pub result: Option<String>,
    }

    /// A process in a sandbox.
    pub struct RunningProcess {
        /// Its id there.
        pub pid: u32,
        /// Its parent's.
        pub parent: u32,
        /// Its user's.
        pub uid: u32,
        /// As `ps` has it: `R` runs, `S` sleeps, `D` waits for a disk, and `T` is stopped.
        pub state: String,
        /// How long ago it began.
        pub elapsed_ms: u64,
        /// The processor time that it has used.
        pub cpu_ms: u64,
        /// Its resident memory.
        pub memory_bytes: u64,
        /// The start of its arguments, or of its shell text.
        pub command: String,
        /// The background process or service that it belongs to.
        pub name: Option<String>,
    }

    /// What a sandbox uses. What its runtime does not count is 0.
    pub struct Resources {
        /// How many processors it can run on.
        pub cpus: u32,
        /// Its processor time since its container started.
        pub cpu_ms: u64,
        /// Its memory, with `cache_bytes`.
        pub memory_bytes: u64,
        /// The memory that holds files, which the kernel can take back.
        pub cache_bytes: u64,
        /// The disk space of its own files.
        pub disk_bytes: u64,
    }

    /// What one tenant has, and may have.
    pub struct Usage {
        /// The tenant.
        pub tenant: String,
        /// Its scopes.
        pub scopes: u64,
        /// What their snapshots take in the store.
        pub stored_bytes: u64,
        /// Its containers that are in use, on all replicas.
        pub sandboxes: u64,
        /// Its quota of scopes.
        pub max_scopes: Option<u64>,
        /// Its quota of bytes.
        pub max_stored_bytes: Option<u64>,
    }

    /// A link to a port in a sandbox, which needs no token.
    pub struct Preview {
        /// What revokes it. This does not give the link away.
        pub id: String,
        /// The port.
        pub port: u16,
        /// When it stops working.
        #[serde(with = "json")]
        #[cfg_attr(feature = "server", schema(value_type = String, format = DateTime))]
        pub expires_at: SystemTime,
    }

    /// What a reload did.
    pub struct Reloaded {
        /// The keys that differ, and that keep their old values until a restart.
        pub needs_restart: Vec<String>,
    }
}
