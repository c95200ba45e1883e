//! Recovers what other processes left, removes what nothing needs, and checks what is stored.
//!
//! Every pass reads the real state of the catalog, the store and the engine. Nothing is remembered
//! from one to the next.

mod backup;
mod engine;
mod janitor;
mod migrate;
mod retention;
mod scopes;
mod verify;

use std::sync::Arc;

use crate::agreement::Peers;
use crate::catalog::ScopeSummary;
use crate::instance::{Core, Instance};
use crate::{Error, Holdover, Result, Scope, records};
pub use backup::BackupReport;
pub(crate) use janitor::{keep_current, keep_tidy, recover_at_start, watch_for_stranded};
pub use migrate::MigrationReport;
pub(crate) use scopes::{collect_if_due, collect_scope};
pub use verify::{Damage, VerifyReport};

/// Something that collection removed, or would remove.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Garbage {
    /// What it is.
    pub kind: GarbageKind,
    /// The scope that it belongs to.
    pub scope: Option<Scope>,
    /// Its number, file name or Docker name.
    pub name: String,
    /// Its size in the store.
    pub bytes: u64,
}

/// The kinds of [`Garbage`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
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
            Self::ImageTag => "image_tag",
        }
    }

    fn named(self, scope: Option<&Scope>, name: impl ToString, bytes: u64) -> Garbage {
        Garbage { kind: self, scope: scope.cloned(), name: name.to_string(), bytes }
    }
}

/// Something that a pass could not look at or finish.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Skipped {
    /// The scope, or `None` for the engine and for deleted scopes.
    pub scope: Option<Scope>,
    /// Why.
    pub error: Error,
}

/// What a collection did, or would do.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct GcReport {
    /// What was removed.
    pub removed: Vec<Garbage>,
    /// What is left for the next time.
    pub skipped: Vec<Skipped>,
}

impl GcReport {
    fn add(&mut self, scope: Option<&Scope>, outcome: Result<Vec<Garbage>>) {
        match outcome {
            Ok(garbage) => self.removed.extend(garbage),
            Err(error) => self.skipped.push(Skipped { scope: scope.cloned(), error }),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Mode {
    DryRun,
    Remove,
}

impl Holdover {
    /// Removes old snapshots, packs that they alone needed, stray files, expired scopes, and stray
    /// containers, volumes and image tags. It runs by itself every `gc_interval`.
    pub async fn gc(&self) -> Result<GcReport> {
        self.collect(Mode::Remove).await
    }

    /// Lists what [`Self::gc`] would remove now, and changes nothing.
    pub async fn gc_dry_run(&self) -> Result<GcReport> {
        self.collect(Mode::DryRun).await
    }

    async fn collect(&self, mode: Mode) -> Result<GcReport> {
        self.check_open()?;
        let instance = self.instance.clone();
        let collect = async move {
            let unreconciled = records::reconcile_all(&instance.core).await?;
            let mut report = collect(&instance, mode, |_, _| true).await?;
            unreconciled.into_iter().for_each(|error| report.add(None, Err(error)));
            if mode == Mode::Remove {
                report.add(
                    None,
                    records::forget_old_deletions(&instance.core).await.map(|()| Vec::new()),
                );
            }
            Ok(report)
        };
        self.io().run(collect).await
    }
}

/// Collects on the engine, and in the scopes that `worth_a_look` picks.
async fn collect(
    instance: &Arc<Instance>,
    mode: Mode,
    worth_a_look: impl Fn(&Peers, &ScopeSummary) -> bool,
) -> Result<GcReport> {
    let mut report = GcReport::default();
    // First, so that it finds the same as a dry run, in which no snapshot has gone before it.
    let swept =
        engine::Sweep { core: &instance.core, mode, report: &mut report }.everything().await;
    report.add(None, swept.map(|()| Vec::new()));
    let mut pages = ScopePages::default();
    while let Some(page) = pages.next(&instance.core).await? {
        let peers = Peers::read(&instance.core).await?;
        for summary in page.iter().filter(|summary| worth_a_look(&peers, summary)) {
            report
                .add(Some(&summary.scope), scopes::collect(instance, &peers, summary, mode).await);
        }
    }
    report.add(None, scopes::erase_deleted(&instance.core, mode).await);
    if mode == Mode::Remove {
        report.add(None, forget_what_others_left(&instance.core).await.map(|()| Vec::new()));
    }
    Ok(report)
}

async fn forget_what_others_left(core: &Core) -> Result<()> {
    #[cfg(feature = "postgres")]
    if let Some(cluster) = &core.catalog.cluster {
        cluster.forget_old().await?;
        crate::agreement::forget_old_witnesses(core).await?;
    }
    for scope_id in core.store.cached_scope_ids().await {
        if core.catalog.standing(&scope_id).await?.is_none() {
            core.store.forget_cached(scope_id).await;
        }
    }
    Ok(())
}

/// Goes through every tenant's scopes, a page at a time.
#[derive(Default)]
struct ScopePages {
    tenants: Option<Vec<String>>,
    after: String,
}

impl ScopePages {
    async fn next(&mut self, core: &Core) -> Result<Option<Vec<ScopeSummary>>> {
        let tenants = match &mut self.tenants {
            Some(tenants) => tenants,
            unread => unread.insert(core.catalog.tenants().await?),
        };
        while let Some(tenant) = tenants.last() {
            let page = core.catalog.scopes(tenant, &self.after, 500).await?;
            self.after = page.last().map(|last| last.scope.name().to_owned()).unwrap_or_default();
            if !page.is_empty() {
                return Ok(Some(page));
            }
            tenants.pop();
        }
        Ok(None)
    }
}
