//! Makes this process a member of its cluster, and checks that all members use one store.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use object_store::path::Path;
use serde_json::json;
use tokio::time::Instant;

use crate::model::{Error, Result};
use crate::scope::Core;
use crate::scope::peers::{Peers, terms};

/// A process writes its witness again this often. It is not deleted at the close, since a catalog that
/// goes back in time may still list the process as live.
const WITNESS_RENEWAL: Duration = Duration::from_secs(600);

/// An object in the store, by which the other processes see that they use the same one.
fn witness(process: &str) -> Path {
    Path::from_iter(["replicas", process])
}

pub async fn renew(core: &Core) -> Result<()> {
    core.catalog.renew_member(&json!(terms(&core.settings.get())).to_string()).await?;
    core.catalog.remove_former_members().await
}

async fn renew_witness(core: &Core) -> Result<()> {
    core.store.put(&witness(core.catalog.process()), Default::default()).await
}

#[cfg(feature = "postgres")]
pub async fn forget_old_witnesses(core: &Core) -> Result<()> {
    core.store.delete_older(&"replicas".into(), 6 * WITNESS_RENEWAL).await
}

/// Tells the cluster of this process, and refuses a store that is only a copy of the others'.
pub async fn join(core: &Core) -> Result<()> {
    renew_witness(core).await?;
    renew(core).await?;
    for member in core.catalog.other_members().await?.iter().filter(|member| member.is_live) {
        if !core.store.has(&witness(&member.process)).await? {
            return Err(Error::Settings(format!(
                "the snapshot store is not the one that the replica {:?} uses; give every replica the same `store_url`",
                member.replica
            ).into()));
        }
    }
    Ok(())
}

/// Stays a member, and logs each disagreement as it appears.
pub async fn watch(core: Arc<Core>) {
    let (mut logged, mut witnessed) = (BTreeSet::new(), Instant::now());
    loop {
        if witnessed.elapsed() >= WITNESS_RENEWAL && renew_witness(&core).await.is_ok() {
            witnessed = Instant::now();
        }
        match async { renew(&core).await.and(Peers::read(&core).await) }.await {
            Ok(peers) => {
                let found = peers.disagreements(&core.settings.get());
                found.difference(&logged).for_each(|new| {
                    tracing::warn!("{new}; until then nothing is dropped that either would keep")
                });
                logged = found;
            }
            Err(error) => {
                tracing::debug!(%error, "could not compare templates with the other replicas")
            }
        }
        tokio::time::sleep(core.settings.get().ownership_ttl / 2).await;
    }
}
