//! `holdover companion`: gives another program, such as the Python client, a server to use.
//!
//! It prints one line of JSON: a URL and a token, or a problem. If the server is its own, that runs
//! until standard input ends, as it does however the program dies. A failure to save is one more line.

use std::time::Duration;

use super::args::Global;
use super::connect::{self, Needs};
use super::{FAILED, Failure, Outcome, Signals, output};
use crate::model::Error;
use crate::server::problem::Problem;

/// A request that was on its way may yet be given a lease, so abandoning is repeated.
const ABANDON_INTERVAL: Duration = Duration::from_millis(100);

pub async fn accompany(global: &Global) -> Outcome<i32> {
    let problem = match serve(global).await {
        Ok(()) => return Ok(0),
        Err(Failure::Library(error)) => Problem::from(error),
        Err(other) => Error::settings(other.to_string()).into(),
    };
    // If the program has gone, standard error is the only place left to say it.
    tell(&problem).map(|()| FAILED).map_err(|_| Failure::Refused(problem))
}

fn tell(message: &impl serde::Serialize) -> Outcome {
    output::print(format!("{}\n", serde_json::json!(message)))
}

async fn serve(global: &Global) -> Outcome {
    let mut signals = Signals::listen()?;
    let connection = connect::connect(global, Needs::ManySandboxes).await?;
    let told = tell(&connection.server);
    let Some((api, server)) = connection.own else { return told };
    let sessions = &api.sessions;
    let abandon_once_orphaned = async {
        // A read that fails also means that the program has gone.
        drop(tokio::io::copy(&mut tokio::io::stdin(), &mut tokio::io::sink()).await);
        let abandon = async {
            loop {
                sessions.abandon_all();
                tokio::time::sleep(ABANDON_INTERVAL).await;
            }
        };
        tokio::select! {
            closed = sessions.holdover.close() => closed,
            never = abandon => never,
        }
    };
    // When both get SIGTERM, the program still has its holds to finish, and closing waits for them.
    let close_on_signal = async {
        signals.next().await;
        sessions.holdover.close().await
    };
    let closed = tokio::select! {
        closed = abandon_once_orphaned => closed,
        closed = close_on_signal => closed,
    };
    // The last answers, such as receipts, are still on their way.
    let served = server.await.map_err(|error| failure!("the server crashed: {error}"))?;
    Ok(closed.and(served).map(drop)?)
}
