//! Shows a scope's long pulls, saves and restores, and the events that its user should know of.

use std::sync::{Arc, Mutex};

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::Outcome;
use super::client::{Client, Fetch};
use super::output::{size, text};
use crate::model::printable;
use crate::server::rest::wire::EventsQuery;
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
        let query = EventsQuery { scope: Some(scope.into()), progress: true };
        let mut events = client.get("/v1/events").query(&query).events().await?;
        let bar = Arc::new(Bar::default());
        let shown = bar.clone();
        // If the stream breaks, so does the request that this accompanies, which says why.
        let listener = tokio::spawn(async move {
            while let Ok(event) = events.next().await.and_then(|sent| sent.parse()) {
                shown.tell(&event);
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

    fn tell(&self, event: &Value) {
        let (field, number) = (|name| text(&event[name]), |name| event[name].as_u64());
        if event["type"] == "progress" {
            return self.advance(field("work"), number("done").unwrap_or(0), number("total"));
        }
        self.clear();
        match field("type").as_str() {
            "starter_image" => say!(
                "{} cannot be pulled, so this sandbox uses a starter image made from this host's own tools; set `sandbox.image` for another",
                field("instead_of")
            ),
            "disk_filled" => say!(
                "the sandbox kept filling the disk ({}), so its processes were killed",
                size(number("used").unwrap_or(0))
            ),
            "egress_refused" => say!("{}", field("reason")),
            "service_failed" => say!("the service {} failed: {}", field("name"), field("detail")),
            _ => {}
        }
    }

    fn advance(&self, work: String, done: u64, total: Option<u64>) {
        let mut slot = lock(&self.0);
        slot.take_if(|(shown, _)| *shown != work).inspect(|(_, bar)| bar.finish_and_clear());
        let (_, bar) = slot.get_or_insert_with(|| {
            let template = match total {
                Some(_) => "{msg:8} [{bar:30}] {bytes} of {total_bytes}",
                None => "{msg:8} {bytes} ({bytes_per_sec})",
            };
            let style = ProgressStyle::with_template(template)
                .unwrap_or_else(|_| ProgressStyle::default_bar());
            let bar = ProgressBar::no_length().with_style(style.progress_chars("=> "));
            (work.clone(), bar.with_message(printable(&work)))
        });
        total.inspect(|total| bar.set_length(*total));
        bar.set_position(done);
    }
}
