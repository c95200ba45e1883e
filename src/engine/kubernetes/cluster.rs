//! Finds the API server, repeats requests while it is away, and explains its errors.

use std::time::Duration;

use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::api::{GetParams, ListParams, ObjectMeta};
use kube::client::ConfigExt;
use kube::client::retry::RetryPolicy;
use kube::core::Status;
use kube::{Client, Config};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::OnceCell;
use tokio::time::{Instant, sleep};

use super::changes::Changes;
use super::survey::Surveys;
use crate::engine::STORE_LABEL;
use crate::engine::outcomes::Outcomes;
use crate::model::{Cause, EngineInfo, Error, Result, printable, root_cause};
use crate::settings::{Kubernetes, Settings};
use crate::support::runtime::within;

pub const FORBIDDEN: u16 = 403;
pub const NOT_FOUND: u16 = 404;
pub const CONFLICT: u16 = 409;

const RETRY_PAUSE: Duration = Duration::from_millis(250);

/// Shorter than the time after which load balancers forget an idle connection.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// One namespace, as one store sees it. It connects on first use, and again after a failure.
pub struct Cluster {
    pub settings: Kubernetes,
    pub store_id: String,
    pub timeout: Duration,
    pub outcomes: Outcomes,
    pub surveys: Surveys,
    connected: OnceCell<Connection>,
}

pub struct Connection {
    pub client: Client,
    pub info: EngineInfo,
    pub changes: Changes,
}

/// The API server's answer to a request that it would not carry out.
pub struct Refusal {
    doing: &'static str,
    pub status: Box<Status>,
}

impl From<Refusal> for Error {
    fn from(Refusal { doing, status }: Refusal) -> Self {
        Self::Engine { doing, cause: printable(status.message.trim()).into() }
    }
}

/// The outer error is for a server that gave no answer.
pub type Answer<T> = Result<Result<T, Refusal>>;

pub type Request = Result<hyper::Request<Vec<u8>>, kube::core::request::Error>;

#[derive(Deserialize)]
pub struct List<T> {
    pub items: Vec<T>,
}

#[derive(Deserialize)]
struct Namespace {
    metadata: ObjectMeta,
}

/// Takes a refusal with this code for an answer.
pub fn unless<T>(code: u16, answer: Result<T, Refusal>) -> Result<Option<T>> {
    match answer {
        Err(refusal) if refusal.status.code == code => Ok(None),
        answer => Ok(Some(answer?)),
    }
}

impl Connection {
    /// Builds requests for the namespace's objects of one kind.
    pub fn objects(&self, api: &str, kind: &str) -> kube::core::Request {
        kube::core::Request::new(format!(
            "/{api}/namespaces/{}/{kind}",
            self.client.default_namespace()
        ))
    }

    pub fn pods(&self) -> kube::core::Request {
        self.objects("api/v1", "pods")
    }
}

impl Cluster {
    pub fn new(settings: &Settings, store_id: String) -> Self {
        Self {
            settings: settings.kubernetes.clone(),
            store_id,
            timeout: settings.engine_timeout,
            outcomes: Outcomes::new(settings),
            surveys: Surveys::default(),
            connected: OnceCell::new(),
        }
    }

    /// Selects this store's pods.
    pub fn selector(&self) -> String {
        format!("{STORE_LABEL}={}", self.store_id)
    }

    pub async fn connection(&self) -> Result<&Connection> {
        let connected = self.connected.get_or_try_init(|| self.open());
        within(self.timeout, "connecting to Kubernetes", connected).await
    }

    async fn open(&self) -> Result<Connection> {
        crate::support::tls::prepare();
        let mut config = Config::infer().await.map_err(|error| {
            let text = format!("cannot find Kubernetes: {error}; set KUBECONFIG, or run in a pod that has an account");
            Error::EngineUnavailable(Cause::new(printable(&text), error))
        })?;
        if let Some(namespace) = &self.settings.namespace {
            config.default_namespace.clone_from(namespace);
        }
        let host = format!("{}namespaces/{}", config.cluster_url, config.default_namespace);
        let failed = |error| explain(&host, "connecting", error);
        let client = client(&config).map_err(failed)?;
        let namespace = kube::core::Request::new("/api/v1/namespaces")
            .get(&config.default_namespace, &GetParams::default());
        let namespace = send::<Namespace>(&client, namespace);
        let (version, namespace): (Info, _) =
            tokio::try_join!(client.apiserver_version(), namespace).map_err(failed)?;
        let info = EngineInfo {
            // Unlike the address, this is the same from inside the cluster and from outside.
            id: namespace.metadata.uid.unwrap_or_default(),
            host,
            name: "Kubernetes".into(),
            version: version.git_version,
            storage_driver: "the nodes' disks".into(),
            runtime: "default".into(),
            enforces_limits: true,
        };
        Ok(Connection { changes: Changes::watch(client.clone(), self.selector()), client, info })
    }

    pub async fn ping(&self) -> Result<()> {
        let (connection, doing) = (self.connection().await?, "checking on the engine");
        let list = connection.pods().list(&ListParams::default().labels(&self.selector()).limit(1));
        let listed = send::<serde::de::IgnoredAny>(&connection.client, list);
        let listed =
            async { listed.await.map_err(|error| explain(&connection.info.host, doing, error)) };
        within(self.timeout, doing, listed).await.map(drop)
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        doing: &'static str,
        request: impl Fn(&Connection) -> Request,
    ) -> Answer<T> {
        let connection = self.connection().await?;
        self.retry(doing, || send(&connection.client, request(connection))).await
    }

    /// Every request is safe to repeat, so it is repeated until a server that has gone is back.
    pub async fn retry<T, F: Future<Output = kube::Result<T>>>(
        &self,
        doing: &'static str,
        attempt: impl Fn() -> F,
    ) -> Answer<T> {
        let (host, deadline) = (&self.connection().await?.info.host, Instant::now() + self.timeout);
        let mut was_away = false;
        loop {
            let may_retry = || Instant::now() + RETRY_PAUSE < deadline;
            match within(self.timeout, doing, async { Ok(attempt().await) }).await? {
                Ok(answer) => return Ok(Ok(answer)),
                Err(kube::Error::Service(_) | kube::Error::HyperError(_)) if may_retry() => {
                    was_away = true
                }
                // A server that has just started does not know the roles yet.
                Err(kube::Error::Api(status))
                    if was_away && matches!(status.code, 401 | FORBIDDEN | 500) && may_retry() => {}
                Err(kube::Error::Api(status)) => return Ok(Err(Refusal { doing, status })),
                Err(error) => return Err(explain(host, doing, error)),
            }
            sleep(RETRY_PAUSE).await;
        }
    }
}

async fn send<T: DeserializeOwned>(client: &Client, request: Request) -> kube::Result<T> {
    // `Client::request` would log an answer that it cannot parse.
    let text = client.request_text(request.map_err(kube::Error::BuildRequest)?).await?;
    serde_json::from_str(&text).map_err(kube::Error::SerdeError)
}

/// kube's own client leaves Nagle's algorithm on, which holds small frames back for 40 ms.
fn client(config: &Config) -> kube::Result<Client> {
    let mut tcp = legacy::connect::HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE / 4));
    let http = legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = tower::ServiceBuilder::new()
        .layer(config.base_uri_layer())
        // It waits for as long as a 429 asks.
        .retry(RetryPolicy::server_retry())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(tower::BoxError::from)
        .service(http);
    Ok(Client::new(service, &config.default_namespace))
}

fn explain(host: &str, doing: &'static str, error: kube::Error) -> Error {
    match error {
        kube::Error::Api(status) => Refusal { doing, status }.into(),
        error => {
            let text = format!(
                "cannot reach Kubernetes at {host:?}: {}; check KUBECONFIG",
                root_cause(&error)
            );
            Error::EngineUnavailable(Cause::new(text, error))
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

    use super::*;

    #[tokio::test]
    async fn a_request_is_repeated_after_as_long_as_a_429_asks() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let serve = async {
            let mut times = Vec::new();
            for status in ["429 Too Many Requests\r\nRetry-After: 1", "200 OK"] {
                let (mut socket, mut head) =
                    (BufReader::new(listener.accept().await.unwrap().0), String::new());
                while socket.read_line(&mut head).await.unwrap() > 2 {}
                times.push(Instant::now());
                let answer =
                    format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: 1\r\n\r\n7");
                socket.write_all(answer.as_bytes()).await.unwrap();
            }
            times[1] - times[0]
        };
        crate::support::tls::prepare();
        let mut config = Config::new(url.parse().unwrap());
        config.root_cert = Some(Vec::new());
        let (client, request) = (
            client(&config).unwrap(),
            kube::core::Request::new("/pods").list(&ListParams::default()),
        );
        let (waited, answer) =
            tokio::join!(serve, async { send::<u8>(&client, request).await.unwrap() });
        assert!(waited >= Duration::from_secs(1) && answer == 7);
    }
}
