//! The certificate authority under which the proxy ends TLS. Only sandboxes trust it.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::Failure;
use crate::model::allowlist::Host;
use crate::model::{Error, Result};
use crate::support::tls::provider;

/// With this many, the guest's settings still fit in one frame.
const MAX_SPARE_ROOTS: usize = 512 << 10;

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// Of every certificate that it issues. It is as private as the authority's own.
    server_key: KeyPair,
    connector: TlsConnector,
    pub certificate: String,
    /// This machine's roots, for a sandbox that has none.
    pub spare_roots: String,
}

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Internal(format!("the proxy's certificate authority failed: {error}"))
}

fn name_of(host: &Host) -> String {
    match host {
        Host::Name(name) => name.clone(),
        Host::Address(address) => address.to_string(),
    }
}

impl Authority {
    pub fn new_key() -> Result<String> {
        Ok(KeyPair::generate().map_err(failed)?.serialize_pem())
    }

    /// The same key gives the same authority, which a process that runs on goes on trusting. It
    /// reads this machine's roots, and so blocks.
    pub fn new(key: &str) -> Result<Self> {
        let (key, mut params) =
            (KeyPair::from_pem(key).map_err(failed)?, CertificateParams::default());
        params.distinguished_name.push(DnType::CommonName, "Holdover egress proxy");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.not_after = date_time_ymd(2199, 1, 1);
        let certificate = params.self_signed(&key).map_err(failed)?.pem();

        let (found, mut roots) = (rustls_native_certs::load_native_certs(), RootCertStore::empty());
        found.errors.iter().for_each(|error| tracing::warn!(%error, "some of this machine's root certificates are unreadable"));
        let mut spare_roots = String::new();
        for root in found.certs {
            let text = STANDARD.encode(&root);
            if roots.add(root).is_ok() && spare_roots.len() < MAX_SPARE_ROOTS {
                let lines = Vec::from_iter(text.as_bytes().chunks(64).map(String::from_utf8_lossy))
                    .join("\n");
                spare_roots +=
                    &format!("-----BEGIN CERTIFICATE-----\n{lines}\n-----END CERTIFICATE-----\n");
            }
        }
        let config = ClientConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions();
        let config = config.map_err(failed)?.with_root_certificates(roots).with_no_client_auth();
        let (issuer, server_key) = (Issuer::new(params, key), KeyPair::generate().map_err(failed)?);
        Ok(Self {
            issuer,
            server_key,
            connector: Arc::new(config).into(),
            certificate,
            spare_roots,
        })
    }

    /// Answers a sandbox as `host`.
    pub(super) async fn accept<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        inside: S,
    ) -> Result<server::TlsStream<S>, Failure> {
        let mut params = CertificateParams::new([name_of(host)])?;
        params.distinguished_name.push(DnType::CommonName, "An origin behind Holdover's proxy");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        params.not_after = date_time_ymd(2199, 1, 1);
        // Some clients refuse two certificates with one number.
        params.serial_number = Some(uuid::Uuid::new_v4().as_bytes().to_vec().into());
        let certificate = params.signed_by(&self.server_key, &self.issuer)?;
        let key = PrivateKeyDer::Pkcs8(self.server_key.serialize_der().into());
        let config = ServerConfig::builder_with_provider(provider().into())
            .with_safe_default_protocol_versions()?;
        let mut config =
            config.with_no_client_auth().with_single_cert(vec![certificate.into()], key)?;
        config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
        Ok(TlsAcceptor::from(Arc::new(config)).accept(inside).await?)
    }

    /// Verifies the real server against this machine's roots.
    pub(super) async fn connect<S: AsyncRead + AsyncWrite + Unpin>(
        &self,
        host: &Host,
        outside: S,
    ) -> Result<client::TlsStream<S>, Failure> {
        Ok(self.connector.connect(ServerName::try_from(name_of(host))?, outside).await?)
    }
}
