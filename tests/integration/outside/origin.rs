//! A web server on loopback, in the clear and behind TLS, which remembers what it was sent.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::tls::{Authority, Backend, Clients, TlsProxy};

type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

/// `/to/URL` redirects, `/endless` never ends, `/zeros/N` has N MiB, and any other path is a file or `ok`.
pub struct Origin {
    pub plain: String,
    pub secure: TlsProxy,
    seen: Arc<Mutex<Vec<String>>>,
    _serving: AbortOnDropHandle<()>,
}

impl Origin {
    pub async fn start(authority: &Authority, files: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let plain = listener.local_addr().unwrap().to_string();
        let seen = Arc::<Mutex<Vec<String>>>::default();
        let log = seen.clone();
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let given = request.headers().get_all("authorization");
            let given = Vec::from_iter(given.iter().map(|value| value.to_str().unwrap()));
            log.lock().unwrap().push(given.join(" and "));
            std::future::ready(answer(request.uri().path(), &files))
        });
        let serve = async move {
            while let Ok((socket, _)) = listener.accept().await {
                let server = hyper::server::conn::http1::Builder::new();
                tokio::spawn(server.serve_connection(TokioIo::new(socket), service.clone()));
            }
        };
        let certificate = authority.server("IP:127.0.0.1", Clients::Any);
        let secure = TlsProxy::start(certificate, Backend::Tcp(plain.clone())).await;
        Self { plain, secure, seen, _serving: AbortOnDropHandle::new(tokio::spawn(serve)) }
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.secure.address)
    }

    /// The `Authorization` of each request since this was last asked.
    pub fn take_seen(&self) -> Vec<String> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }
}

fn answer(path: &str, files: &std::path::Path) -> hyper::http::Result<Response<Body>> {
    let (head, one) = (Response::builder(), |bytes: Bytes| stream::iter([bytes]));
    let (head, chunks) = if let Some(to) = path.strip_prefix("/to/") {
        (head.status(302).header("location", to), stream::empty().boxed())
    } else if let Some(count) = path.strip_prefix("/zeros/") {
        let count: usize = count.parse().unwrap();
        let zeros = stream::repeat(Bytes::from(vec![0; 1 << 20])).take(count);
        (head.header("content-length", count << 20), zeros.boxed())
    } else if path == "/endless" {
        (head, one("begun".into()).chain(stream::pending()).boxed())
    } else if path == "/" {
        (head, one("ok".into()).boxed())
    } else if let Ok(content) = std::fs::read(files.join(&path[1..])) {
        (head, one(content.into()).boxed())
    } else {
        (head.status(404), stream::empty().boxed())
    };
    head.body(StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk))).boxed()))
}
