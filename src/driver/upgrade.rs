//! Moves a scope to its template's image. All is tried in a new container before the head moves.

use holdover_guest::protocol::Request;

use super::Owner;
use super::capture::{Capture, Destination, capture};
use crate::catalog::SnapshotRecord;
use crate::runtime::Bridge;
use crate::snapshot::{self, Reader, Root, Writer};
use crate::{Error, Origin, Result};

/// How many of the files that would be dropped an error names.
const LISTED: usize = 50;

impl Owner {
    pub async fn upgrade(&mut self, drop_changes: bool) -> Result<SnapshotRecord> {
        let (core, has) = (self.core.clone(), self.record()?.template.clone());
        self.head().await?.ok_or_else(|| Error::SnapshotNotFound("yet".into()))?;
        let (name, template) =
            core.settings.choose_template(self.scope.tenant(), Some(&has), None)?;
        self.spare_unsaved_elsewhere().await?;
        self.remove_container().await?;
        let upgrade = async {
            self.provision(name, template, None).await?;
            self.commit_upgrade(drop_changes).await
        };
        let upgraded = upgrade.await;
        self.forget_lost_container().await.and(upgraded)
    }

    async fn commit_upgrade(&mut self, drop_changes: bool) -> Result<SnapshotRecord> {
        let destination = Destination { base: None, ..self.destination(Origin::Upgrade).await? };
        let container = self.container()?;
        container.link.open(Request::Stop { service_grace_ms: None }).await?.done().await?;
        let Capture { content, written, .. } =
            capture(&self.core, &container.link, &container.facts, None, destination).await?;
        let captured = content.root;
        let check = move |_: &Bridge, reader: &mut Reader, _: &mut Writer, head: &Root| {
            let (root, mut paths, mut count) = (reader.root(captured)?, Vec::new(), 0);
            if !drop_changes {
                snapshot::dropped_files(reader, head, &root, &mut |path| {
                    count += 1;
                    paths.extend((paths.len() < LISTED).then_some(path));
                })?;
            }
            if count == 0 { Ok(root) } else { Err(Error::WouldDropFiles { paths, count }) }
        };
        self.commit_tree(content, written, check).await
    }
}
