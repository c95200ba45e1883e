use super::{Receipt, answer, query, timestamp};
use crate::model::{Error, EventKind, Work};

query! {
    pub struct EventsQuery {
        /// Only this scope's events.
        pub scope: Option<String>,
        /// Also the progress of long pulls, saves and restores.
        #[serde(default)]
        pub progress: bool,
    }
}

answer! {
    pub struct Event {
        #[schema(format = DateTime)]
        pub at: String,
        pub scope: Option<String>,
        #[serde(flatten)]
        pub details: Details,
    }

    #[serde(tag = "type", rename_all = "snake_case")]
    pub enum Details {
        LeaseStarted { start: String },
        LeaseEnded { reason: String, abandoned_holds: Vec<String> },
        Saved(Receipt),
        SaveFailed(Failure),
        StartFailed(Failure),
        ContainerDied(Failure),
        ServiceFailed { name: String, code: String, detail: String },
        SandboxEnded { reason: String },
        DiskFilled { used: u64 },
        EgressRefused { host: String, port: u16, reason: String },
        TookOver,
        Rescued { snapshot: u64 },
        CaughtUp { snapshot: u64 },
        Deleted,
        StarterImage { image: String, instead_of: String },
        Progress { work: String, done: u64, total: Option<u64> },
        Lagged { missed: u64 },
    }

    pub struct Failure {
        pub code: String,
        pub detail: String,
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { code: error.code().into(), detail: error.to_string() }
    }
}

impl From<crate::model::Event> for Event {
    fn from(event: crate::model::Event) -> Self {
        let details = match event.kind {
            EventKind::LeaseStarted { start } => Details::LeaseStarted { start: start.to_string() },
            EventKind::LeaseEnded { reason, abandoned_holds } => {
                Details::LeaseEnded { reason: reason.to_string(), abandoned_holds }
            }
            EventKind::Saved(receipt) => Details::Saved(receipt.into()),
            EventKind::SaveFailed(error) => Details::SaveFailed(error.into()),
            EventKind::StartFailed(error) => Details::StartFailed(error.into()),
            EventKind::ContainerDied(error) => Details::ContainerDied(error.into()),
            EventKind::ServiceFailed { name, error } => Details::ServiceFailed {
                name,
                code: error.code().into(),
                detail: error.to_string(),
            },
            EventKind::SandboxEnded { reason } => {
                Details::SandboxEnded { reason: reason.to_string() }
            }
            EventKind::DiskFilled { used } => Details::DiskFilled { used },
            EventKind::EgressRefused { host, port, reason } => {
                Details::EgressRefused { host, port, reason }
            }
            EventKind::TookOver => Details::TookOver,
            EventKind::Rescued { snapshot } => Details::Rescued { snapshot },
            EventKind::CaughtUp { snapshot } => Details::CaughtUp { snapshot },
            EventKind::Deleted => Details::Deleted,
            EventKind::StarterImage { image, instead_of } => {
                Details::StarterImage { image, instead_of }
            }
            EventKind::Progress { work, done, total } => {
                let work = match work {
                    Work::Pull => "pull",
                    Work::Save => "save",
                    Work::Restore => "restore",
                };
                Details::Progress { work: work.into(), done, total }
            }
            EventKind::Lagged { missed } => Details::Lagged { missed },
        };
        Self { at: timestamp(event.at), scope: event.scope.map(|scope| scope.to_string()), details }
    }
}
