//! Tells why a pull failed. The engine answers 500 to most causes, so only its words tell them apart.

use bollard::errors::Error as DockerError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    /// No answer came from the registry.
    Unreachable,
    /// The registry has no such image, or does not let this user have it.
    Refused,
    /// A rate limit, an outage or a broken download. So is any cause that is not known.
    Transient,
}

/// The first that matches decides. An HTTP status proves that a registry answered, whatever else is said.
const SIGNS: [(Failure, &[&str]); 5] = [
    (Failure::Transient, &["toomanyrequests", "too many requests", "rate limit"]),
    (Failure::Refused, &["401 unauthorized", "403 forbidden", "404 not found", "unauthorized:"]),
    (Failure::Transient, &["http status", "unexpected status", "status code", ": 50"]),
    (
        Failure::Unreachable,
        &[
            // The first request of Docker and Podman, and any of containerd, got no answer.
            "/v2/\": ",
            "/v2/: ",
            "failed to do request",
            "dial tcp",
            "no such host",
            "unreachable",
            "refused",
            "while waiting for connection",
        ],
    ),
    (
        Failure::Refused,
        &["denied", "not found", "manifest unknown", "credentials", "unauthorized", "no match"],
    ),
];

impl Failure {
    /// `has_begun` says that the registry had answered before the error came.
    pub fn of(error: &DockerError, has_begun: bool) -> Self {
        match error {
            _ if has_begun => Self::Transient,
            DockerError::DockerResponseServerError { status_code: 400..=404, .. } => Self::Refused,
            DockerError::DockerResponseServerError { status_code: 500, message }
            | DockerError::DockerStreamError { error: message } => Self::from_words(message),
            _ => Self::Transient,
        }
    }

    fn from_words(message: &str) -> Self {
        let message = message.to_lowercase();
        SIGNS
            .iter()
            .find(|(_, signs)| signs.iter().any(|sign| message.contains(sign)))
            .map_or(Self::Transient, |(failure, _)| *failure)
    }
}

#[cfg(test)]
mod tests {
    use super::Failure::{self, *};

    #[test]
    fn the_words_of_docker_containerd_and_podman_are_told_apart() {
        let cases = [
            (Unreachable, r#"Get "https://r.test/v2/": dial tcp: lookup r.test: no such host"#),
            (Unreachable, r#"Get "https://r.test/v2/": context deadline exceeded"#),
            (Unreachable, "Get https://r.test/v2/: Forbidden"),
            (Unreachable, r#"failed to do request: Head "https://r.test/v2/a/manifests/b": EOF"#),
            (Unreachable, "pinging container registry r.test: dial tcp: permission denied"),
            (Transient, "toomanyrequests: You have reached your pull rate limit"),
            (Transient, r#"Get "https://r.test/v2/": received unexpected HTTP status: 503"#),
            (Transient, "unexpected status from HEAD request to https://r.test/: 502 Bad Gateway"),
            (Transient, r#"Head "https://r.test/a": Get "https://auth.r.test/token": EOF"#),
            (Transient, "unknown: the service is down"),
            (Transient, "no space left on device"),
            (Refused, "unexpected status from HEAD request to https://r.test/: 403 Forbidden"),
            (Refused, r#"Get "https://r.test/v2/": unauthorized: incorrect username or password"#),
            (Refused, r#"Head "https://r.test/v2/a/manifests/b": no basic auth credentials"#),
            (Refused, "manifest for a:b not found: manifest unknown"),
        ];
        for (failure, message) in cases {
            assert_eq!(Failure::from_words(message), failure, "{message}");
        }
    }
}
