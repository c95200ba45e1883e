//! `holdover cp`, which behaves like `cp -r`.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use reqwest::Method;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::client::{Client, Fetch, TurnOptions};
use super::{Failure, Outcome, Signals, output};
use crate::http::wire;

/// Splits `SCOPE:/path`. A scope may hold colons, so the split is at the first `:/`.
pub fn sandbox_path(text: &str) -> Option<(&str, &str)> {
    let is_local = ["/", "./", "../"].iter().any(|start| text.starts_with(start));
    text.find(":/").filter(|_| !is_local).map(|colon| (&text[..colon], &text[colon + 1..]))
}

pub async fn copy(
    client: &Client,
    source: &str,
    destination: &str,
    signals: &mut Signals,
) -> Outcome {
    match (sandbox_path(source), sandbox_path(destination)) {
        (None, Some((scope, path))) => {
            // Looked at first, so that a mistake makes no scope.
            let local = Path::new(source);
            let metadata = (source != "-").then(|| local.metadata()).transpose().map_err(Failure::at(local))?;
            let work = async |lease: &str, signals: &mut Signals| signals.interrupt(Remote { client, lease }.copy_in(source, metadata, path)).await;
            client.turn(scope, TurnOptions::default(), signals, work).await
        }
        (Some((scope, path)), None) => {
            let work = async |lease: &str, signals: &mut Signals| signals.interrupt(Remote { client, lease }.copy_out(path, destination)).await;
            client.turn(scope, TurnOptions { must_exist: true, ..Default::default() }, signals, work).await
        }
        _ => Err(Failure::Other("exactly one of the two paths must be in a sandbox, such as user:alice:/workspace/notes".into())),
    }
}

/// Where `source` goes: into `destination` if that is a folder, and otherwise in its place.
/// `folder/.` names what the folder holds.
fn landing(source: &str, destination: &str, is_folder: bool) -> PathBuf {
    let name = Path::new(source)
        .file_name()
        .filter(|_| !source.ends_with("/.") && (is_folder || destination.ends_with('/')));
    name.map_or_else(|| destination.into(), |name| Path::new(destination).join(name))
}

struct Remote<'a> {
    client: &'a Client,
    lease: &'a str,
}

impl Remote<'_> {
    fn request(&self, method: Method, call: &str) -> reqwest::RequestBuilder {
        self.client.request(method, &format!("{}/{call}", self.lease))
    }

    async fn stat(&self, path: &str) -> Outcome<wire::File> {
        self.request(Method::GET, "files/stat")
            .query(&wire::PathQuery { path: path.into() })
            .answer()
            .await
    }

    /// Follows a symlink, as `cp` does for its arguments.
    async fn is_folder(&self, path: &str) -> Outcome<bool> {
        match self.stat(&format!("{path}/.")).await {
            Err(failure) if matches!(failure.code(), "file_not_found" | "wrong_file_kind") => {
                Ok(false)
            }
            found => found.map(|_| true),
        }
    }

    async fn copy_in(
        &self,
        source: &str,
        metadata: Option<std::fs::Metadata>,
        destination: &str,
    ) -> Outcome {
        let path =
            landing(source, destination, metadata.is_some() && self.is_folder(destination).await?)
                .to_string_lossy()
                .into_owned();
        if !metadata.as_ref().is_some_and(std::fs::Metadata::is_dir) {
            let mode = metadata
                .filter(std::fs::Metadata::is_file)
                .map(|metadata| format!("{:o}", metadata.permissions().mode() & 0o777));
            let write = self.request(Method::PUT, "files").query(&wire::WriteQuery {
                path,
                mode,
                ..Default::default()
            });
            return write
                .body(output::upload(Some(Path::new(source))).await?)
                .fetch()
                .await
                .map(drop);
        }
        let (reader, writer) = tokio::io::duplex(256 << 10);
        let (folder, writer) = (PathBuf::from(source), SyncIoBridge::new(writer));
        let pack = tokio::task::spawn_blocking(move || {
            let mut tar = tar::Builder::new(io::BufWriter::with_capacity(64 << 10, writer));
            tar.follow_symlinks(false);
            tar.append_dir_all(".", &folder)
                .and_then(|()| tar.into_inner())
                .and_then(|mut out| io::Write::flush(&mut out))
        });
        let unpack = self
            .request(Method::PUT, "tar")
            .query(&wire::ChangeFolderQuery { path, ephemeral: false });
        let sent = unpack
            .body(reqwest::Body::wrap_stream(ReaderStream::with_capacity(reader, 64 << 10)))
            .fetch()
            .await;
        match pack.await.map_err(crate::Error::from)? {
            Err(error) if sent.is_ok() || error.kind() != io::ErrorKind::BrokenPipe => {
                Err(Failure::at(Path::new(source))(error))
            }
            _ => sent.map(drop),
        }
    }

    async fn copy_out(&self, source: &str, destination: &str) -> Outcome {
        let (path, query) = (
            landing(source, destination, destination != "-" && Path::new(destination).is_dir()),
            wire::PathQuery { path: source.into() },
        );
        if !self.is_folder(source).await? {
            let (info, is_new) = (self.stat(source).await?, !path.exists());
            output::save(
                self.request(Method::GET, "files").query(&query).fetch().await?,
                Some(&path),
            )
            .await?;
            let mode = u32::from_str_radix(&info.mode, 8)
                .ok()
                .filter(|_| is_new && destination != "-" && info.kind == "file");
            return mode
                .map_or(Ok(()), |mode| {
                    std::fs::set_permissions(&path, PermissionsExt::from_mode(mode & 0o755))
                })
                .map_err(Failure::at(&path));
        }
        let response = self.request(Method::GET, "tar").query(&query).fetch().await?;
        if destination == "-" {
            return output::save(response, None).await;
        }
        let tar =
            SyncIoBridge::new(StreamReader::new(response.bytes_stream().map_err(io::Error::other)));
        let folder = path.clone();
        // `unpack` refuses any entry that would land outside the folder, through a symlink too.
        let unpack = tokio::task::spawn_blocking(move || {
            let mut archive = tar::Archive::new(tar);
            archive.set_mask(0o022);
            archive.unpack(folder)
        });
        unpack.await.map_err(crate::Error::from)?.map_err(Failure::at(&path))
    }
}
