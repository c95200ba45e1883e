//! `/files`: a file's bytes, out and in.

use std::collections::BTreeMap;
use std::io;

use actix_web::body::SizedStream;
use actix_web::error::PayloadError;
use actix_web::{HttpMessage, HttpResponse, web};
use async_compression::tokio::bufread::GzipDecoder;
use bytes::Bytes;
use futures_util::stream::LocalBoxStream;
use futures_util::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::json;
use tokio_util::io::{ReaderStream, StreamReader};

use super::connect::Inside;
use super::failure::{Reply, invalid};
use super::header;
use crate::model::{Command, Error, FileErrorKind, WriteOptions};
use crate::server::sessions::transfers::{unless_stalled, unless_unread};
use crate::server::sessions::{Request, Resource, relay};

/// Of the extended attributes, after `user.`, that hold a file's metadata.
pub const METADATA_PREFIX: &str = "e2b.";
const MAX_FILES: usize = 10_000;

#[derive(Deserialize)]
pub struct FileQuery {
    pub path: Option<String>,
    pub username: Option<String>,
    pub signature: Option<String>,
    pub signature_expiration: Option<i64>,
}

pub async fn read(session: Inside, request: Request) -> Reply {
    let FileQuery { path, username, .. } = request.query()?;
    let (user, slot) = (session.user(username).await?, request.take(Resource::File, 1).await?);
    let path = user.path(&path.ok_or_else(|| invalid("give a `path`"))?);
    let mut response = HttpResponse::Ok();
    // A sandbox's bytes must never be taken for a page of this origin.
    response
        .content_type("application/octet-stream")
        .insert_header(("x-content-type-options", "nosniff"));
    // The kernel's files have no true length, and only a command may read them.
    if path.starts_with("/proc") || path.starts_with("/sys") {
        let cat =
            user.name.iter().fold(Command::argv(["cat".as_ref(), path.as_os_str()]), Command::user);
        let output = user.sandbox.exec(cat).await?;
        return match output.status {
            status if status.truncated => {
                Err(invalid("the file is too large for this; read it with a command"))
            }
            status if status.success() => Ok(response.body(output.stdout)),
            _ => Err(Error::File {
                kind: FileErrorKind::NotFound,
                message: output.stderr_text().trim().into(),
            }
            .into()),
        };
    }
    let file = user.sandbox.open(path).await?;
    Ok(unless_unread(response.body(SizedStream::new(file.len(), file)), slot))
}

/// A body that is cut short ends in an error, never in a shorter file.
fn body(
    request: &Request,
    payload: web::Payload,
) -> Reply<LocalBoxStream<'static, io::Result<Bytes>>> {
    let sent = unless_stalled(payload).map_err(relay::broken).boxed_local();
    match header(request.http.headers(), "content-encoding") {
        None | Some("identity") => Ok(sent),
        Some("gzip") => {
            let mut decoder = GzipDecoder::new(StreamReader::new(sent));
            decoder.multiple_members(true);
            Ok(ReaderStream::with_capacity(decoder, 64 << 10).boxed_local())
        }
        Some(_) => Err(invalid("an upload's encoding is gzip or none")),
    }
}

pub async fn write(session: Inside, request: Request, payload: web::Payload) -> Reply {
    let FileQuery { path, username, .. } = request.query()?;
    let (user, _slot) = (session.user(username).await?, request.take(Resource::File, 1).await?);
    let headers = request.http.headers();
    let metadata = BTreeMap::from_iter(headers.iter().filter_map(|(name, value)| {
        Some((
            name.as_str().strip_prefix("x-metadata-")?.to_owned(),
            String::from_utf8_lossy(value.as_bytes()).into(),
        ))
    }));
    let sandbox = user.sandbox.with_attributes(METADATA_PREFIX, metadata.clone())?;
    let write = async |path: Option<&str>, content: LocalBoxStream<'_, io::Result<Bytes>>| {
        let path =
            user.path(path.ok_or_else(|| invalid("give a `path`, or a name for each file"))?);
        sandbox.write_stream(&path, content, WriteOptions::default()).await?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Reply::Ok(
            json!({"name": name, "type": "file", "path": path.to_string_lossy(), "metadata": metadata}),
        )
    };
    let body = body(&request, payload)?;
    if request.http.content_type() != "multipart/form-data" {
        return Ok(HttpResponse::Ok().json([write(path.as_deref(), body).await?]));
    }
    let (mut parts, mut written) =
        (actix_multipart::Multipart::new(headers, body.map_err(PayloadError::Io)), Vec::new());
    while let Some(part) = parts
        .try_next()
        .await
        .map_err(|error| invalid(format!("the form is malformed: {error}")))?
    {
        if part.name() != Some("file") {
            continue;
        } else if written.len() >= if path.is_some() { 1 } else { MAX_FILES } {
            return Err(invalid(format!(
                "an upload has one file with `path`, and {MAX_FILES} at most without; the first are written"
            )));
        }
        // Browsers and the SDKs escape these three in a name.
        let own = part.content_disposition().and_then(|it| it.get_filename());
        let own =
            own.map(|name| name.replace("%22", "\"").replace("%0A", "\n").replace("%0D", "\r"));
        let content = part.map_err(|error| io::Error::other(error.to_string())).boxed_local();
        written.push(write(path.as_deref().or(own.as_deref()), content).await?);
    }
    if written.is_empty() {
        Err(invalid("the form has no part named `file`"))
    } else {
        Ok(HttpResponse::Ok().json(written))
    }
}
