//! Moves whole folders in and out, as tar.

mod pack;
mod unpack;

use std::path::Path;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use holdover_guest::protocol::{FileRequest, Reply};

use super::Sandbox;
use crate::model::{Error, Result, bytes_of};
use crate::store::archive;
use crate::support::runtime::ByteStream;
use pack::Unreadable;

impl Sandbox {
    /// Unpacks a tar or tar.gz into a folder, making it if need be. As with `tar -x`, its files take
    /// the place of any that are there. They belong to the template's user. Each is written
    /// atomically, but the archive as a whole is not.
    pub async fn put_tar(
        &self,
        folder: impl AsRef<Path>,
        tar: impl Stream<Item = std::io::Result<Bytes>>,
    ) -> Result<()> {
        let (client, folder, limits) =
            (self.client.clone(), folder.as_ref().to_owned(), self.template()?.limits());
        let unpack = async {
            let (chunks, relay) = crate::support::runtime::relay(tar.map_err(Error::from_io));
            let unpack = self.lease.holdover.io().blocking(move |bridge| {
                let tar = archive::Reader::new(bridge.reader(chunks))?;
                unpack::unpack(&client, bridge, &folder, tar, limits)
            });
            tokio::select! {
                unpacked = unpack => unpacked,
                never = relay => never,
                // Or a stalled sender would keep this call going after its lease.
                ended = self.lease.link.ended() => Err(ended.into()),
            }
        };
        self.call(unpack).await
    }

    /// Streams a folder as a tar, whose root is the folder. Sockets and devices are left out. If
    /// the user may not read some of its files, nothing is sent and the error names them.
    pub async fn get_tar(&self, folder: impl AsRef<Path>) -> Result<ByteStream> {
        self.pack(folder.as_ref(), Unreadable::Refuse).await
    }

    /// Like [`Self::get_tar`], but leaves out the files that the user may not read.
    pub async fn get_readable_tar(&self, folder: impl AsRef<Path>) -> Result<ByteStream> {
        self.pack(folder.as_ref(), Unreadable::Skip).await
    }

    async fn pack(&self, folder: &Path, unreadable: Unreadable) -> Result<ByteStream> {
        // The last step makes it follow a symlink, and fail for anything but a directory.
        let folder = folder.join(".");
        let describe = async {
            let path = bytes_of(&folder)?;
            // Once the stream has begun, HTTP has no way to say why it broke off.
            if unreadable == Unreadable::Refuse {
                self.client.change(FileRequest::CheckReadable { path: path.clone() }).await?;
            }
            match self.client.file(FileRequest::Stat { path }).await?.reply().await? {
                Reply::File { file } => Ok(file),
                _ => Err(Error::unexpected_answer()),
            }
        };
        let (root, permit) = self.begin(describe).await?;
        let (sandbox, io) = (self.clone(), self.lease.holdover.io().clone());
        Ok(io.clone().stream(|out| async move {
            let client = sandbox.client.clone();
            let packed = io
                .blocking(move |bridge| {
                    pack::pack(&client, bridge, &folder, root, unreadable, bridge.writer(out))
                })
                .await;
            drop(permit);
            packed.map_err(|error| sandbox.explain(error))
        }))
    }
}
