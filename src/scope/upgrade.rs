//! Moves a scope to another image or template, and drops none of its files unasked.

use std::path::Path;

use super::Owner;
use super::capture::Capture;
use crate::model::{Error, Origin, Result};
use crate::settings::Coverage;
use crate::store::catalog::SnapshotRecord;
use crate::store::snapshot::{self, Access, Reader, Root, Writer};
use crate::support::runtime::Bridge;

/// How many of the files that would be dropped an error names.
const LISTED: usize = 50;

impl Owner {
    pub async fn set_template(&mut self, name: String) -> Result<()> {
        self.slot.spare_unsaved_elsewhere(&self.claim).await?;
        self.require_saved_by(&name).await?;
        self.core.catalog.set_template(self.claim.fence()?, &name).await?;
        self.claim.record.iter_mut().for_each(|record| record.template = name.clone());
        self.stored.publish(&mut self.claim).await
    }

    /// Fails if the head has a file where the template's snapshots do not look.
    async fn require_saved_by(&mut self, name: &str) -> Result<()> {
        let Some(head) = self.stored.head(&self.claim).await? else { return Ok(()) };
        let template = self.claim.settings.template(name)?.clone();
        let index = self.stored.objects(&self.claim).await?;
        let find = move |bridge: &Bridge| {
            let mut reader = Reader::new(&index, bridge, Access::Sparse);
            let (root, mut first) = (reader.root(head.content.root)?, None);
            let mut note = |path| first = first.take().or(Some(path));
            if template.snapshot == Coverage::Workspace {
                snapshot::dropped_files(&mut reader, &root, &Root::default(), &mut note)?;
            }
            for excluded in &template.exclude {
                snapshot::files_at(&mut reader, &root, Path::new(excluded), &mut note)?;
            }
            Ok(first)
        };
        self.core.io.blocking(find).await?.map_or(Ok(()), |path| {
            Err(Error::InvalidRequest(format!(
                "the template {name:?} would not save files such as {path:?}; move or delete them first, or choose another template"
            )))
        })
    }

    /// The head moves only once the seeds and set-up have worked in a new container.
    pub async fn upgrade(&mut self, drop_changes: bool) -> Result<SnapshotRecord> {
        self.claim.record()?;
        self.stored
            .head(&self.claim)
            .await?
            .ok_or_else(|| Error::SnapshotNotFound("yet".into()))?;
        let (name, template) = self.claim.choose_template(None)?;
        self.remove_container().await?;
        let upgrade = async {
            self.provision(&name, &template, None).await?;
            self.commit_upgrade(drop_changes).await
        };
        let upgraded = upgrade.await;
        self.slot.forget_lost(&self.claim).await.and(upgraded)
    }

    async fn commit_upgrade(&mut self, drop_changes: bool) -> Result<SnapshotRecord> {
        let boot = self.slot.get()?.seen_boot.clone();
        let Capture { content, written, .. } = self.capture_in_full(Origin::Upgrade, boot).await?;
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
