//! Templates: the settings of one kind of sandbox.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use holdover_actors::machine::Timers;
use holdover_guest::protocol::{GUEST_DIR, Limits, WORKSPACE, capability_number};
use serde::{Deserialize, Serialize};

use super::{Credential, EngineKind, LONGEST, PodOptions, Secret, is_name, require, units};
use crate::model::{Allowed, Error, Image, Result, SnapshotRef, is_valid_variable};

/// Named settings for a sandbox. A scope remembers which template it was made with.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Template {
    /// The image. Without one, `debian:stable-slim`, or a starter image where its registry
    /// cannot be reached.
    pub image: Option<String>,
    /// Who runs commands and file calls: a name, `uid` or `uid:gid`. Without one, the image's user.
    pub user: Option<String>,
    /// The program that runs shell text.
    pub shell: String,
    /// Added to every command's environment.
    #[serde(default)]
    pub env: BTreeMap<String, Secret>,
    /// The memory limit, in bytes.
    #[serde(deserialize_with = "units::size")]
    pub memory: u64,
    /// The share of processors.
    pub cpus: Option<f64>,
    /// The most processes and threads.
    pub pids: u32,
    /// A sandbox that goes on growing past this many bytes has its processes killed. 0 is no limit.
    #[serde(deserialize_with = "units::size")]
    pub disk: u64,
    /// What the sandbox can reach.
    pub network: Network,
    /// What it can reach when `network` is `allowlist`.
    #[serde(deserialize_with = "units::allowlist")]
    pub allow: Vec<Allowed>,
    /// Headers that the proxy adds to requests for some of those.
    pub credentials: Vec<Credential>,
    /// Whether each command is recorded, with its time, its lease's label and its result.
    pub audit: bool,
    /// The container runtime, such as `runsc`. With Kubernetes, the runtime class.
    pub runtime: Option<String>,
    /// Whether setuid programs, such as `sudo`, can gain root inside the sandbox.
    pub sudo: bool,
    /// Linux capabilities that commands get besides the default ones, such as `NET_RAW`.
    pub capabilities: Vec<String>,
    /// How long holds may outlast a release. Zero turns deferral off.
    #[serde(deserialize_with = "units::duration")]
    pub max_defer: Duration,
    /// How long a container stays warm. Zero removes it after each snapshot.
    #[serde(deserialize_with = "units::duration")]
    pub idle_timeout: Duration,
    /// How long a container is kept, stopped, once it is no longer warm. Without it, 24 hours for
    /// `holdover serve` and otherwise not at all.
    #[serde(default, deserialize_with = "units::some_duration")]
    pub park_timeout: Option<Duration>,
    /// A lease that goes unused for this long is released.
    #[serde(deserialize_with = "units::duration")]
    pub lease_ttl: Duration,
    /// The time limit of a command that does not set its own.
    #[serde(deserialize_with = "units::duration")]
    pub exec_timeout: Duration,
    /// How many bytes of each of a buffered command's two outputs are kept.
    #[serde(deserialize_with = "units::size")]
    pub max_output: u64,
    /// How long a sandbox that runs a service stays up without a lease.
    #[serde(deserialize_with = "units::duration")]
    pub service_timeout: Duration,
    /// How often what a service writes is saved between leases.
    #[serde(deserialize_with = "units::duration")]
    pub service_save_interval: Duration,
    /// How long a process has between SIGTERM and SIGKILL.
    #[serde(deserialize_with = "units::duration")]
    pub service_grace: Duration,
    /// What a snapshot covers.
    pub snapshot: Coverage,
    /// Absolute paths that no snapshot covers.
    pub exclude: Vec<String>,
    /// Whether to walk all of the image at every save, even where it could be skipped.
    pub full_scan: bool,
    /// The most bytes of content in a snapshot.
    #[serde(deserialize_with = "units::size")]
    pub max_snapshot_bytes: u64,
    /// The most files, directories and links in a snapshot.
    pub max_snapshot_entries: u64,
    /// The deepest nesting of directories in a snapshot.
    pub max_snapshot_depth: u32,
    /// How many of a scope's latest snapshots are kept. Named ones are kept besides.
    pub keep_snapshots: u32,
    /// Snapshots that are at most this much older than the latest are kept too.
    #[serde(deserialize_with = "units::duration")]
    pub keep_within: Duration,
    /// So is the last snapshot of each of this many latest days that have one.
    pub keep_daily: u32,
    /// A scope that goes unused for this long is deleted. Zero is never.
    #[serde(deserialize_with = "units::duration")]
    pub expire_after: Duration,
    /// What a scope does when the template's image is no longer the one that it was saved on.
    pub on_image_change: ImageChange,
    /// How many containers are kept ready. Without it, 1 for `holdover serve` and otherwise 0.
    pub pool: Option<usize>,
    /// The snapshot that a new scope starts from.
    pub seed_scope: Option<SeedScope>,
    /// Host files and folders that are copied into a new scope.
    pub seed: Vec<Copied>,
    /// Shell commands that run once in a new scope, and again after it moves to another image.
    pub setup: Vec<String>,
    /// Host folders that the sandbox gets an exact copy of at every acquire.
    pub sync: Vec<Copied>,
    /// Bind mounts, which are never snapshotted.
    pub mounts: Vec<Mount>,
    /// With Kubernetes: what its pods have besides.
    #[serde(default)]
    pub pod: PodOptions,
}

/// What a sandbox can reach.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Network {
    /// Nothing.
    None,
    /// What `allow` names, through a proxy. The container still has no network interface.
    Allowlist,
    /// Whatever the engine's host can, but no other sandbox.
    Open,
}

/// What a snapshot covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Coverage {
    /// The workspace, and every difference from the image.
    Filesystem,
    /// Only `/workspace`.
    Workspace,
}

/// What a scope does when its template's image has changed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ImageChange {
    /// It stays on the image that it was saved on.
    Stay,
    /// It moves, keeping its workspace and dropping its changes outside it.
    Move,
}

/// A snapshot of another scope in the same tenant.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SeedScope {
    /// The scope's name.
    pub scope: String,
    /// The snapshot's number or name. Without it, the latest.
    pub snapshot: Option<String>,
}

impl SeedScope {
    pub(crate) fn wanted(&self) -> Result<SnapshotRef> {
        self.snapshot.as_deref().map_or(Ok(SnapshotRef::Latest), str::parse)
    }
}

/// A file or folder of Holdover's host, and its place in the sandbox.
#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Copied {
    /// The path on the host.
    pub from: PathBuf,
    /// The absolute path in the sandbox.
    pub to: String,
}

/// A file or folder of the engine's host, mounted in the sandbox.
#[derive(Debug, Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    /// The path on the engine's host.
    pub from: PathBuf,
    /// The absolute path in the sandbox.
    pub to: String,
    /// Whether the sandbox may change it.
    #[serde(default)]
    pub writable: bool,
}

/// The deepest tree that the guest's and the host's stacks are sized for.
const DEEPEST: u32 = 1024;

impl Template {
    pub(crate) fn timers(&self) -> Timers {
        Timers {
            max_defer: self.max_defer,
            lease_ttl: self.lease_ttl,
            idle_timeout: self.idle_timeout,
            service_timeout: self.service_timeout,
            service_save_interval: self.service_save_interval,
        }
    }

    pub(crate) fn limits(&self) -> Limits {
        Limits {
            bytes: self.max_snapshot_bytes,
            entries: self.max_snapshot_entries,
            depth: self.max_snapshot_depth,
        }
    }

    /// The size of `/dev/shm`, which outlives the processes that filled it. Some memory is kept from
    /// it, for the guest and for the command that clears it.
    pub(crate) fn shared_memory(&self) -> u64 {
        self.memory - (self.memory / 2).min(32 << 20)
    }

    /// The image's volumes, except those that the workspace or a mount replaces.
    pub(crate) fn saved_volumes(&self, image: &Image) -> Vec<String> {
        let taken = |path: &Path| {
            path == Path::new(WORKSPACE)
                || self.mounts.iter().any(|mount| path == Path::new(&mount.to))
                || self.pod.volume_claims.iter().any(|claim| path == Path::new(&claim.to))
        };
        image.volumes.iter().filter(|path| !taken(Path::new(path))).cloned().collect()
    }

    /// Changes whenever a container made with these settings would differ.
    pub(crate) fn fingerprint(&self) -> String {
        let identity = (&self.image, &self.user, &self.runtime, self.network, &self.mounts);
        let limits = (self.memory, self.cpus, self.pids, self.snapshot, &self.exclude);
        let privileges = (self.sudo, &self.capabilities);
        let all =
            format!("{:?}", (identity, limits, privileges, &self.pod, crate::model::guest_hash()));
        blake3::hash(all.as_bytes()).to_hex()[..32].to_owned()
    }

    /// Changes whenever its guest would be told something else. That is said once, when it connects.
    pub(crate) fn guest_terms(&self) -> blake3::Hash {
        let env = Vec::from_iter(self.env.iter().map(|(name, value)| (name, value.expose())));
        let direct = crate::model::allowlist::own_loopback(&self.allow);
        blake3::hash(
            format!("{:?}", (env, direct, &self.shell, self.limits(), self.disk)).as_bytes(),
        )
    }

    /// `table` is where the template stands in a settings file.
    pub(super) fn validate(&self, table: &str, engine: EngineKind) -> Result<()> {
        let is_word = |text: &String| {
            !text.is_empty() && !text.contains(|c: char| c.is_whitespace() || c.is_control())
        };
        let names = [("image", &self.image), ("user", &self.user), ("runtime", &self.runtime)];
        for (key, value) in names {
            require! {
                "{table}.{key}": value.as_ref().is_none_or(is_word)
                    => "must be a name with no spaces; leave it out for the default";
            }
        }
        for (name, value) in &self.env {
            require! {
                "{table}.env": is_valid_variable(name, value.expose())
                    => "cannot set the variable {name:?}";
            }
        }
        for credential in &self.credentials {
            let problem = credential.check_form().err().unwrap_or_default();
            require! {
                "{table}.credentials": problem.is_empty() => "{problem}";
                "{table}.credentials": self.network == Network::Allowlist
                    => "needs `network = \"allowlist\"`; a template with another takes `credentials = []`";
            }
        }
        for name in &self.capabilities {
            require! {
                "{table}.capabilities": capability_number(name).is_some()
                    => "names {name:?}, which is no Linux capability; write one as \"NET_RAW\"";
            }
        }
        require! {
            "{table}.shell": is_word(&self.shell) => "must be one program, such as /bin/bash";
            "{table}.memory": (16 << 20..=1 << 60).contains(&self.memory)
                => "must be at least 16MiB; write a size such as \"2GiB\"";
            "{table}.cpus": self.cpus.is_none_or(|cpus| (0.01..=4096.0).contains(&cpus))
                => "must be between 0.01 and 4096";
            "{table}.allow": self.allow.is_empty() || self.network != Network::Open
                => "limits nothing while `network` is \"open\"; set `network = \"allowlist\"`, or `allow = []`";
            "{table}.pids": self.pids >= 16 => "must be at least 16";
            "{table}.disk": self.disk == 0 || self.disk >= 1 << 20 => "must be 0 or at least 1MiB";
            "{table}.max_snapshot_depth": (1..=DEEPEST).contains(&self.max_snapshot_depth)
                => "must be between 1 and {DEEPEST}";
            "{table}.max_snapshot_entries": (1..=1 << 31).contains(&self.max_snapshot_entries)
                => "must be between 1 and 2147483648";
            "{table}.max_snapshot_bytes": self.max_snapshot_bytes > 0 => "must be more than 0";
            "{table}.keep_snapshots": self.keep_snapshots >= 1 => "must be at least 1";
            "{table}.pool": self.pool.is_none_or(|pool| pool <= 256) => "must be at most 256";
            "{table}.service_grace": self.service_grace <= Duration::from_secs(600)
                => "must be at most 10m";
            "{table}.seed_scope": self.seed_scope.iter().all(|seed| is_name(&seed.scope))
                => "must name a scope";
        }
        let never_zero = [
            ("lease_ttl", self.lease_ttl),
            ("exec_timeout", self.exec_timeout),
            ("service_save_interval", self.service_save_interval),
        ];
        let others = [
            ("max_defer", self.max_defer),
            ("idle_timeout", self.idle_timeout),
            ("park_timeout", self.park_timeout.unwrap_or_default()),
            ("service_timeout", self.service_timeout),
            ("keep_within", self.keep_within),
            ("expire_after", self.expire_after),
        ];
        for (key, time) in never_zero {
            require! { "{table}.{key}": !time.is_zero() => "must be more than 0"; }
        }
        for (key, time) in never_zero.into_iter().chain(others) {
            require! { "{table}.{key}": time <= LONGEST => "must be at most 10 years"; }
        }
        let paths = (self.exclude.iter().map(|path| ("exclude", path)))
            .chain(self.mounts.iter().map(|mount| ("mounts", &mount.to)))
            .chain(self.pod.volume_claims.iter().map(|claim| ("pod.volume_claims", &claim.to)))
            .chain(self.sync.iter().map(|copied| ("sync", &copied.to)))
            .chain(self.seed.iter().map(|copied| ("seed", &copied.to)));
        for (key, path) in paths {
            let is_plain = path.starts_with('/')
                && !path.contains(['\0', '*'])
                && Path::new(path).components().all(|part| part != Component::ParentDir);
            let takes_everything = key != "seed" && Path::new(WORKSPACE).starts_with(path);
            require! {
                "{table}.{key}": is_plain
                    => "needs absolute paths with no `..` or `*`, which {path:?} is not";
                "{table}.{key}": !takes_everything && !Path::new(path).starts_with(GUEST_DIR)
                    => "cannot take all of {path:?}; name a folder under /workspace or beside it";
            }
        }
        self.validate_engine(table, engine)
    }
}
