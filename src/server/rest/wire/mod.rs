//! The requests and answers that are not simply one of the library's own types. Their comments are
//! the OpenAPI document's descriptions, and docs/openapi.json guards their shapes.

mod exec;
mod files;
mod leases;
mod operations;
mod scopes;

pub use exec::*;
pub use files::*;
pub use leases::*;
pub use operations::*;
pub use scopes::*;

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
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        $item
    )*};
}

use {answer, query, request};
