//! Decides how the server is checked, by libpq's rules.
//!
//! sqlx ignores a root certificate under `require`, and otherwise trusts the system's roots besides
//! it. So a connection that has a root certificate goes through a [`Tunnel`], which trusts only that.

use std::path::PathBuf;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls::{ClientConfig, crypto};
use sqlx::postgres::{PgConnectOptions, PgSslMode};

use super::parameters::Parameters;
use super::tunnel::{Tunnel, Upstream};
use super::verifier::Verifier;
use crate::model::{Cause, Error, Result};
use crate::settings::Settings;

/// The value of `sslrootcert` that means the system's roots.
const SYSTEM: &str = "system";

/// Gives the options to connect with, and the tunnel that they lead into, if any.
pub async fn secure(
    options: PgConnectOptions,
    parameters: &Parameters,
    settings: &Settings,
) -> Result<(PgConnectOptions, Option<Tunnel>)> {
    let trusts_system = parameters.get("sslrootcert").as_deref() == Some(SYSTEM);
    let mode = mode(parameters, trusts_system)?;
    // libpq ignores `sslmode` on a Unix socket.
    if options.get_socket().is_some() || options.get_host().starts_with('/') {
        return Ok((options.ssl_mode(PgSslMode::Disable), None));
    } else if matches!(mode, PgSslMode::Disable | PgSslMode::Allow) {
        return Ok((options.ssl_mode(mode), None));
    }
    let identity = identity(parameters)?;
    let root = Pem::find(parameters, "sslrootcert", "root.crt").filter(|_| !trusts_system);
    match (mode, root) {
        (PgSslMode::VerifyCa, None) => Err(Error::settings(
            "`sslmode=verify-ca` needs a root certificate; name one with `sslrootcert` in `catalog_url`, or use `sslmode=verify-full` for the system's roots",
        )),
        // Under `prefer`, libpq too goes on with a server that it cannot verify.
        (PgSslMode::Prefer, _) | (_, None) => {
            let mut options = options.ssl_mode(mode).ssl_root_cert_from_pem(Vec::new());
            if let Some((certificate, key)) = identity {
                options = options
                    .ssl_client_cert_from_pem(certificate.read().await?)
                    .ssl_client_key_from_pem(key.read().await?);
            }
            Ok((options, None))
        }
        (_, Some(root)) => {
            let trust = Trust {
                root,
                revoked: Pem::find(parameters, "sslcrl", "root.crl"),
                identity,
                checks_name: matches!(mode, PgSslMode::VerifyFull),
            };
            trust.client_config().await?;
            let name = options.get_host().trim_matches(['[', ']']).to_owned();
            let address = parameters.get("hostaddr").unwrap_or_else(|| name.clone());
            let upstream = Upstream { name, address, port: options.get_port(), trust };
            let tunnel = Tunnel::open(upstream, &settings.data_dir)?;
            Ok((options.socket(tunnel.folder()).ssl_mode(PgSslMode::Disable), Some(tunnel)))
        }
    }
}

fn mode(parameters: &Parameters, trusts_system: bool) -> Result<PgSslMode> {
    let mode = match parameters.get("sslmode") {
        Some(mode) => mode.parse().map_err(|_| {
            Error::settings(format!(
                "PGSSLMODE must be disable, allow, prefer, require, verify-ca or verify-full, and not {mode:.20?}"
            ))
        })?,
        None if parameters.get("requiressl").as_deref() == Some("1") && !trusts_system => {
            PgSslMode::Require
        }
        None if trusts_system => PgSslMode::VerifyFull,
        None => PgSslMode::Prefer,
    };
    if trusts_system && !matches!(mode, PgSslMode::VerifyFull) {
        return Err(Error::settings(
            "`sslrootcert=system` needs `sslmode=verify-full`, since anybody can get a certificate from those roots",
        ));
    }
    Ok(mode)
}

/// The client's certificate and its key.
fn identity(parameters: &Parameters) -> Result<Option<(Pem, Pem)>> {
    let Some(certificate) = Pem::find(parameters, "sslcert", "postgresql.crt") else {
        return Ok(None);
    };
    let key = Pem::find(parameters, "sslkey", "postgresql.key")
        .ok_or_else(|| certificate.unusable("it has no key; name that with `sslkey`"))?;
    Ok(Some((certificate, key)))
}

/// What a server is checked against.
pub struct Trust {
    root: Pem,
    revoked: Option<Pem>,
    identity: Option<(Pem, Pem)>,
    checks_name: bool,
}

impl Trust {
    /// Reads the files each time, so that renewed certificates need no restart.
    pub async fn client_config(&self) -> Result<ClientConfig> {
        #[allow(deprecated, reason = "it is the provider that sqlx uses")]
        let provider = Arc::new(crypto::ring::default_provider());
        let revoked: Vec<CertificateRevocationListDer> = match &self.revoked {
            Some(lists) => lists.parse().await?,
            None => Vec::new(),
        };
        let verifier =
            Verifier::new(self.root.parse().await?, revoked, self.checks_name, provider.clone())
                .map_err(|error| self.root.unusable(Cause::new(error.to_string(), error)))?;
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::Internal(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let Some((certificate, key)) = &self.identity else {
            return Ok(builder.with_no_client_auth());
        };
        let chain: Vec<CertificateDer> = certificate.parse().await?;
        let private = PrivateKeyDer::from_pem_slice(&key.read().await?)
            .map_err(|_| key.unusable("it holds no unencrypted PEM key"))?;
        let config = builder.with_client_auth_cert(chain, private);
        config.map_err(|error| certificate.unusable(Cause::of(error)))
    }
}

/// The certificates or the key that a parameter stands for.
struct Pem {
    parameter: &'static str,
    source: Source,
}

enum Source {
    File(PathBuf),
    /// sqlx lets a variable hold the text itself.
    Text(String),
}

impl Pem {
    /// What the parameter names, or else the file of this name in `~/.postgresql`, if there is one.
    fn find(parameters: &Parameters, parameter: &'static str, default: &str) -> Option<Self> {
        let source = match parameters.get(parameter) {
            Some(text) if text.contains("-----BEGIN") => Source::Text(text),
            Some(path) => Source::File(path.into()),
            None => Source::File(
                Some(dirs::home_dir()?.join(".postgresql").join(default))
                    .filter(|path| path.exists())?,
            ),
        };
        Some(Self { parameter, source })
    }

    async fn read(&self) -> Result<Vec<u8>> {
        match &self.source {
            Source::File(path) => {
                tokio::fs::read(path).await.map_err(|error| self.unusable(Cause::of(error)))
            }
            Source::Text(text) => Ok(text.clone().into_bytes()),
        }
    }

    async fn parse<T: PemObject>(&self) -> Result<Vec<T>> {
        let items = T::pem_slice_iter(&self.read().await?).collect::<Result<Vec<T>, _>>();
        // The parser's error is dropped, since it may quote a line of a key.
        let items = items.ok().filter(|items| !items.is_empty());
        items.ok_or_else(|| self.unusable("it is not a PEM file of that kind"))
    }

    fn unusable(&self, cause: impl Into<Cause>) -> Error {
        let place = match &self.source {
            Source::File(path) => format!(" {path:?}"),
            Source::Text(_) => String::new(),
        };
        let words =
            |why: &str| format!("cannot use PostgreSQL's `{}`{place}: {why}", self.parameter);
        Error::Settings(cause.into().reworded(words))
    }
}
