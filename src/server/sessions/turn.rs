//! A whole turn in one request: acquire, do the work, release, and wait for the save.

use actix_web::http::StatusCode;
use holdover_actors::Receipt;

use super::idempotency::Ticket;
use super::shares::Slot;
use super::{Answer, Resource};
use crate::api::{Acquire, Lease, Sandbox};
use crate::model::{Error, Result};
use crate::server::problem::Problem;

/// Dropping it releases the scope.
pub struct Turn {
    pub lease: Lease,
    /// Keep a clone for as long as the turn's output is in memory.
    pub slot: Slot,
}

pub enum Finished<T> {
    Saved(T, Receipt),
    /// The work failed, and either the save worked or it failed for the same reason.
    Failed(Error),
    /// The save failed. The caller must still be told what the work did, or it would repeat it.
    Unsaved(Result<T>, Problem),
}

impl Turn {
    /// Waits for the scope, and only then spends the request's key.
    pub async fn begin(acquire: Acquire, ticket: &mut Ticket) -> Answer<Self> {
        let lease = ticket.acquire(acquire).await?;
        let slot = ticket.caller.take(Resource::Command, 1).await?;
        ticket.commit_durably(&lease).await?;
        Ok(Self { lease, slot })
    }

    pub async fn run<T, F: Future<Output = Result<T>>>(
        self,
        work: impl FnOnce(Sandbox) -> F,
    ) -> Finished<T> {
        match (work(Sandbox::clone(&self.lease)).await, self.save().await) {
            (Ok(done), Ok(receipt)) => Finished::Saved(done, receipt),
            (Err(error), Ok(_)) => Finished::Failed(error),
            (Err(error), Err(unsaved)) if error.code() == unsaved.code => Finished::Failed(error),
            (done, Err(unsaved)) => Finished::Unsaved(done, unsaved),
        }
    }

    pub async fn save(self) -> Answer<Receipt> {
        self.lease.release().await.map_err(unsaved)
    }
}

/// A save that failed is the server's failure, whatever its cause.
pub fn unsaved(error: Error) -> Problem {
    match Problem::from(error) {
        problem if problem.status >= 500 => problem,
        problem => Problem::new(StatusCode::BAD_GATEWAY, &problem.code, problem.detail),
    }
}
