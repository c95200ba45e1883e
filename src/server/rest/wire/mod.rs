//! The shapes of requests and answers. Their comments are the OpenAPI document's descriptions.

mod events;
mod exec;
mod files;
mod leases;
mod operations;
mod scopes;
mod tools;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use events::*;
pub use exec::*;
pub use files::*;
pub use leases::*;
pub use operations::*;
pub use scopes::*;
pub use tools::*;

/// Declares a request's body. It refuses fields that it does not know.
macro_rules! request {
    ($($item:item)*) => {$(
        #[derive(Default, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        #[serde(deny_unknown_fields)]
        $item
    )*};
}

/// Declares a request's query.
macro_rules! query {
    ($($item:item)*) => {$(
        #[derive(Default, serde::Serialize, serde::Deserialize, utoipa::IntoParams)]
        #[serde(deny_unknown_fields)]
        #[into_params(parameter_in = Query)]
        $item
    )*};
}

/// Declares an answer's body.
macro_rules! answer {
    ($($item:item)*) => {$(
        #[derive(Debug, Clone, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        $item
    )*};
}

use {answer, query, request};

/// RFC 3339. A file's time can be anything, so it is brought within the years that this can show.
fn timestamp(time: SystemTime) -> String {
    let latest = UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(time.clamp(UNIX_EPOCH, latest)).to_string()
}
