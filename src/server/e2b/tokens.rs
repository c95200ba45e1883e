//! API keys, which are Holdover's tokens, and the tokens and signatures of one sandbox.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::api::Holdover;
use crate::model::Result;
use crate::support::runtime::random_id;

const PREFIX: &str = "e2b_";

/// A token in the only form that older SDKs accept.
#[cfg(feature = "cli")]
pub fn api_key(token: &str) -> String {
    format!("{PREFIX}{}", hex::encode(token))
}

/// The tokens that an API key may be: itself, or what it is the [`api_key`] of.
pub fn tokens_in(key: &str) -> impl Iterator<Item = Vec<u8>> {
    let encoded = key.strip_prefix(PREFIX).and_then(|digits| hex::decode(digits).ok());
    encoded.into_iter().chain([key.into()])
}

pub fn is_same(given: Option<&str>, expected: &str) -> bool {
    given.is_some_and(|given| given.as_bytes().ct_eq(expected.as_bytes()).into())
}

/// All that a sandbox's id stands for is derived from this, so that any replica can check it.
pub struct Key([u8; 32]);

impl Key {
    pub async fn of(holdover: &Holdover) -> Result<Self> {
        let kept = holdover.with_core(async |core| {
            core.catalog.set_meta_once("e2b_key", &(random_id() + &random_id())).await
        });
        Ok(Self(blake3::derive_key("holdover e2b 1", kept.await?.as_bytes())))
    }

    fn derive(&self, parts: [&str; 3]) -> String {
        blake3::keyed_hash(&self.0, parts.join("\0").as_bytes()).to_hex().to_string()
    }

    /// The id that a tenant's name for something always leads to.
    pub fn id_of(&self, kind: &str, tenant: &str, name: &str) -> String {
        self.derive([kind, tenant, name])[..32].to_owned()
    }

    pub fn access_token(&self, id: &str) -> String {
        self.derive(["access", id, ""])
    }

    pub fn traffic_token(&self, id: &str) -> String {
        self.derive(["traffic", id, ""])
    }

    /// What the SDKs put in a URL for `/files`.
    pub fn signature(
        &self,
        id: &str,
        [path, operation, user]: [&str; 3],
        expires: Option<i64>,
    ) -> String {
        let expires = expires.map(|time| format!(":{time}")).unwrap_or_default();
        let signed = format!("{path}:{operation}:{user}:{}{expires}", self.access_token(id));
        format!("v1_{}", STANDARD_NO_PAD.encode(Sha256::digest(signed)))
    }
}
