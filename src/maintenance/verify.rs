//! Reads everything that is stored, and checks it against its hashes.

use std::sync::Arc;

use holdover_actors::machine::Needs;

use super::{ScopePages, Skipped};
use crate::history::Pin;
use crate::instance::{Core, Instance};
use crate::snapshot::{self, Access, Index, Reached, Reader};
use crate::{Error, Holdover, Result, Scope, records};

/// What checking the stored data found.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct VerifyReport {
    /// How many scopes were checked.
    pub scopes: u64,
    /// How many snapshots were checked.
    pub snapshots: u64,
    /// The snapshots that cannot be restored.
    pub damaged: Vec<Damage>,
    /// Scopes whose latest snapshot was damaged, and that were saved afresh from their container.
    pub repaired: Vec<Scope>,
    /// Scopes that could not be checked or repaired.
    pub skipped: Vec<Skipped>,
}

/// A snapshot that cannot be restored.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Damage {
    /// Its scope.
    pub scope: Scope,
    /// Its number.
    pub snapshot: u64,
    /// The first thing found wrong with it.
    pub problem: String,
}

impl Holdover {
    /// Checks every block of every snapshot, of one scope or of all. It waits for no lease.
    ///
    /// If a scope's latest snapshot is damaged and it still has a container, it is saved afresh.
    pub async fn verify(&self, scope: Option<&Scope>) -> Result<VerifyReport> {
        self.check_open()?;
        let (instance, scope) = (self.instance.clone(), scope.cloned());
        let verify = async move {
            let mut report = VerifyReport::default();
            if let Some(scope) = scope {
                return report.check(&instance, &scope).await.map(|()| report);
            }
            let unreconciled = records::reconcile_all(&instance.core).await?;
            report
                .skipped
                .extend(unreconciled.into_iter().map(|error| Skipped { scope: None, error }));
            let mut pages = ScopePages::default();
            while let Some(page) = pages.next(&instance.core).await? {
                for summary in page {
                    match report.check(&instance, &summary.scope).await {
                        Ok(()) | Err(Error::ScopeNotFound(_)) => {}
                        Err(error) => {
                            report.skipped.push(Skipped { scope: Some(summary.scope), error })
                        }
                    }
                }
            }
            Ok(report)
        };
        self.io().run(verify).await
    }
}

impl VerifyReport {
    async fn check(&mut self, instance: &Instance, scope: &Scope) -> Result<()> {
        let pin = Pin::open(&instance.core, scope).await?;
        let head = pin.scope.head;
        let (has_container, checked) =
            (pin.scope.container.is_some(), problems(&instance.core, &pin).await);
        let scope_id = pin.scope.id.clone();
        pin.close().await;
        let checked = checked?;
        if checked.iter().any(|(_, problem)| problem.is_some()) {
            instance.core.catalog.distrust_packs(&scope_id).await?;
        }
        let head_is_damaged =
            checked.iter().any(|(number, problem)| Some(*number) == head && problem.is_some());
        self.scopes += 1;
        self.snapshots += checked.len() as u64;
        self.damaged.extend(checked.into_iter().filter_map(|(snapshot, problem)| {
            Some(Damage { scope: scope.clone(), snapshot, problem: problem? })
        }));

        if head_is_damaged && has_container {
            let save_afresh =
                async |mut owner: tokio::sync::OwnedMutexGuard<crate::driver::Owner>| {
                    owner.mend().await?;
                    owner.head_is_suspect().await
                };
            match instance
                .maintain(
                    scope,
                    Needs::SaveTried,
                    instance.core.settings.acquire_timeout,
                    save_afresh,
                )
                .await
            {
                Ok(is_suspect) => self.repaired.extend((!is_suspect).then(|| scope.clone())),
                Err(error) => self.skipped.push(Skipped { scope: Some(scope.clone()), error }),
            }
        }
        Ok(())
    }
}

/// Each snapshot's number, newest first, with what is wrong with it.
async fn problems(core: &Arc<Core>, pin: &Pin) -> Result<Vec<(u64, Option<String>)>> {
    let snapshots = pin.snapshots().await?;
    let space = core.store.space(&pin.scope.id).uncached();
    let index = Index::load(&space, core.catalog.packs(&pin.scope.id).await?).await?;
    let check = move |bridge: &_| {
        let (mut reader, mut reached) =
            (Reader::new(&space, &index, bridge, Access::Bulk), Reached::default());
        let check_one = |snapshot: &crate::catalog::SnapshotRecord| match snapshot::verify(
            &mut reader,
            &mut reached,
            snapshot.content.root,
        ) {
            Ok(()) => Ok((snapshot.number, None)),
            Err(Error::Corrupt(problem)) => Ok((snapshot.number, Some(problem))),
            Err(other) => Err(other),
        };
        snapshots.iter().map(check_one).collect()
    };
    core.io.blocking(check).await
}
