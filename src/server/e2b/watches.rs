//! Watches of a folder: polled, as the blocking SDK does, or streamed, as the others do.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use actix_web::{HttpResponse, web};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::connect::{self, Inside, frame};
use super::failure::{Failure, Reply, not_found};
use super::filesystem::{Message, stat, unless_missing};
use super::session::User;
use crate::api::{FileEvent, FileEventKind, Watch, Watcher};
use crate::model::{Error, Result};
use crate::server::sessions::Request;
use crate::support::runtime::{lock, random_id};

const MAX_WATCHES: usize = 32;

type Polled = Arc<(Watched, tokio::sync::Mutex<Watcher>)>;

pub struct Table {
    polled: Mutex<HashMap<String, Polled>>,
    room: Arc<Semaphore>,
}

impl Default for Table {
    fn default() -> Self {
        Self { polled: Mutex::default(), room: Arc::new(Semaphore::new(MAX_WATCHES)) }
    }
}

struct Watched {
    user: User,
    folder: PathBuf,
    has_entries: bool,
    _room: OwnedSemaphorePermit,
}

impl Watched {
    async fn translate(&self, event: FileEvent) -> Result<Vec<Value>> {
        let kinds: &[&str] = match event.kind {
            // E2B writes an upload in place, and programs wait for its WRITE.
            FileEventKind::Created if event.is_filled => &["CREATE", "CHMOD", "WRITE"],
            FileEventKind::Created => &["CREATE"],
            FileEventKind::Modified => &["WRITE"],
            FileEventKind::Attributes => &["CHMOD"],
            FileEventKind::Moved => &["RENAME"],
            FileEventKind::Removed => &["REMOVE"],
            FileEventKind::Overflow => {
                return Err(Error::Exhausted("changes came faster than they were read, and some are lost; list the folder again".into()));
            }
        };
        let entry = match self.has_entries {
            true => unless_missing(stat(&self.user, &self.folder.join(&event.path)).await)?,
            false => None,
        };
        let name = event.path.to_string_lossy();
        Ok(kinds
            .iter()
            .map(|kind| json!({"name": name, "type": format!("EVENT_TYPE_{kind}"), "entry": entry}))
            .collect())
    }
}

impl Table {
    fn begin(&self, user: User, message: &Message) -> Result<(Watched, Watch)> {
        let full =
            |_| Error::Exhausted(format!("a sandbox has {MAX_WATCHES} watches at most; stop one"));
        let (_room, folder) =
            (self.room.clone().try_acquire_owned().map_err(full)?, user.path(&message.path));
        let watch = user.sandbox.watch(&folder);
        let watch = if message.recursive { watch } else { watch.shallow() };
        Ok((Watched { user, folder, has_entries: message.include_entry, _room }, watch))
    }

    pub async fn create(&self, user: User, message: &Message) -> Reply<Value> {
        let ((watched, watch), id) = (self.begin(user, message)?, random_id());
        let watcher = watch.polled().await?;
        lock(&self.polled).insert(id.clone(), Arc::new((watched, watcher.into())));
        Ok(json!({"watcherId": id}))
    }

    pub async fn events(&self, id: &str) -> Reply<Value> {
        let polled = lock(&self.polled).get(id).cloned().ok_or_else(|| not_found("the watcher"))?;
        let (changes, mut events) = (polled.1.lock().await.changes().await?, Vec::new());
        for change in changes {
            events.extend(polled.0.translate(change).await?);
        }
        Ok(json!({"events": events}))
    }

    pub fn remove(&self, id: &str) -> Reply<Value> {
        lock(&self.polled).remove(id).map(|_| json!({})).ok_or_else(|| not_found("the watcher"))
    }
}

pub async fn stream(session: Inside, request: Request, payload: web::Payload) -> HttpResponse {
    let session = session.into_inner();
    let watch = async |message: Message| {
        let (watched, watch) =
            session.watchers.begin(connect::user(&session, &request).await?, &message)?;
        let (watched, session) = (Arc::new(watched), session.clone());
        let events = watch.await?.and_then(move |event| {
            let watched = watched.clone();
            async move {
                watched.translate(event).await.map(|all| stream::iter(all).map(Ok::<_, Error>))
            }
        });
        let frames = events.try_flatten().map_ok(|event| frame(&json!({"filesystem": event})));
        let frames = frames.map_err(move |error| session.explain(Failure::from(error)));
        Ok(stream::iter([Ok(frame(&json!({"start": {}})))]).chain(frames))
    };
    connect::streaming(&request, payload, &json!({"keepalive": {}}), watch).await
}
