//! The read-only volume through which the guest reaches containers.

use std::io::{self, Read};

use bollard::models::{HostConfig, Mount, MountType, MountVolumeOptions};
use bollard::query_parameters::UploadToContainerOptions;
use holdover_guest::protocol::GUEST_DIR;

use super::DockerEngine;
use crate::engine::Engine;
use crate::model::{Error, Image, Result, guest_hash};

impl DockerEngine {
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

    /// Makes and fills the guest's volume if there is none. Other callers wait for that.
    pub async fn ensure_guest_volume(&self, image: &Image) -> Result<()> {
        let (docker, name) = (self.docker().await?, self.guest_volume());
        let exists = async || {
            let inspect = docker.inspect_volume(&name);
            Ok::<_, Error>(
                self.ask_unless(&[404], "looking for the guest", inspect).await?.is_some(),
            )
        };
        let looking = self.guest_volume_creation.read().await;
        if exists().await? {
            return Ok(());
        }
        drop(looking);
        let _making = self.guest_volume_creation.write().await;
        if exists().await? {
            Ok(())
        } else {
            self.install_guest(&image.reference.id, self.guest_mount()).await
        }
    }

    /// The volume may be another version's, damaged by a power cut, or still being filled.
    pub async fn replace_guest(&self, container: &str) -> Result<()> {
        let Some(found) = self.inspect(container).await? else { return Ok(()) };
        let mut mounts = found.mounts.into_iter().flatten();
        let volume = mounts.find(|mount| mount.destination.as_deref() == Some(GUEST_DIR));
        let mount = Mount { source: volume.and_then(|mount| mount.name), ..self.guest_mount() };
        // With time for the guest to end the services.
        self.stop_within(container, 10).await?;
        self.install_guest(&found.image.unwrap_or_default(), mount).await
    }

    async fn install_guest(&self, image: &str, volume: Mount) -> Result<()> {
        let _lock = self.lock_helpers().await?;
        self.fill_volume(image, volume).await
    }

    /// The engine writes to a volume only through a container. This helper never starts.
    pub(super) async fn fill_volume(&self, image: &str, volume: Mount) -> Result<()> {
        let (helper, mounts) = (&self.new_helper_name(), Some(vec![volume]));
        self.create_helper(helper, image, &[], HostConfig { mounts, ..Default::default() }).await?;
        let filled = self.fill_through(helper).await;
        filled.and(self.remove(helper).await)
    }

    async fn fill_through(&self, helper: &str) -> Result<()> {
        let (docker, doing) = (self.docker().await?, "installing the guest");
        let existing = self.download(helper, GUEST_DIR).await?;
        if has_this_guest(&existing).unwrap_or(false) {
            return Ok(());
        }
        // The path that containers run is a symlink, and comes last, so nobody runs half a program.
        let archive = archive(guest_hash(), Some("guest"))?;
        let options = UploadToContainerOptions { path: GUEST_DIR.into(), ..Default::default() };
        let body = bollard::body_full(archive.into());
        self.ask(doing, docker.upload_to_container(helper, Some(options), body)).await
    }
}

/// Whether the tar of a guest volume has the whole program, and the symlink to it.
fn has_this_guest(volume: &[u8]) -> io::Result<bool> {
    let (mut is_whole, mut is_linked) = (false, false);
    for entry in tar::Archive::new(volume).entries()? {
        let mut entry = entry?;
        is_linked |= entry.link_name()?.is_some_and(|target| target.ends_with(guest_hash()));
        if entry.path()?.ends_with(guest_hash()) {
            let mut program = Vec::new();
            entry.read_to_end(&mut program)?;
            is_whole = program == holdover_guest::PROGRAM;
        }
    }
    Ok(is_whole && is_linked)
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
