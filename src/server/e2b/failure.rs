//! Errors in the forms that E2B's SDKs read.

use std::fmt;

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, ResponseError};
use serde_json::{Value, json};

use crate::model::Error;
use crate::server::problem::Problem;

pub type Reply<T = HttpResponse> = Result<T, Failure>;

const GONE: &str = "sandbox_not_found";

#[derive(Debug, Clone)]
pub struct Failure(pub Problem);

pub fn failure(status: StatusCode, code: &str, message: impl Into<String>) -> Failure {
    Failure(Problem::new(status, code, message))
}

pub fn invalid(message: impl Into<String>) -> Failure {
    Error::InvalidRequest(message.into()).into()
}

pub fn not_found(what: impl fmt::Display) -> Failure {
    failure(StatusCode::NOT_FOUND, "not_found", format!("{what} was not found"))
}

pub fn unsupported(what: impl fmt::Display) -> Failure {
    let message =
        format!("Holdover does not support {what}; its docs/e2b.md says what to use instead");
    failure(StatusCode::NOT_IMPLEMENTED, "unsupported", message)
}

/// For a call into a sandbox. The SDKs look for this status, and for these words.
pub fn gone() -> Failure {
    let message = "The sandbox was not found: it is paused, or the sandbox was killed or reached its end of life";
    failure(StatusCode::BAD_GATEWAY, GONE, message)
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self(problem)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self(error.into())
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl Failure {
    pub fn body(&self) -> Value {
        json!({"code": self.status_code().as_u16(), "message": self.0.detail})
    }

    /// As the Connect protocol has it.
    pub fn connect_body(&self) -> Value {
        let code = match (self.0.status, self.0.code.as_str()) {
            (_, GONE) => "unavailable",
            (_, "file_exists") => "already_exists",
            (400 | 415, _) | (_, "wrong_file_kind") => "invalid_argument",
            (401, _) => "unauthenticated",
            (403, _) => "permission_denied",
            (404, _) => "not_found",
            (409, _) => "failed_precondition",
            (410, _) => "aborted",
            (413 | 429 | 507, _) => "resource_exhausted",
            (501, _) => "unimplemented",
            (504, _) => "deadline_exceeded",
            _ => "internal",
        };
        json!({"code": code, "message": self.0.detail})
    }
}

impl ResponseError for Failure {
    /// The SDKs take any 502 for a sandbox that has gone, and repeat a request that gets one.
    fn status_code(&self) -> StatusCode {
        match (self.0.status_code(), self.0.code.as_str()) {
            (StatusCode::BAD_GATEWAY, GONE | "port_closed" | "port_failed") => {
                StatusCode::BAD_GATEWAY
            }
            (StatusCode::BAD_GATEWAY, _) => StatusCode::INTERNAL_SERVER_ERROR,
            (_, "wrong_file_kind") => StatusCode::BAD_REQUEST,
            (status, _) => status,
        }
    }

    fn error_response(&self) -> HttpResponse {
        HttpResponse::build(self.status_code()).json(self.body())
    }
}
