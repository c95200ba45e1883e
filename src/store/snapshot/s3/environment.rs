//! Finds the region, the endpoint and the credentials: in the `AWS_` variables, then in the profile.
//!
//! A source of credentials that cannot be used is refused. Passing over it would sign requests as
//! somebody else, such as the machine's role.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::{Certificate, ClientOptions};

use super::profile::{Profile, expand_home};
use crate::model::{Cause, Error, Result};
use crate::support::environment::text_variable;

pub fn builder() -> Result<AmazonS3Builder> {
    let profile = Profile::current()?;
    let mut builder = AmazonS3Builder::new().with_client_options(client_options(&profile)?);
    // Not `from_env`, which takes an empty variable for a value.
    for name in std::env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if name.starts_with("AWS_")
            && let (Ok(key), Some(value)) =
                (name.to_ascii_lowercase().parse(), text_variable(&name))
        {
            builder = builder.with_config(key, value);
        }
    }
    let metadata_endpoint = text_variable("AWS_EC2_METADATA_SERVICE_ENDPOINT");
    let fallbacks = [
        (Key::Region, profile.get("region")),
        (Key::Endpoint, profile.get("endpoint_url")),
        (Key::MetadataEndpoint, metadata_endpoint.as_deref().map(|url| url.trim_end_matches('/'))),
    ];
    for (key, value) in fallbacks {
        if let (None, Some(value)) = (builder.get_config_value(&key), value) {
            builder = builder.with_config(key, value);
        }
    }
    with_credentials(builder, &profile)
}

/// A CA bundle takes the place of the system's roots.
fn client_options(profile: &Profile) -> Result<ClientOptions> {
    let Some(path) =
        text_variable("AWS_CA_BUNDLE").or_else(|| profile.get("ca_bundle").map(Into::into))
    else {
        return Ok(ClientOptions::new());
    };
    let unusable = |cause: Cause| {
        let advice = "check AWS_CA_BUNDLE, or the profile's `ca_bundle`";
        let words = |why: &str| format!("cannot use the CA bundle {path:?}: {why}; {advice}");
        Error::Settings(cause.reworded(words))
    };
    let pem = std::fs::read(expand_home(&path).unwrap_or_default()).map_err(Cause::of);
    let roots = pem.and_then(|pem| Certificate::from_pem_bundle(&pem).map_err(Cause::of));
    let roots = roots.map_err(unusable)?;
    if roots.is_empty() {
        return Err(unusable("it holds no PEM certificate".into()));
    }
    let options = ClientOptions::new().with_no_system_certificates(true);
    Ok(roots.into_iter().fold(options, ClientOptions::with_root_certificate))
}

fn with_credentials(builder: AmazonS3Builder, profile: &Profile) -> Result<AmazonS3Builder> {
    let has = |key| builder.get_config_value(&key).is_some();
    if has(Key::AccessKeyId)
        || has(Key::SecretAccessKey)
        || (has(Key::WebIdentityTokenFile) && has(Key::RoleArn))
        || is_true("AWS_SKIP_SIGNATURE")
    {
        return Ok(builder);
    }
    let refusal = |what: &str| {
        Error::settings(format!(
            "the AWS profile {:?} {what}; set AWS_PROFILE to one that has keys, or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
            profile.name
        ))
    };
    let refuse_any = |keys: &[&str]| match keys.iter().find(|key| profile.get(key).is_some()) {
        Some(key) => Err(refusal(&format!("uses `{key}`, which Holdover does not support"))),
        None => Ok(()),
    };
    if let (Some(role), Some(token_file)) =
        (profile.get("role_arn"), profile.get("web_identity_token_file"))
    {
        return Ok(builder
            .with_config(Key::RoleArn, role)
            .with_config(Key::WebIdentityTokenFile, token_file));
    }
    // AWS's tools prefer these to a profile's keys, and the keys to the second list below.
    refuse_any(&["role_arn", "sso_session", "sso_start_url"])?;
    match (profile.get("aws_access_key_id"), profile.get("aws_secret_access_key")) {
        (Some(id), Some(secret)) => {
            let credential = object_store::aws::AwsCredential {
                key_id: id.into(),
                secret_key: secret.into(),
                token: profile.get("aws_session_token").map(Into::into),
            };
            let provider = object_store::StaticCredentialProvider::new(credential);
            Ok(builder.with_credentials(std::sync::Arc::new(provider)))
        }
        (Some(_), None) => Err(refusal("has no `aws_secret_access_key`")),
        (None, Some(_)) => Err(refusal("has no `aws_access_key_id`")),
        (None, None) => {
            refuse_any(&["credential_process", "login_session"])?;
            check_machine_role(&builder).map(|()| builder)
        }
    }
}

/// With no keys, the credentials are the container's role, or else the instance's.
fn check_machine_role(builder: &AmazonS3Builder) -> Result<()> {
    let has = |key| builder.get_config_value(&key).is_some();
    let has_uri = has(Key::ContainerCredentialsFullUri);
    let problem = if has(Key::ContainerCredentialsRelativeUri)
        || (has_uri && has(Key::ContainerAuthorizationTokenFile))
    {
        return Ok(());
    } else if has_uri {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI needs AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"
    } else if is_true("AWS_EC2_METADATA_DISABLED") {
        "AWS_EC2_METADATA_DISABLED rules out the machine's role"
    } else {
        return Ok(());
    };
    Err(Error::settings(format!(
        "there are no credentials for S3, since {problem}; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
    )))
}

fn is_true(name: &str) -> bool {
    text_variable(name).is_some_and(|value| value.eq_ignore_ascii_case("true"))
}
