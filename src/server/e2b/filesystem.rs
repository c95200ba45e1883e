//! The file calls that move no bytes.

use std::path::Path;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::connect::{self, Inside};
use super::failure::{Reply, failure, invalid, unsupported};
use super::files::METADATA_PREFIX;
use super::session::User;
use crate::model::json::Json;
use crate::model::{Error, FileDetails, FileErrorKind, FileKind, Result};
use crate::server::sessions::{Request, Resource, parse_json};

/// The fields of every request. Each method reads its own.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Message {
    pub path: String,
    source: String,
    destination: String,
    depth: u32,
    pub recursive: bool,
    #[serde(alias = "include_entry")]
    pub include_entry: bool,
    #[serde(alias = "watcher_id")]
    pub watcher_id: String,
}

fn entry_info(file: &FileDetails) -> Value {
    let FileDetails { path, info, owner, group, real_path, real_kind, attributes } = file;
    let kind = match real_kind.unwrap_or(info.kind) {
        FileKind::File => "FILE_TYPE_FILE",
        FileKind::Directory => "FILE_TYPE_DIRECTORY",
        FileKind::Symlink => "FILE_TYPE_SYMLINK",
        FileKind::Other => "FILE_TYPE_UNSPECIFIED",
    };
    let letter = match info.kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(at, bit)| if info.mode & (0o400 >> at) == 0 { '-' } else { bit });
    let metadata = attributes.iter().filter_map(|(name, value)| {
        Some((name.strip_prefix(METADATA_PREFIX)?.to_owned(), json!(value)))
    });
    let mut entry = json!({
        "name": info.name.to_string_lossy(),
        "type": kind,
        "path": path.to_string_lossy(),
        "size": info.size.to_string(),
        "mode": info.mode & 0o777,
        "permissions": String::from_iter([letter].into_iter().chain(bits)),
        "owner": owner,
        "group": group,
        "modifiedTime": info.modified.to_form(),
        "metadata": Map::from_iter(metadata),
    });
    if let Some(target) = real_path.as_ref().or(info.target.as_ref()) {
        (entry["symlinkTarget"], entry["isSymlink"]) =
            (target.to_string_lossy().into(), true.into());
    }
    entry
}

pub async fn stat(user: &User, path: &Path) -> Result<Value> {
    user.sandbox
        .describe(path, 0)
        .await?
        .first()
        .map(entry_info)
        .ok_or_else(Error::unexpected_answer)
}

pub fn unless_missing<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::File { kind: FileErrorKind::NotFound, .. }) => Ok(None),
        other => other.map(Some),
    }
}

pub async fn unary(session: Inside, request: Request, payload: web::Payload) -> HttpResponse {
    let call = async |method: &str, body: &[u8]| -> Reply<Value> {
        let (message, user) =
            (parse_json::<Message>(body)?, connect::user(&session, &request).await?);
        let (sandbox, path) = (&user.sandbox, user.path(&message.path));
        // It would otherwise mean the whole home folder.
        let named = |given: &str| {
            if given.is_empty() { Err(invalid("give a path")) } else { Ok(user.path(given)) }
        };
        let described = match method {
            "Stat" => path,
            "ListDir" => {
                let _slot = request.take(Resource::Search, 1).await?;
                let all = sandbox.describe(path, message.depth.max(1)).await?;
                return Ok(json!({"entries": Vec::from_iter(all.iter().map(entry_info))}));
            }
            "MakeDir" => match unless_missing(stat(&user, &path).await)? {
                None => sandbox.mkdir(&path).await.map(|()| path)?,
                Some(entry) if entry["type"] == "FILE_TYPE_DIRECTORY" => {
                    return Err(failure(
                        StatusCode::CONFLICT,
                        "file_exists",
                        format!("{path:?} already exists"),
                    ));
                }
                Some(_) => return Err(invalid(format!("{path:?} exists, and is not a directory"))),
            },
            "Move" => {
                let to = named(&message.destination)?;
                sandbox.rename(named(&message.source)?, &to).await.map(|()| to)?
            }
            "Remove" => {
                return Ok(unless_missing(sandbox.remove_all(named(&message.path)?).await)
                    .map(|_| json!({}))?);
            }
            "CreateWatcher" => return session.watchers.create(user, &message).await,
            "GetWatcherEvents" => return session.watchers.events(&message.watcher_id).await,
            "RemoveWatcher" => return session.watchers.remove(&message.watcher_id),
            _ => return Err(unsupported(format_args!("the method {method:.64?}"))),
        };
        Ok(json!({"entry": stat(&user, &described).await?}))
    };
    connect::unary(&session, &request, payload, call).await
}
