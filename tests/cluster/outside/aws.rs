//! AWS's profiles, and S3 behind TLS.

use tokio::process::Command;

use super::tls::{Authority, Backend, Clients, TlsProxy};
use super::{check, list, write_in_home};
use crate::services::{Cluster, variable};
use crate::support::{Rig, Wire};

/// Has no `AWS_` variables, but those that keep a mistake on loopback: they lead to the `trap`.
fn list_by_profile(rig: &Rig, trap: &Wire) -> Command {
    let mut command = list(rig);
    for (name, _) in std::env::vars().filter(|(name, _)| name.starts_with("AWS_")) {
        command.env_remove(name);
    }
    let trap = format!("http://{}", trap.address);
    command
        .env("AWS_METADATA_ENDPOINT", &trap)
        .env("HTTPS_PROXY", &trap)
        .env("NO_PROXY", "127.0.0.1");
    command
}

#[tokio::test]
async fn a_profile_is_used_or_refused_by_name() {
    let (cluster, trap) = (Cluster::new().await, Wire::to_s3().await);
    let rig = cluster.replica("").await;
    let (endpoint, secret) = (variable("AWS_ENDPOINT_URL"), variable("AWS_SECRET_ACCESS_KEY"));
    let keys = format!("aws_access_key_id = holdover\naws_secret_access_key={secret}");
    let config = format!(
        "# A comment.\r\n[default]\r\nendpoint_url = {endpoint}\r\naws_secret_access_key = overridden\r\n\
         [profile nested]\nservices = local\ns3 =\n  aws_access_key_id = not this\n{keys}\n\
         [services local]\ns3 =\n  endpoint_url = {endpoint}\nsts =\n  endpoint_url = none\n\
         [profile wrong]\nendpoint_url = {endpoint}\naws_access_key_id = holdover\naws_secret_access_key = no\n\
         [profile role]\nrole_arn = a\nsource_profile = default\n\
         [profile sso]\nendpoint_url = {endpoint}\nsso_session = a\n\
         [profile process]\ncredential_process = a\n\
         [profile half]\naws_access_key_id = a\n\
         [profile bare]\nregion = eu-west-1\n"
    );
    write_in_home(&rig, ".aws/config", config);
    write_in_home(&rig, ".aws/credentials", format!("[default]\n{keys}\n"));
    let profile = |name: &str| {
        let mut command = list_by_profile(&rig, &trap);
        command.env("AWS_PROFILE", name);
        command
    };
    for (name, expected) in [
        ("", Ok(())),
        ("nested", Ok(())),
        ("wrong", Err("SignatureDoesNotMatch")),
        ("absent", Err("AWS_PROFILE names the profile \"absent\"")),
        ("role", Err("\"role\" uses `role_arn`")),
        ("sso", Err("\"sso\" uses `sso_session`")),
        ("process", Err("\"process\" uses `credential_process`")),
        ("half", Err("has no `aws_secret_access_key`")),
    ] {
        check(&mut profile(name), expected).await;
    }
    check(profile("bare").env("AWS_EC2_METADATA_DISABLED", "true"), Err("no credentials")).await;
    // Keys in the environment come first. Empty ones are none, and a token belongs to its own keys.
    let variables = [("AWS_ACCESS_KEY_ID", "holdover"), ("AWS_SECRET_ACCESS_KEY", &secret)];
    check(profile("sso").envs(variables), Ok(())).await;
    check(profile("").env("AWS_ACCESS_KEY_ID", "").env("AWS_SESSION_TOKEN", "stale"), Ok(())).await;
    write_in_home(&rig, "other", format!("[default]\n{secret}\n"));
    check(profile("").env("AWS_SHARED_CREDENTIALS_FILE", "~/other"), Err("line 2")).await;
    assert_eq!(trap.take_requests(), [""; 0]);
}

#[tokio::test]
async fn a_bucket_behind_tls_is_verified() {
    let (cluster, ours, public) = (Cluster::new().await, Authority::new(), Authority::new());
    let rig = cluster.replica("").await;
    let s3 = Backend::Tcp(variable("AWS_ENDPOINT_URL").replace("http://", ""));
    let unknown = Err("UnknownIssuer");
    for (authority, name, bundle, expected) in [
        (&public, "IP:127.0.0.1", String::new(), Ok(())),
        (&ours, "IP:127.0.0.1", String::new(), unknown),
        (&ours, "IP:127.0.0.1", ours.root(), Ok(())),
        (&ours, "DNS:other.test", ours.root(), Err("not valid for name")),
        (&public, "IP:127.0.0.1", ours.root(), unknown),
        (&public, "IP:127.0.0.1", "absent.pem".into(), Err("AWS_CA_BUNDLE")),
    ] {
        let bucket = TlsProxy::start(authority.server(name, Clients::Any), s3.clone()).await;
        let mut command = list(&rig);
        command.env("AWS_ENDPOINT_URL", format!("https://{}", bucket.address));
        check(command.env("SSL_CERT_FILE", public.root()).env("AWS_CA_BUNDLE", bundle), expected)
            .await;
        assert_eq!(bucket.take_reached(), expected.is_ok());
    }
}
