//! `holdover mcp`.

use futures_util::FutureExt;
use rmcp::ServiceExt;

use super::client::{Client, Fetch, scope_path, segment};
use super::{Failure, Outcome, Signals};
use crate::server::mcp::Server;
use crate::server::rest::wire;

pub async fn serve(
    client: &Client,
    scope: &str,
    template: Option<String>,
    signals: &mut Signals,
) -> Outcome {
    let (client, tools, query) =
        (client.clone(), scope_path(scope, "/tools")?, wire::ToolQuery { template });
    let server = Server::new(move |name, arguments| {
        let request = segment(&name)
            .map(|name| client.post(&format!("{tools}/{name}")).query(&query).json(&arguments));
        async move { request?.answer().await }
            .map(|answer| answer.map_err(|failure| failure.to_string()))
            .boxed()
    });
    let failed = |error: &dyn std::fmt::Display| {
        Failure::Other(format!(
            "the MCP session failed: {error}; this command is for an MCP client to run"
        ))
    };
    let session = async {
        let running = server
            .serve((tokio::io::stdin(), tokio::io::stdout()))
            .await
            .map_err(|error| failed(&error))?;
        running.waiting().await.map(drop).map_err(|error| failed(&error))
    };
    signals.interrupt(session).await
}
