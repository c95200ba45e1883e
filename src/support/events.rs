//! Delivers events to whoever listens, without letting a slow listener stall anything.

use std::pin::Pin;
use std::sync::Mutex;
use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use holdover_actors::Scope;
use tokio::sync::broadcast::{self, error::RecvError};

use crate::model::{Error, Event, EventKind, Result};
use crate::support::runtime::lock;

/// How far a listener may fall behind before it misses events.
const BACKLOG: usize = 1024;

/// Work that ends sooner reports no progress, and longer work reports no more often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

/// A stream of [`Event`]s. A slow listener stalls nothing, and is told that it lagged. When Holdover
/// closes, the stream gives [`Error::Closed`] and ends.
pub struct Events(BoxStream<'static, Result<Event>>);

impl Stream for Events {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

/// Each tenant has its own channel, so that even a count of missed events reveals nothing of
/// another.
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

    /// Like [`Self::publish`], but limits the rate of progress events.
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
