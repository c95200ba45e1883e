//! `holdover mcp`: speaks MCP on standard input and output, and has the server run each tool.

use futures_util::FutureExt;
use rmcp::ServiceExt;

use super::Outcome;
use super::client::{Client, Fetch};
use crate::server::mcp::Server;
use crate::server::rest::wire;

pub async fn serve(client: &Client, scope: &str, template: Option<String>) -> Outcome {
    let (scope, query) = (client.scope(scope)?, wire::TemplateQuery { template });
    let server = Server::new(move |name, arguments| {
        let request = scope.at("tools", &name).map(|tool| tool.post("").query(&query));
        let call = async move { request?.json(&arguments).answer().await };
        call.map(|answer| answer.map_err(|failure| failure.to_string())).boxed()
    });
    let failed = |error: &dyn std::fmt::Display| {
        failure!("the MCP session failed: {error}; this command is for an MCP client to run")
    };
    let running = server.serve((tokio::io::stdin(), tokio::io::stdout())).await;
    running.map_err(|error| failed(&error))?.waiting().await.map_err(|error| failed(&error))?;
    Ok(())
}
