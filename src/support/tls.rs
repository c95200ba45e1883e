//! Chooses the cryptography of TLS connections.

#[allow(deprecated, reason = "the other provider takes minutes to compile; an app may install it")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// rustls has one provider for the whole process. If the host app has chosen one, that stays.
#[cfg(any(feature = "s3", feature = "tls", feature = "kubernetes", feature = "otlp"))]
pub fn prepare() {
    drop(provider().install_default());
}
