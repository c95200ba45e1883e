//! Turns errors into HTTP responses, and gives each kind its status.

use std::fmt;

use actix_web::http::{StatusCode, header};
use actix_web::{HttpResponse, ResponseError};
use serde::{Deserialize, Serialize};

use crate::model::{Error, FileErrorKind};

/// The header with which a closing replica says that it did nothing with a request.
pub const UNSTARTED: &str = "holdover-unstarted";

/// An error, in the form of RFC 9457.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Problem {
    /// Always `about:blank`. Go by `code`.
    #[serde(rename = "type")]
    pub kind: String,
    /// The name of the HTTP status.
    pub title: String,
    /// The HTTP status.
    pub status: u16,
    /// The stable name of this kind of error.
    pub code: String,
    /// The cause and the way out.
    pub detail: String,
    /// What the command of a one-request turn gave, if it ran and only the save failed. Repeating
    /// the request would run it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "server", schema(value_type = Option<crate::server::rest::wire::ExecAnswer>))]
    pub result: Option<Box<serde_json::Value>>,
    /// Whether the replica that forwarded the request may serve it instead.
    #[serde(skip)]
    pub(crate) is_unstarted: bool,
}

impl Problem {
    /// A problem of your own, in the same form.
    pub fn new(status: StatusCode, code: &str, detail: impl Into<String>) -> Self {
        let (kind, title) =
            ("about:blank".into(), status.canonical_reason().unwrap_or("Error").into());
        let (status, code, detail) = (status.as_u16(), code.into(), detail.into());
        Self { kind, title, status, code, detail, result: None, is_unstarted: false }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        Self::new(error.status_code(), error.code(), error.to_string())
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.detail)
    }
}

impl ResponseError for Problem {
    fn status_code(&self) -> StatusCode {
        StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
    }

    fn error_response(&self) -> HttpResponse {
        let mut response = HttpResponse::build(self.status_code());
        match self.status_code() {
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE
                if self.result.is_none() =>
            {
                response.insert_header((header::RETRY_AFTER, "1"))
            }
            StatusCode::UNAUTHORIZED => {
                response.insert_header((header::WWW_AUTHENTICATE, "Bearer"))
            }
            _ => &mut response,
        };
        if self.is_unstarted {
            response.insert_header((UNSTARTED, "1"));
        }
        response.content_type("application/problem+json").json(self)
    }
}

impl ResponseError for Error {
    fn status_code(&self) -> StatusCode {
        use FileErrorKind::*;
        match self {
            Self::InvalidScope(_)
            | Self::InvalidRequest(_)
            | Self::CannotNarrow(_)
            | Self::InvalidPattern(_)
            | Self::UnknownTemplate(_)
            | Self::TemplateRemoved(_)
            | Self::Source(_) => StatusCode::BAD_REQUEST,
            Self::File { kind: PermissionDenied, .. } | Self::QuotaExceeded { .. } => {
                StatusCode::FORBIDDEN
            }
            Self::File { kind: NotFound, .. }
            | Self::ProcessNotFound(_)
            | Self::PreviewNotFound
            | Self::ScopeNotFound(_)
            | Self::SnapshotNotFound(_) => StatusCode::NOT_FOUND,
            Self::ScopeBusy(_)
            | Self::NoRoom
            | Self::Unsaved(_)
            | Self::UnsavedElsewhere(_)
            | Self::TemplateMismatch { .. }
            | Self::File { kind: AlreadyExists | WrongKind, .. }
            | Self::EditMismatch(_)
            | Self::ContainerUnusable(_)
            | Self::ProcessExists(_)
            | Self::KernelUnavailable(_)
            | Self::SaveCancelled
            | Self::WouldDropFiles { .. }
            | Self::ScopeExists(_) => StatusCode::CONFLICT,
            Self::LeaseEnded(_) | Self::SandboxLost { .. } => StatusCode::GONE,
            Self::PathNotSaved(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Self::QueueFull | Self::Exhausted(_) => StatusCode::TOO_MANY_REQUESTS,
            Self::ConnectionLost(_)
            | Self::PortClosed(_)
            | Self::PortFailed(_)
            | Self::ServiceFailed(_)
            | Self::Guest(_)
            | Self::Engine { .. }
            | Self::Setup(_)
            | Self::SetupCommand { .. }
            | Self::IsolationUnavailable(_)
            | Self::Image(_) => StatusCode::BAD_GATEWAY,
            Self::EngineUnavailable(_)
            | Self::Store { .. }
            | Self::Catalog(_)
            | Self::OwnershipLost
            | Self::Closed
            | Self::ShutdownTimedOut => StatusCode::SERVICE_UNAVAILABLE,
            Self::TimedOut { .. } => StatusCode::GATEWAY_TIMEOUT,
            Self::OverLimit(_) | Self::File { kind: NoSpace, .. } => {
                StatusCode::INSUFFICIENT_STORAGE
            }
            Self::Settings(_)
            | Self::Corrupt(_)
            | Self::NewerFormat { .. }
            | Self::NotAllSaved(_)
            | Self::TaskPanicked(_)
            | Self::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }

    fn error_response(&self) -> HttpResponse {
        Problem::from(self.clone()).error_response()
    }
}
