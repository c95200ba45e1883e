//! The read-only volume through which the guest reaches containers.

use std::io;
use std::sync::LazyLock;

use bollard::models::{ContainerCreateBody, HostConfig, Mount, MountType, MountVolumeOptions};
use bollard::query_parameters::{DownloadFromContainerOptions, UploadToContainerOptions};
use futures_util::TryStreamExt;
use holdover_guest::protocol::{GUEST_DIR, GUEST_PATH};

use super::{Engine, Image};
use crate::{Error, Result};

/// Names this build's guest.
pub fn guest_hash() -> &'static str {
    static HASH: LazyLock<String> =
        LazyLock::new(|| blake3::hash(holdover_guest::PROGRAM).to_hex()[..16].to_owned());
    &HASH
}

impl Engine {
    pub(super) fn guest_volume(&self) -> String {
        format!("{}-guest-{}", self.prefix(), guest_hash())
    }

    /// The engine makes the volume, empty, the first time that a container names it.
    pub(super) fn guest_mount(&self) -> Mount {
        Mount {
            typ: Some(MountType::VOLUME),
            source: Some(self.guest_volume()),
            target: Some(GUEST_DIR.into()),
            volume_options: Some(MountVolumeOptions {
                labels: Some(self.labels()),
                no_copy: Some(true),
                ..Default::default()
            }),
            ..Mount::default()
        }
    }

    /// Puts the guest in its volume unless it is there. Only one process may do so at a time.
    pub async fn fill_guest_volume(&self, image: &Image) -> Result<()> {
        // The engine writes to a volume only through a container. This one never starts.
        let helper = self.new_container_name();
        let body = ContainerCreateBody {
            image: Some(image.reference.id.clone()),
            entrypoint: Some(vec![GUEST_PATH.into()]),
            user: Some("0:0".into()),
            labels: Some(self.labels()),
            host_config: Some(HostConfig {
                mounts: Some(vec![self.guest_mount()]),
                network_mode: Some("none".into()),
                ..Default::default()
            }),
            ..Default::default()
        };
        self.create_from(&helper, body).await?;
        let filled = self.fill_through(&helper).await;
        filled.and(self.remove(&helper).await)
    }

    async fn fill_through(&self, helper: &str) -> Result<()> {
        let (docker, doing) = (self.docker().await?, "installing the guest");
        let existing = docker.download_from_container(
            helper,
            Some(DownloadFromContainerOptions { path: GUEST_PATH.into() }),
        );
        if self.ask_unless(&[404], doing, existing.try_for_each(async |_| Ok(()))).await?.is_some()
        {
            return Ok(());
        }
        // The path that containers run is a symlink, and comes last, so nobody runs half a program.
        let archive = archive("program", Some("guest"))?;
        let options = UploadToContainerOptions { path: GUEST_DIR.into(), ..Default::default() };
        self.ask(
            doing,
            docker.upload_to_container(helper, Some(options), bollard::body_full(archive.into())),
        )
        .await
    }
}

/// The guest as a tar, under `name`, and then a symlink to it.
pub(super) fn archive(name: &str, link: Option<&str>) -> Result<Vec<u8>> {
    let header = |kind, size: usize| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_size(size as u64);
        header.set_mode(0o755);
        header
    };
    let mut archive = tar::Builder::new(Vec::new());
    let program = holdover_guest::PROGRAM;
    let pack = || -> io::Result<Vec<u8>> {
        archive.append_data(&mut header(tar::EntryType::Regular, program.len()), name, program)?;
        if let Some(link) = link {
            archive.append_link(&mut header(tar::EntryType::Symlink, 0), link, name)?;
        }
        archive.into_inner()
    };
    pack().map_err(|error| Error::Internal(format!("packing the guest: {error}")))
}
