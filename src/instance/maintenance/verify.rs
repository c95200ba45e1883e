//! Reads everything that is stored, and checks it against its hashes.

use std::collections::HashSet;
use std::sync::Arc;

use holdover_actors::Scope;
use holdover_actors::machine::Needs;
use tracing::Instrument;

use super::AllScopes;
use crate::instance::Instance;
use crate::model::{Damage, Error, Result, Skipped, VerifyReport};
use crate::scope::pinned::Pin;
use crate::scope::{Core, forks, reconcile};
use crate::store::catalog::{SnapshotRecord, Source};
use crate::store::snapshot::{self, Access, Reached, Reader};

/// The snapshots that forks rest on, and that this run has read in full.
type Sound = HashSet<Source>;

pub async fn verify(instance: Arc<Instance>, scope: Option<Scope>) -> Result<VerifyReport> {
    let (mut report, sound) = (VerifyReport::default(), &mut Sound::new());
    if let Some(scope) = scope {
        return report.check(&instance, &scope, sound).await.map(|()| report);
    }
    report.skipped = reconcile::reconcile_all(&instance.core).await?;
    let mut all = AllScopes::default();
    while let Some(summary) = all.next(&instance.core).await? {
        match report.check(&instance, &summary.scope, sound).await {
            Ok(()) | Err(Error::ScopeNotFound(_)) => {}
            Err(error) => report.skipped.push(Skipped { scope: Some(summary.scope), error }),
        }
    }
    Ok(report)
}

impl VerifyReport {
    async fn check(&mut self, instance: &Instance, scope: &Scope, sound: &mut Sound) -> Result<()> {
        let pin = Pin::open(&instance.core, scope).instrument(scope.span()).await?;
        let head = pin.scope.head;
        let (has_container, checked) = (
            pin.scope.container.is_some(),
            problems(&instance.core, &pin, sound).instrument(scope.span()).await,
        );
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
            let wait = instance.core.settings.get().acquire_timeout;
            match instance
                .maintain(scope, Needs::SaveTried, wait, async |mut owner| owner.mend().await)
                .await
            {
                Ok(is_sound) => self.repaired.extend(is_sound.then(|| scope.clone())),
                Err(error) => self.skipped.push(Skipped { scope: Some(scope.clone()), error }),
            }
        }
        Ok(())
    }
}

/// Each snapshot's number, newest first, with what is wrong with it.
async fn problems(
    core: &Arc<Core>,
    pin: &Pin,
    sound: &mut Sound,
) -> Result<Vec<(u64, Option<String>)>> {
    let (snapshots, source) =
        (pin.snapshots().await?, core.catalog.source_of(&pin.scope.id).await?);
    let index = forks::index_of(core, core.store.space(&pin.scope.id).uncached()).await?;
    let mut is_sound = source.as_ref().is_some_and(|source| sound.contains(source));
    let check = move |bridge: &_| {
        let mut reader = Reader::new(&index, bridge, Access::Bulk);
        let mut reached = Reached::for_verifying(&mut reader, &mut is_sound)?;
        let check_one = |it: &SnapshotRecord| match snapshot::verify(
            &mut reader,
            &mut reached,
            it.content.root,
        ) {
            Ok(()) => Ok((it.number, None)),
            Err(Error::Corrupt(problem)) => Ok((it.number, Some(problem))),
            Err(other) => Err(other),
        };
        Ok((snapshots.iter().map(check_one).collect::<Result<_>>()?, is_sound))
    };
    let (problems, is_sound) = core.io.blocking(check).await?;
    sound.extend(source.filter(|_| is_sound));
    Ok(problems)
}
