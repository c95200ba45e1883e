//! Reads and changes files, as the template's user.

use std::path::Path;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt, stream};
use holdover_guest::protocol::{CHUNK, FileRequest};

use super::{CallPermit, Sandbox};
use crate::guest::Call;
use crate::model::{Error, FileInfo, Result, WriteOptions, bytes_of};

/// The largest file that is read into memory.
const MAX_READ: u64 = 64 << 20;

impl Sandbox {
    /// Reads a whole file of at most 64 MiB. [`Self::open`] streams one of any size.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let file = self.open(&path).await?;
        if file.len() > MAX_READ {
            return Err(Error::InvalidRequest(format!(
                "{:?} is larger than 64 MiB; stream it with `open`",
                path.as_ref()
            )));
        }
        let mut content = Vec::with_capacity(file.len() as usize);
        file.try_for_each(|chunk| {
            content.extend_from_slice(&chunk);
            std::future::ready(Ok(()))
        })
        .await?;
        Ok(content)
    }

    /// Like [`Self::read`], for a file that holds UTF-8.
    pub async fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        String::from_utf8(self.read(&path).await?).map_err(|_| {
            Error::InvalidRequest(format!("{:?} is not UTF-8; read it as bytes", path.as_ref()))
        })
    }

    /// Streams a file.
    pub async fn open(&self, path: impl AsRef<Path>) -> Result<FileReader> {
        self.open_range(path, 0, None).await
    }

    /// Streams at most `length` bytes of a file, from `offset`.
    pub async fn open_range(
        &self,
        path: impl AsRef<Path>,
        offset: u64,
        length: Option<u64>,
    ) -> Result<FileReader> {
        let ((info, call), permit) =
            self.begin(self.client.read(path.as_ref(), offset, length)).await?;
        let length = info.size.saturating_sub(offset).min(length.unwrap_or(u64::MAX));
        Ok(FileReader {
            sandbox: self.clone(),
            info,
            length,
            left: length,
            reading: Some((call, permit)),
        })
    }

    /// Replaces a file's content, keeping its mode, owner, ACL and other names. It makes parent
    /// folders, and follows a final symlink.
    ///
    /// Nothing changes until all of the content has arrived. The change is then atomic, unless the
    /// file has to be written in place: it is another user's, is a mount, has hard links, or is in
    /// a folder that the user cannot write.
    pub async fn write(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        self.write_bytes(path.as_ref(), content.as_ref(), WriteOptions::default()).await
    }

    /// Adds to a file, making it if need be. Either all of `content` is added or none.
    pub async fn append(&self, path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
        self.write_bytes(path.as_ref(), content.as_ref(), WriteOptions::default().append()).await
    }

    async fn write_bytes(&self, path: &Path, content: &[u8], options: WriteOptions) -> Result<()> {
        fn copy(chunk: &[u8]) -> Result<Bytes> {
            Ok(Bytes::copy_from_slice(chunk))
        }
        let mut chunks = content.chunks(CHUNK);
        self.call(self.client.write(
            path,
            stream::poll_fn(move |_| Poll::Ready(chunks.next().map(copy))),
            options,
        ))
        .await
    }

    /// Writes a stream of any size. If the stream fails, or the future is dropped, the file stays
    /// as it was.
    pub async fn write_stream(
        &self,
        path: impl AsRef<Path>,
        content: impl Stream<Item = std::io::Result<Bytes>>,
        options: WriteOptions,
    ) -> Result<()> {
        self.call(self.client.write(path.as_ref(), content.map_err(Error::from_io), options)).await
    }

    /// Describes a path, without following a final symlink.
    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<FileInfo> {
        self.call(self.client.stat(path.as_ref())).await
    }

    /// Describes a directory's entries, in order of name.
    pub async fn list(&self, path: impl AsRef<Path>) -> Result<Vec<FileInfo>> {
        self.call(self.client.list(path.as_ref())).await
    }

    /// Makes a directory and its parents. One that exists is no error.
    pub async fn mkdir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.change(FileRequest::MakeDir { path: bytes_of(path)? }).await
    }

    /// Moves a file or a directory, replacing a file at `to` and making its parents. `/workspace`
    /// is a filesystem of its own, so a move into or out of it copies and then removes, as `mv` does.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.change(FileRequest::Rename { from: bytes_of(from)?, to: bytes_of(to)? }).await
    }

    /// Removes a file, a symlink or an empty directory.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.change(FileRequest::Remove { path: bytes_of(path)?, recursive: false }).await
    }

    /// Removes a path and everything under it.
    pub async fn remove_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.change(FileRequest::Remove { path: bytes_of(path)?, recursive: true }).await
    }

    async fn change(&self, request: FileRequest) -> Result<()> {
        self.call(self.client.change(request)).await
    }
}

/// A file's bytes, as a stream. It gives exactly [`Self::len`] of them, or an error.
pub struct FileReader {
    sandbox: Sandbox,
    info: FileInfo,
    length: u64,
    left: u64,
    reading: Option<(Call, CallPermit)>,
}

impl FileReader {
    /// The file, as it was when it was opened.
    pub fn info(&self) -> &FileInfo {
        &self.info
    }

    /// How many bytes the stream has in all.
    pub fn len(&self) -> u64 {
        self.length
    }

    /// Whether it has none.
    pub fn is_empty(&self) -> bool {
        self.length == 0
    }
}

impl Stream for FileReader {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some((call, _)) = &mut self.reading else { return Poll::Ready(None) };
        let last = match ready!(call.poll_data(context)) {
            Ok(Some(bytes)) if bytes.len() as u64 <= self.left => {
                self.left -= bytes.len() as u64;
                return Poll::Ready(Some(Ok(bytes)));
            }
            Ok(Some(_)) => Some(Error::unexpected_answer()),
            Ok(None) => (self.left > 0).then(|| {
                Error::InvalidRequest(format!(
                    "{:?} shrank while it was read; read it again",
                    self.info.name
                ))
            }),
            Err(error) => Some(self.sandbox.explain(error)),
        };
        self.reading = None;
        Poll::Ready(last.map(Err))
    }
}
