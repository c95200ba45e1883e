//! Opens a bucket, as the usual AWS variables and files describe it.

mod environment;
mod profile;

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::AmazonS3ConfigKey;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};

use crate::model::{Cause, Error, Result};
use crate::settings::Settings;

pub fn open(bucket_and_prefix: &str, settings: &Settings) -> Result<Arc<dyn ObjectStore>> {
    let (bucket, prefix) = bucket_and_prefix.split_once('/').unwrap_or((bucket_and_prefix, ""));
    // The URL is not quoted, since a mistaken one may hold a key.
    let malformed = || {
        Error::settings(
            "the setting `store_url` must look like s3://BUCKET/PREFIX; credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
        )
    };
    if bucket.is_empty()
        || !bucket.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
        || prefix.contains(['?', '@'])
    {
        return Err(malformed());
    }
    let prefix = object_store::path::Path::parse(prefix).map_err(|_| malformed())?;

    // A save that fails is tried again by the lifecycle, and its caller should hear why it failed.
    let retry = RetryConfig {
        max_retries: 4,
        retry_timeout: (settings.store_timeout / 2).min(Duration::from_secs(60)),
        ..RetryConfig::default()
    };
    crate::support::tls::prepare();
    let mut builder = environment::builder()?
        .with_bucket_name(bucket)
        .with_retry(retry)
        .with_disable_bulk_delete(true);
    let endpoint = builder
        .get_config_value(&AmazonS3ConfigKey::S3Endpoint)
        .or(builder.get_config_value(&AmazonS3ConfigKey::Endpoint));
    if let Some(endpoint) = endpoint {
        let url = reqwest::Url::parse(&endpoint)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https") && url.password().is_none());
        let url = url.ok_or_else(|| {
            Error::settings(
                "AWS_ENDPOINT_URL, or the profile's `endpoint_url`, must look like https://HOST:PORT, with no credentials in it",
            )
        })?;
        if url.scheme() == "http" {
            builder = builder.with_allow_http(true);
        }
    }
    let timeout = humantime::format_duration(settings.store_timeout).to_string();
    let builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout);
    let bucket = builder.build().map_err(|error| {
        let advice = "check the AWS_ variables, and that the system has CA certificates";
        Error::Settings(
            Cause::of(error).reworded(|why| format!("cannot set up S3: {why}; {advice}")),
        )
    })?;
    Ok(Arc::new(PrefixStore::new(bucket, prefix)))
}
