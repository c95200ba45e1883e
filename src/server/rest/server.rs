//! Runs the API as a server of its own.

use std::net::TcpListener;

use actix_web::{App, HttpServer};

use super::Api;
use crate::model::{CloseReport, Error, Result};

/// How long the last answers have to reach their clients.
const LAST_ANSWERS_SECONDS: u64 = 2;

/// Serves `api` until `shutdown` ends or Holdover is closed, and then closes Holdover.
///
/// It goes on answering while Holdover closes, so that open leases and holds can finish, and
/// requests that it passes on to other replicas too. It installs no signal handler: pass a future
/// that waits for the signals that you choose.
pub async fn serve(
    api: Api,
    listener: TcpListener,
    shutdown: impl Future<Output = ()>,
) -> Result<CloseReport> {
    let sessions = api.sessions.clone();
    let holdover = &sessions.holdover;
    let failed = |error| Error::Settings(format!("the HTTP server failed: {error}").into());
    let workers = std::thread::available_parallelism().map_or(1, usize::from).min(8);
    let app = move || {
        let app = App::new();
        #[cfg(feature = "e2b")]
        let app = app.service(api.e2b());
        app.service(api.previews()).service(api.mount(""))
    };
    let server = HttpServer::new(app)
        .workers(workers)
        .disable_signals()
        // Otherwise the handler of a client that has gone would keep running.
        .h1_allow_half_closed(false)
        .tcp_nodelay(true)
        .keep_alive(std::time::Duration::from_secs(75))
        .shutdown_timeout(LAST_ANSWERS_SECONDS)
        .listen(listener)
        .map(HttpServer::run);
    let mut server = match server {
        Ok(server) => server,
        Err(error) => return holdover.close().await.and(Err(failed(error))),
    };
    let handle = server.handle();
    let close = async {
        tokio::select! {
            () = shutdown => {}
            () = holdover.closing() => {}
        }
        #[cfg(feature = "postgres")]
        let deadline = {
            let allowed = holdover.current_settings().shutdown_timeout;
            let last_answers = std::time::Duration::from_secs(LAST_ANSWERS_SECONDS);
            tokio::time::Instant::now() + allowed - last_answers.min(allowed / 4)
        };
        let report = holdover.close().await;
        #[cfg(feature = "postgres")]
        sessions.drain.finish(deadline).await;
        report
    };
    tokio::select! {
        report = close => {
            let ((), stopped) = tokio::join!(handle.stop(true), server);
            stopped.map_err(failed).and(report)
        }
        ended = &mut server => holdover.close().await.and_then(|report| ended.map(|()| report).map_err(failed)),
    }
}
