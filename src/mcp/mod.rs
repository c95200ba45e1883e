//! The Model Context Protocol: one scope's sandbox, as tools for a model.

mod arguments;
mod clip;
mod tools;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    JsonObject, ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};

use crate::http::wire::ToolAnswer;
pub use tools::Tools;

const INSTRUCTIONS: &str = "These tools act on a Linux sandbox of your own. Relative paths start at /workspace. \
    Its files, installed packages included, are saved after every call and are still there in later sessions.";

type Call =
    dyn Fn(String, JsonObject) -> BoxFuture<'static, Result<ToolAnswer, String>> + Send + Sync;

/// Speaks the protocol, and leaves the tools' work to a function: [`Tools`], here or in a server.
#[derive(Clone)]
pub struct Server(Arc<Call>);

impl Server {
    pub fn new(
        call: impl Fn(String, JsonObject) -> BoxFuture<'static, Result<ToolAnswer, String>>
        + Send
        + Sync
        + 'static,
    ) -> Self {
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
            return Err(ErrorData::invalid_params(
                format!("there is no tool {:.100?}", request.name),
                None,
            ));
        }
        let call = self.0(request.name.into_owned(), request.arguments.unwrap_or_default());
        let answer = context
            .ct
            .run_until_cancelled(call)
            .await
            .unwrap_or(Err("the call was cancelled".into()));
        // A failure is a result too, since the model can often mend it.
        let ToolAnswer { text, is_error } =
            answer.unwrap_or_else(|text| ToolAnswer { text, is_error: true });
        let content = vec![ContentBlock::text(text)];
        Ok(if is_error { CallToolResult::error(content) } else { CallToolResult::success(content) }
            .into())
    }
}
