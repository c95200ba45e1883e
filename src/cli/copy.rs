//! `holdover cp`, which behaves like `cp -a`.

mod pack;
mod unpack;

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use futures_util::TryStreamExt;
use reqwest::Response;
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::client::{Client, Fetch, broken};
use super::turn::TurnOptions;
use super::{Failure, Outcome, Signals, output};
use crate::model::{Error, FileInfo, FileKind};
use crate::server::rest::wire;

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
            let metadata = (source != "-")
                .then(|| local.metadata())
                .transpose()
                .map_err(Failure::at(local))?;
            let work = async |lease: &Client, signals: &mut Signals| {
                signals.interrupt(Remote(lease).copy_in(source, metadata, path)).await
            };
            client.turn(scope, TurnOptions::default(), signals, work).await
        }
        (Some((scope, path)), None) => {
            let work = async |lease: &Client, signals: &mut Signals| {
                signals.interrupt(Remote(lease).copy_out(path, destination)).await
            };
            client
                .turn(scope, TurnOptions { must_exist: true, ..Default::default() }, signals, work)
                .await
        }
        _ => Err(failure!(
            "exactly one of the two paths must be in a sandbox, such as user:alice:/workspace/notes"
        )),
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

/// The sandbox's side of a copy, through a client for its lease.
struct Remote<'a>(&'a Client);

impl Remote<'_> {
    async fn stat(&self, path: &str) -> Outcome<FileInfo> {
        self.0.get("/files/stat").query(&wire::PathQuery { path: path.into() }).answer().await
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
        let is_folder = metadata.is_some() && self.is_folder(destination).await?;
        let path = landing(source, destination, is_folder).to_string_lossy().into_owned();
        match metadata {
            Some(metadata) if metadata.is_dir() => self.put_folder(Path::new(source), path).await,
            Some(metadata) if metadata.is_file() => {
                let mode = format!("{:o}", metadata.permissions().mode() & 0o777);
                match self.put_file(source, path.clone(), Some(mode)).await {
                    // Another user's file may be written, and keeps its mode.
                    Err(failure) if failure.code() == "permission_denied" => {
                        self.put_file(source, path, None).await
                    }
                    put => put,
                }
            }
            _ => self.put_file(source, path, None).await,
        }
    }

    async fn put_file(&self, source: &str, path: String, mode: Option<String>) -> Outcome {
        let query = wire::WriteQuery { path, mode, ..Default::default() };
        let content = output::upload(Some(Path::new(source))).await?;
        self.0.put("/files").query(&query).body(content).done().await
    }

    async fn put_folder(&self, source: &Path, path: String) -> Outcome {
        let (reader, writer) = tokio::io::duplex(256 << 10);
        let (folder, writer) = (source.to_owned(), SyncIoBridge::new(writer));
        let pack = tokio::task::spawn_blocking(move || {
            pack::pack(&folder, io::BufWriter::with_capacity(64 << 10, writer))
        });
        let query = wire::ChangeFolderQuery { path, ephemeral: false };
        let tar = reqwest::Body::wrap_stream(ReaderStream::with_capacity(reader, 64 << 10));
        let sent = self.0.put("/tar").query(&query).body(tar).done().await;
        match (pack.await.map_err(Error::from)?, sent) {
            // The upload's failure is why the archive could not be written.
            (Ok(_) | Err(Error::Source(_)), Err(failure)) => Err(failure),
            (Err(error), _) => Err(error.into()),
            (Ok(0), Ok(())) => Ok(()),
            (Ok(unreadable), Ok(())) => Err(failure!(
                "{unreadable} of the entries of {source:?} could not be read; the rest was copied"
            )),
        }
    }

    async fn copy_out(&self, source: &str, destination: &str) -> Outcome {
        let path =
            landing(source, destination, destination != "-" && Path::new(destination).is_dir());
        if !self.is_folder(source).await? {
            return self.get_file(source, &path).await;
        }
        match self.get_tar(source, false).await {
            Err(refusal) if refusal.code() == "permission_denied" => {
                save_folder(self.get_tar(source, true).await?, path).await?;
                Err(failure!("{refusal}; the rest was copied"))
            }
            tar => save_folder(tar?, path).await,
        }
    }

    async fn get_file(&self, source: &str, path: &Path) -> Outcome {
        let (info, is_new) = (self.stat(source).await?, path != Path::new("-") && !path.exists());
        let query = wire::PathQuery { path: source.into() };
        output::save(self.0.get("/files").query(&query).fetch().await?, Some(path)).await?;
        if is_new && info.kind == FileKind::File {
            let mode = PermissionsExt::from_mode(info.mode & 0o777);
            std::fs::set_permissions(path, mode).map_err(Failure::at(path))?;
        }
        Ok(())
    }

    async fn get_tar(&self, source: &str, skip_unreadable: bool) -> Outcome<Response> {
        let query = wire::TarQuery { path: source.into(), skip_unreadable };
        self.0.get("/tar").query(&query).fetch().await
    }
}

async fn save_folder(tar: Response, folder: PathBuf) -> Outcome {
    if folder == Path::new("-") {
        return output::save(tar, None).await;
    }
    let broke_off = |error| {
        let why = format!("{}; a file may have changed meanwhile, so try again", broken(error));
        io::Error::other(Error::InvalidRequest(why))
    };
    let tar = SyncIoBridge::new(StreamReader::new(tar.bytes_stream().map_err(broke_off)));
    tokio::task::spawn_blocking(move || unpack::unpack(tar, &folder)).await.map_err(Error::from)?
}
