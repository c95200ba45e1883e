//! `holdover serve`: runs the HTTP server until a signal comes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};

use super::args::Global;
use super::connect::{self, Advertisement};
use super::{Failure, Outcome, Signals};
use crate::api::Holdover;
use crate::server::rest as http;
use crate::server::rest::{Access, Api, Tokens};
use crate::settings::Secret;
use crate::support::runtime::random_id;

pub async fn serve(global: &Global, listen: Option<String>) -> Outcome {
    let mut signals = Signals::listen()?;
    let mut settings = connect::settings(global)?;
    settings.listen = listen.unwrap_or(settings.listen);
    for template in settings.templates.values_mut().chain([&mut settings.sandbox]) {
        template.pool.get_or_insert(1);
    }
    settings.validate()?;

    let failed = |error| {
        failure!(
            "cannot listen on {}: {error}; choose another address with --listen",
            settings.listen
        )
    };
    let listener = TcpListener::bind(&settings.listen).map_err(failed)?;
    let address = listener.local_addr().map_err(failed)?;
    let mut local = address;
    match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => local.set_ip(Ipv4Addr::LOCALHOST.into()),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => local.set_ip(Ipv6Addr::LOCALHOST.into()),
        _ => {}
    }
    let advertisement = Advertisement { url: format!("http://{local}"), token: random_id() };
    if settings.is_cluster() && settings.advertise_url.is_none() {
        if address.ip().is_unspecified() {
            return Err(failure!(
                "{address} is no address for other replicas to use; set `advertise_url`, such as http://10.0.0.5:{}",
                address.port()
            ));
        }
        settings.advertise_url = Some(format!("http://{address}"));
    }
    let token_file =
        settings.token.is_none().then(|| settings.data_dir.join("token").display().to_string());
    let holdover = Holdover::start(settings).await?;
    let prepare = || {
        let tokens =
            tokens(&holdover)?.with(&Secret::new(&advertisement.token), Access::operator());
        Ok((tokens, advertisement.publish(&holdover.current_settings().data_dir)?))
    };
    let (tokens, _advertised) = match prepare() {
        Ok(prepared) => prepared,
        Err(failure) => return holdover.close().await.map_err(Failure::from).and(Err(failure)),
    };
    tracing::info!(url = format!("http://{address}"), token_file, "listening");
    let shutdown = async {
        let signal = signals.next().await;
        tracing::info!(signal, "closing: saving every sandbox");
    };
    let report =
        http::serve(Api::with_tokens(holdover, tokens).with_ports(), listener, shutdown).await?;
    tracing::info!(containers_left_for_services = report.serving.len(), "closed");
    Ok(())
}

/// Behind a load balancer every replica must take the same token, so a cluster's is made from its
/// catalog's secret.
fn tokens(holdover: &Holdover) -> Outcome<Tokens> {
    let settings = holdover.current_settings();
    if let (None, Some(cluster)) = (&settings.token, &holdover.instance.core.catalog.cluster) {
        let secret = cluster.secret.expose().as_bytes();
        let token = blake3::Hash::from(blake3::derive_key("holdover operator token 1", secret));
        let path = settings.data_dir.join("token");
        crate::support::data_dir::replace_file(&path, format!("{token}\n").as_bytes())
            .map_err(Failure::at(&path))?;
    }
    Ok(Tokens::from_settings(&settings)?)
}
