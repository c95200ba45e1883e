//! Chooses the cryptography of TLS connections.

/// rustls has one provider for the whole process. If the host app has chosen one, that stays.
#[allow(deprecated, reason = "the other provider takes minutes to compile; an app may install it")]
pub fn prepare() {
    drop(rustls::crypto::ring::default_provider().install_default());
}
