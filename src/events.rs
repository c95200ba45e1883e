//! What happens to scopes, told to whoever listens.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::runtime::lock;
use crate::{Ending, Error, Receipt, Result, Scope, Start};

/// How far a listener may fall behind before it misses events.
const BACKLOG: usize = 1024;

/// Work that ends sooner reports no progress, and longer work reports no more often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// Something that happened. It never holds command text, environment values or file contents.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Event {
    /// When it happened.
    pub at: SystemTime,
    /// The scope that it happened to. Only [`EventKind::Lagged`] has none.
    pub scope: Option<Scope>,
    /// What happened.
    pub kind: EventKind,
}

/// The kinds of [`Event`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum EventKind {
    /// A lease began.
    LeaseStarted {
        /// How its sandbox came to be.
        start: Start,
    },
    /// A lease and all its holds are over, and its save begins.
    LeaseEnded {
        /// Why: released, expired, forced or lost.
        reason: Ending,
        /// The holds that were cut off.
        abandoned_holds: Vec<String>,
    },
    /// The files were saved.
    Saved(Receipt),
    /// The files could not be saved.
    SaveFailed(Error),
    /// A sandbox could not be started.
    StartFailed(Error),
    /// The container stopped or was removed, though Holdover did not ask for it.
    ContainerDied(Error),
    /// Holdover no longer has a container for the scope.
    SandboxEnded {
        /// Why.
        reason: Ending,
    },
    /// The sandbox kept filling the disk, so its processes were killed.
    DiskFilled {
        /// The bytes that it had used.
        used: u64,
    },
    /// A service failed, or could not be started again. It is restarted after a delay.
    ServiceFailed {
        /// Its name.
        name: String,
        /// What went wrong.
        error: Error,
    },
    /// The sandbox asked the proxy for something that its allowlist does not name.
    EgressRefused {
        /// The name or address that it asked for.
        host: String,
        /// The port.
        port: u16,
        /// What the command was told.
        reason: String,
    },
    /// This replica went on from the last snapshot, because the one with the container was out of touch.
    TookOver,
    /// Work that was unsaved when another replica took over, or when the power was cut, is now a
    /// named side snapshot.
    Rescued {
        /// Its number.
        snapshot: u64,
    },
    /// The catalog had gone back in time, and what it lacked was found again in the store.
    CaughtUp {
        /// The latest snapshot now.
        snapshot: u64,
    },
    /// The scope and all its data were deleted.
    Deleted,
    /// The default image could not be pulled, so one was made from the host's own tools.
    StarterImage {
        /// The image that was made.
        image: String,
        /// The image that could not be pulled.
        instead_of: String,
    },
    /// Long work is under way.
    Progress {
        /// What it is.
        work: Work,
        /// The bytes done.
        done: u64,
        /// The bytes in all, where that is known.
        total: Option<u64>,
    },
    /// This listener was too slow, and has missed events.
    Lagged {
        /// How many.
        missed: u64,
    },
}

/// Work that reports its progress.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Work {
    /// Pulling an image.
    Pull,
    /// Saving a sandbox.
    Save,
    /// Restoring a snapshot.
    Restore,
}

/// A stream of [`Event`]s. A slow listener stalls nothing, and is told that it lagged. When Holdover
/// closes, the stream gives [`Error::Closed`] and ends.
pub struct Events(BoxStream<'static, Result<Event>>);

impl Stream for Events {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

/// Each tenant has its own channel, so that not even the count of missed events tells of another.
pub(crate) struct Publisher(Mutex<Option<Vec<Channel>>>);

struct Channel {
    /// `None` for listeners to every tenant.
    tenant: Option<String>,
    sender: broadcast::Sender<Event>,
}

impl Publisher {
    pub fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    pub fn publish(&self, scope: &Scope, kind: EventKind) {
        let event = Event { at: SystemTime::now(), scope: Some(scope.clone()), kind };
        if let Some(channels) = &mut *lock(&self.0) {
            // Sending fails when a channel's last listener has gone.
            channels.retain(|channel| {
                channel.tenant.as_ref().is_some_and(|tenant| tenant != scope.tenant())
                    || channel.sender.send(event.clone()).is_ok()
            });
        }
    }

    /// Like [`Self::publish`], with progress thinned out.
    pub fn throttled<'a>(&'a self, scope: &'a Scope) -> impl Fn(EventKind) + Send + Sync + 'a {
        let last = Mutex::new(Instant::now());
        move |kind| {
            let mut last = lock(&last);
            if !matches!(kind, EventKind::Progress { .. }) || last.elapsed() >= PROGRESS_INTERVAL {
                *last = Instant::now();
                self.publish(scope, kind);
            }
        }
    }

    pub fn subscribe(&self, tenant: Option<&str>) -> Events {
        let receiver = lock(&self.0).as_mut().map(|channels| {
            match channels.iter().find(|channel| channel.tenant.as_deref() == tenant) {
                Some(channel) => channel.sender.subscribe(),
                None => {
                    let (sender, receiver) = broadcast::channel(BACKLOG);
                    channels.push(Channel { tenant: tenant.map(str::to_owned), sender });
                    receiver
                }
            }
        });
        let events = futures_util::stream::unfold(receiver, async |receiver| {
            let mut receiver = receiver?;
            let event = match receiver.recv().await {
                Ok(event) => event,
                Err(RecvError::Lagged(missed)) => {
                    Event { at: SystemTime::now(), scope: None, kind: EventKind::Lagged { missed } }
                }
                Err(RecvError::Closed) => return None,
            };
            Some((Ok(event), Some(receiver)))
        });
        Events(events.chain(futures_util::stream::iter([Err(Error::Closed)])).boxed())
    }

    pub fn close(&self) {
        *lock(&self.0) = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_slow_listener_is_told_what_it_missed_of_its_own_tenant() {
        let publisher = Publisher::new();
        let (mut slow, quiet) =
            (publisher.subscribe(Some("busy")), publisher.subscribe(Some("quiet")));
        (0..BACKLOG + 7).for_each(|_| {
            publisher.publish(&Scope::new("a").in_tenant("busy"), EventKind::Deleted)
        });
        publisher.close();
        assert!(matches!(
            slow.next().await.unwrap().unwrap().kind,
            EventKind::Lagged { missed: 7 }
        ));
        assert_eq!(slow.count().await, BACKLOG + 1);
        for ended in [quiet, publisher.subscribe(None)] {
            assert!(matches!(ended.collect::<Vec<_>>().await[..], [Err(Error::Closed)]));
        }
    }
}
