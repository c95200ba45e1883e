//! Closes Holdover before a gateway's workers end.

use tokio::signal::unix::{SignalKind, signal};

use crate::api::Holdover;

/// For [`HttpServer::shutdown_signal`](actix_web::HttpServer::shutdown_signal): waits for SIGTERM,
/// SIGINT or SIGQUIT, closes Holdover, and only then lets the server stop.
///
/// A task that a handler has spawned dies with its worker, and its write with it. This way the
/// workers run on until every lease and hold has ended and been saved. Meanwhile a request for a
/// new lease gets 503. [`Holdover::close`] gives the outcome afterwards.
pub async fn close_on_signal(holdover: Holdover) {
    let next = async |kind| match signal(kind) {
        Ok(mut signals) => signals.recv().await.unwrap_or_default(),
        Err(error) => tracing::error!(%error, "closing, since signals cannot be waited for"),
    };
    tokio::select! {
        () = next(SignalKind::terminate()) => {}
        () = next(SignalKind::interrupt()) => {}
        () = next(SignalKind::quit()) => {}
        () = holdover.closing() => {}
    }
    if let Err(error) = holdover.close().await {
        tracing::error!(%error, "Holdover did not close cleanly");
    }
}
