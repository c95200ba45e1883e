//! Moves whole folders in and out, as tar.

mod pack;
mod unpack;

use std::path::Path;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use holdover_guest::protocol::{FileRequest, TreeSource};

use super::Sandbox;
use crate::model::{Error, Result, bytes_of};
use crate::support::runtime::{self, ByteStream};

impl Sandbox {
    /// Unpacks a tar or tar.gz into a folder, making it if need be. As with `tar -x`, its files take
    /// the place of any that are there. They belong to the template's user. Each is written
    /// atomically, but the archive as a whole is not.
    pub async fn put_tar(
        &self,
        folder: impl AsRef<Path>,
        tar: impl Stream<Item = std::io::Result<Bytes>>,
    ) -> Result<()> {
        let (io, limits) = (self.lease.holdover.io(), self.lease.terms.limits());
        let (chunks, relay) = runtime::relay(tar.map_err(Error::from_io));
        let unpack =
            self.client.unpack(io, folder.as_ref(), TreeSource::Tar, move |bridge, sink| {
                unpack::items(bridge.reader(chunks), limits, sink)
            });
        let unpack = async {
            tokio::select! {
                unpacked = unpack => unpacked,
                never = relay => never,
                // A stalled sender must not keep this call going after its lease.
                ended = self.lease.link.ended() => Err(ended.into()),
            }
        };
        self.call(unpack).await
    }

    /// Streams a folder as a tar, whose root is the folder. Sockets and devices are left out. If
    /// the user may not read some of its files, nothing is sent and the error names them.
    pub async fn get_tar(&self, folder: impl AsRef<Path>) -> Result<ByteStream> {
        self.pack(folder.as_ref(), false).await
    }

    /// Like [`Self::get_tar`], but leaves out the files that the user may not read.
    pub async fn get_readable_tar(&self, folder: impl AsRef<Path>) -> Result<ByteStream> {
        self.pack(folder.as_ref(), true).await
    }

    async fn pack(&self, folder: &Path, skip_unreadable: bool) -> Result<ByteStream> {
        // Errors come before the first items if they can: HTTP cannot say why a stream broke off.
        let start = async {
            let request = FileRequest::Pack { path: bytes_of(folder)?, skip_unreadable };
            let mut call = self.client.file(request).await?;
            Ok((pack::next_items(&mut call).await?.ok_or_else(Error::unexpected_answer)?, call))
        };
        let ((first, call), permit) = self.begin(start).await?;
        let (sandbox, io) = (self.clone(), self.lease.holdover.io().clone());
        Ok(io.clone().stream(|out| async move {
            let packed =
                io.blocking(|bridge| pack::tar(bridge, first, call, bridge.writer(out))).await;
            drop(permit);
            packed.map_err(|error| sandbox.explain(error))
        }))
    }
}
