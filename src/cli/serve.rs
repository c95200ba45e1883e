//! `holdover serve`: runs the HTTP server until it is told to stop, and reloads on SIGHUP.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use super::args::Global;
use super::connect::{self, Advertisement};
use super::{Failure, Outcome, Signals};
use crate::api::Holdover;
use crate::model::{Error, Reloaded};
use crate::server::rest as http;
use crate::server::rest::{Access, Api, Tokens};
use crate::settings::{Secret, Settings};
use crate::support::runtime::random_id;

pub async fn serve(global: &Global, listen: Option<String>) -> Outcome {
    let (mut signals, mut hangups) = Signals::listen_with_hangups_apart()?;
    let mut settings = read_settings(global, listen.clone())?;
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
    let reloader = Arc::new(Reloader {
        holdover: holdover.clone(),
        global: global.clone(),
        listen,
        tokens: Tokens::default(),
        own_token: Secret::new(&advertisement.token),
        one_at_a_time: Default::default(),
    });
    let prepare = async {
        reloader.tokens.replace(&reloader.tokens_of(holdover.settings())?);
        let api = Api::with_tokens(holdover.clone(), reloader.tokens.clone())
            .with_ports()
            .with_e2b()
            .await?;
        advertisement.publish(&holdover.settings().data_dir).map(|file| (api, file))
    };
    let (api, _advertised) = match prepare.await {
        Ok(prepared) => prepared,
        Err(failure) => return holdover.close().await.map_err(Failure::from).and(Err(failure)),
    };
    tracing::info!(url = format!("http://{address}"), token_file, "listening");
    let on_request = reloader.clone();
    let api = api.with_reload(move || on_request.clone().reload());
    let shutdown = async {
        let reload_on_hangups = async {
            while hangups.recv().await.is_some() {
                // The log has its outcome.
                drop(reloader.clone().reload().await);
            }
        };
        let signal = tokio::select! {
            signal = signals.next() => signal,
            () = reload_on_hangups => 0,
        };
        tracing::info!(signal, "closing: saving every sandbox");
    };
    let report = http::serve(api, listener, shutdown).await?;
    tracing::info!(containers_left_for_services = report.serving.len(), "closed");
    Ok(())
}

fn read_settings(global: &Global, listen: Option<String>) -> Outcome<Settings> {
    let mut settings = connect::settings(global)?;
    settings.listen = listen.unwrap_or(settings.listen);
    for template in settings.templates.values_mut().chain([&mut settings.sandbox]) {
        template.require_credentials()?;
        template.pool.get_or_insert(1);
        template.park_timeout.get_or_insert(Duration::from_hours(24));
    }
    Ok(settings.validate().map(|()| settings)?)
}

struct Reloader {
    holdover: Holdover,
    global: Global,
    listen: Option<String>,
    tokens: Tokens,
    /// The one by which commands on this machine reach the server.
    own_token: Secret,
    one_at_a_time: tokio::sync::Mutex<()>,
}

impl Reloader {
    async fn reload(self: Arc<Self>) -> crate::model::Result<Reloaded> {
        let (_turn, this) = (self.one_at_a_time.lock().await, self.clone());
        let read = move || {
            let (mut settings, running) =
                (read_settings(&this.global, this.listen.clone())?, this.holdover.settings());
            // Where the file has none, the one in use came from the address that was listened on.
            settings.advertise_url = settings.advertise_url.or(running.advertise_url.clone());
            let tokens = this
                .tokens_of(&Settings { data_dir: running.data_dir.clone(), ..settings.clone() })?;
            Outcome::Ok((settings, tokens))
        };
        let reload = async {
            let read = self
                .holdover
                .io()
                .blocking(move |_| read().map_err(|failure| Error::settings(failure.to_string())));
            let (settings, tokens) = read.await?;
            self.holdover.reload(settings).await.inspect(|_| self.tokens.replace(&tokens))
        };
        let reloaded = reload.await;
        match &reloaded {
            Ok(Reloaded { needs_restart }) if needs_restart.is_empty() => {
                tracing::info!("reloaded")
            }
            Ok(Reloaded { needs_restart }) => {
                tracing::warn!(?needs_restart, "reloaded, but for keys that need a restart")
            }
            Err(error) => {
                self.holdover.instance.core.metrics.failed("reload", error);
                tracing::error!(%error, "the settings were not reloaded, and nothing has changed");
            }
        }
        reloaded
    }

    /// Behind a load balancer every replica must take the same token, so a cluster's is made from its
    /// catalog's secret.
    fn tokens_of(&self, settings: &Settings) -> Outcome<Tokens> {
        if let (None, Some(cluster)) =
            (&settings.token, &self.holdover.instance.core.catalog.cluster)
        {
            let secret = cluster.secret.expose().as_bytes();
            let token = blake3::Hash::from(blake3::derive_key("holdover operator token 1", secret));
            let path = settings.data_dir.join("token");
            crate::support::data_dir::replace_file(&path, format!("{token}\n").as_bytes())
                .map_err(Failure::at(&path))?;
        }
        Ok(Tokens::from_settings(settings)?.with(&self.own_token, Access::operator()))
    }
}
