//! Finds what `docker login` stored for an image's registry.
//!
//! No error here quotes the file or a helper's output, and no type prints its secret.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bollard::auth::DockerCredentials;
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::Command;

use crate::engine::docker::client::config_dir;

/// The name under which the credentials for images that name no registry are stored.
const DEFAULT_REGISTRY: &str = "https://index.docker.io/v1/";
/// A helper gives this user's name with an identity token.
const TOKEN_USER: &str = "<token>";
const MAX_ANSWER: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error("cannot read {0:?}: {1}")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0:?} is malformed")]
    Malformed(PathBuf),
    #[error("cannot run {0:?}: {1}")]
    HelperUnusable(String, std::io::Error),
    #[error("{0:?} failed")]
    HelperFailed(String),
    #[error("{0:?} gave no answer in time")]
    HelperSilent(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    auths: Option<BTreeMap<String, DockerCredentials>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HelperAnswer {
    username: String,
    secret: String,
}

/// Looks anew for each pull, since a registry's tokens expire.
pub async fn find(
    image: &str,
    timeout: Duration,
) -> Result<Option<DockerCredentials>, CredentialError> {
    let (path, registry) = (config_dir().join("config.json"), registry_of(image));
    if !tokio::fs::try_exists(&path).await.unwrap_or(false) {
        return Ok(None);
    }
    let text = tokio::fs::read(&path)
        .await
        .map_err(|error| CredentialError::Unreadable(path.clone(), error))?;
    if text.trim_ascii().is_empty() {
        return Ok(None);
    }
    let malformed = || CredentialError::Malformed(path.clone());
    let config: Config = serde_json::from_slice(&text).map_err(|_| malformed())?;
    let helper = take(config.cred_helpers, registry).or(config.creds_store);
    let found = match helper.filter(|helper| !helper.is_empty()) {
        Some(helper) => {
            let program = format!("docker-credential-{helper}");
            tokio::time::timeout(timeout, ask_helper(&program, registry))
                .await
                .map_err(|_| CredentialError::HelperSilent(program.clone()))??
        }
        None => take(config.auths, registry)
            .map(|entry| decode(entry).ok_or_else(malformed))
            .transpose()?,
    };
    Ok(found
        .filter(|found| *found != DockerCredentials::default())
        .map(|found| DockerCredentials { serveraddress: Some(registry.into()), ..found }))
}

/// By Docker's rule, the first part of a name is a host only if it could not be a user's name.
fn registry_of(image: &str) -> &str {
    match image.split_once('/') {
        Some(("docker.io" | "index.docker.io", _)) | None => DEFAULT_REGISTRY,
        Some((first, _))
            if first == "localhost"
                || first
                    .contains(|letter: char| ".:".contains(letter) || letter.is_uppercase()) =>
        {
            first
        }
        Some(_) => DEFAULT_REGISTRY,
    }
}

/// The registry's entry, whose key may also be a URL.
fn take<T>(entries: Option<BTreeMap<String, T>>, registry: &str) -> Option<T> {
    fn host(key: &str) -> &str {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        match key.split_once('/').map_or(key, |(host, _)| host) {
            "docker.io" => "index.docker.io",
            host => host,
        }
    }
    let mut entries = entries?;
    entries.remove(registry).or_else(|| {
        entries.into_iter().find(|(key, _)| host(key) == host(registry)).map(|(_, entry)| entry)
    })
}

/// The file has `auth`, which is `USER:PASSWORD` in base64, and the engine wants the two apart.
fn decode(mut entry: DockerCredentials) -> Option<DockerCredentials> {
    if let Some(auth) = entry.auth.take().filter(|auth| !auth.is_empty()) {
        let pair = STANDARD_NO_PAD.decode(auth.replace(['\n', '\r', '='], "")).ok()?;
        let (username, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
        (entry.username, entry.password) = (Some(username.into()), Some(password.into()));
    }
    Some(entry)
}

async fn ask_helper(
    program: &str,
    registry: &str,
) -> Result<Option<DockerCredentials>, CredentialError> {
    let (succeeded, output) = run_helper(program, registry)
        .await
        .map_err(|error| CredentialError::HelperUnusable(program.into(), error))?;
    if output.trim_ascii_start().starts_with(b"credentials not found") {
        return Ok(None);
    }
    let answer = serde_json::from_slice::<HelperAnswer>(&output).ok().filter(|_| succeeded);
    let HelperAnswer { username, secret } =
        answer.ok_or_else(|| CredentialError::HelperFailed(program.into()))?;
    Ok((!secret.is_empty()).then(|| match username.as_str() {
        TOKEN_USER => DockerCredentials { identitytoken: Some(secret), ..Default::default() },
        _ => DockerCredentials {
            username: Some(username),
            password: Some(secret),
            ..Default::default()
        },
    }))
}

async fn run_helper(program: &str, registry: &str) -> std::io::Result<(bool, Vec<u8>)> {
    let mut helper = Command::new(program)
        .arg("get")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .kill_on_drop(true)
        .spawn()?;
    if let Some(mut input) = helper.stdin.take() {
        match input.write_all(registry.as_bytes()).await {
            // A helper with one answer need not read the question.
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
            written => written?,
        }
    }
    let mut output = Vec::new();
    if let Some(answer) = helper.stdout.take() {
        answer.take(MAX_ANSWER).read_to_end(&mut output).await?;
    }
    Ok((helper.wait().await?.success(), output))
}
