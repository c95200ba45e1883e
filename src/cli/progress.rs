//! Shows a scope's long pulls, saves and restores, and the news that its user must hear.

use std::sync::{Arc, Mutex};

use indicatif::{ProgressBar, ProgressStyle};
use tokio_util::task::AbortOnDropHandle;

use super::client::{Client, Fetch};
use super::{Outcome, say};
use crate::server::rest::wire::{Details, Event, EventsQuery};
use crate::support::runtime::lock;

/// Bars are drawn only on a terminal.
pub struct Progress {
    bar: Arc<Bar>,
    _listener: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Bar(Mutex<Option<(String, ProgressBar)>>);

impl Progress {
    pub async fn follow(client: &Client, scope: &str) -> Outcome<Self> {
        let mut events = client
            .get("/v1/events")
            .query(&EventsQuery { scope: Some(scope.into()), progress: true })
            .events()
            .await?;
        let bar = Arc::new(Bar::default());
        let shown = bar.clone();
        // If the stream breaks, so does the request that this accompanies, which says why.
        let listener = tokio::spawn(async move {
            while let Ok(event) = events.next().await.and_then(|sent| sent.parse::<Event>()) {
                shown.tell(event.details);
            }
        });
        Ok(Self { bar, _listener: AbortOnDropHandle::new(listener) })
    }

    pub fn clear(&self) {
        self.bar.clear();
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Bar {
    fn clear(&self) {
        lock(&self.0).take().inspect(|(_, bar)| bar.finish_and_clear());
    }

    fn tell(&self, details: Details) {
        if let Details::Progress { work, done, total } = details {
            return self.advance(work, done, total);
        }
        self.clear();
        match details {
            Details::StarterImage { instead_of, .. } => {
                say(format_args!(
                    "{instead_of} cannot be pulled, so this sandbox uses a starter image made from this host's own tools; set `sandbox.image` for another"
                ));
            }
            Details::DiskFilled { used } => say(format_args!(
                "the sandbox kept filling the disk ({}), so its processes were killed",
                bytesize::ByteSize(used)
            )),
            Details::EgressRefused { reason, .. } => say(reason),
            Details::ServiceFailed { name, detail, .. } => {
                say(format_args!("the service {name} failed: {detail}"))
            }
            _ => {}
        }
    }

    fn advance(&self, work: String, done: u64, total: Option<u64>) {
        let mut slot = lock(&self.0);
        slot.take_if(|(shown, _)| *shown != work).inspect(|(_, bar)| bar.finish_and_clear());
        let (_, bar) = slot.get_or_insert_with(|| {
            let template = if total.is_some() {
                "{msg:8} [{bar:30}] {bytes} of {total_bytes}"
            } else {
                "{msg:8} {bytes} ({bytes_per_sec})"
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar())
                .progress_chars("=> ");
            (
                work.clone(),
                ProgressBar::no_length()
                    .with_style(style)
                    .with_message(crate::model::printable(&work)),
            )
        });
        total.inspect(|total| bar.set_length(*total));
        bar.set_position(done);
    }
}
