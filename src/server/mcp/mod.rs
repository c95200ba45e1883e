//! The Model Context Protocol: one scope's sandbox, as tools for a model.

mod arguments;
mod cells;
mod clip;
pub mod http;
mod shell;
mod tools;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    JsonObject, ListToolsResult, PaginatedRequestParams, ProgressNotificationParam,
    ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde::{Deserialize, Serialize};
pub use tools::Tools;

const CANCELLED: &str = "the call was cancelled";

const INSTRUCTIONS: &str = "These tools act on a Linux sandbox of your own. Relative paths start at /workspace. \
    Its files, installed packages included, are saved after every call and are still there in later sessions.";

/// Clients give up on a call that is silent for a minute or less.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// The result of a tool.
#[derive(Serialize, Deserialize, utoipa::ToSchema)]
pub struct ToolAnswer {
    /// What to show the model.
    pub text: String,
    /// What `run_code` drew, to show after the text.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<ToolImage>,
    pub is_error: bool,
}

#[derive(Serialize, Deserialize, utoipa::ToSchema)]
pub struct ToolImage {
    pub mime_type: String,
    /// In base64.
    pub data: String,
}

impl ToolAnswer {
    fn new(text: String, is_error: bool) -> Self {
        Self { text, images: Vec::new(), is_error }
    }
}

type Reply = BoxFuture<'static, Result<ToolAnswer, String>>;

/// Speaks the protocol, and leaves the tools' work to a function: [`Tools`], here or in a server.
#[derive(Clone)]
pub struct Server(Arc<dyn Fn(String, JsonObject) -> Reply + Send + Sync>);

impl Server {
    pub fn new(call: impl Fn(String, JsonObject) -> Reply + Send + Sync + 'static) -> Self {
        Self(Arc::new(call))
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("holdover", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    fn get_tool(&self, name: &str) -> Option<Tool> {
        arguments::described().into_iter().find(|tool| tool.name == name)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult::with_all_items(arguments::described()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        if self.get_tool(&request.name).is_none() {
            let message = format!("there is no tool {:.100?}", request.name);
            return Err(ErrorData::invalid_params(message, None));
        }
        let call = self.0(request.name.into_owned(), request.arguments.unwrap_or_default());
        let answer = tokio::select! {
            answer = call => answer,
            () = context.ct.cancelled() => Err(CANCELLED.into()),
            Err(error) = report_progress(&context) => Err(format!("the client has gone: {error}")),
        };
        // A failure is a result too, since the model can often correct its call.
        let ToolAnswer { text, images, is_error } =
            answer.unwrap_or_else(|text| ToolAnswer::new(text, true));
        let images = images.into_iter().map(|it| ContentBlock::image(it.data, it.mime_type));
        let content = [ContentBlock::text(text)].into_iter().chain(images).collect();
        Ok(if is_error { CallToolResult::error(content) } else { CallToolResult::success(content) }
            .into())
    }
}

/// Tells a client that asked for progress how many seconds its call has taken, for as long as it can.
async fn report_progress(context: &RequestContext<RoleServer>) -> Result<(), rmcp::ServiceError> {
    let Some(token) = context.meta.get_progress_token() else { return Ok(()) };
    let begun = tokio::time::Instant::now();
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let seconds = begun.elapsed().as_secs();
        let progress = ProgressNotificationParam::new(token.clone(), seconds as f64);
        let progress = progress.with_message(format!("still working after {seconds} s"));
        context.peer.notify_progress(progress).await?;
    }
}
