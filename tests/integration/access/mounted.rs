//! The API inside a gateway's own server.

use reqwest::{Method, RequestBuilder};
use serde_json::Value;

use crate::support::{Answer, client};

/// The API as a gateway mounts it, in this process. A request's bearer token names its access.
pub struct Mounted {
    url: String,
    client: reqwest::Client,
    server: actix_web::dev::ServerHandle,
}

impl Mounted {
    pub fn listener() -> (std::net::TcpListener, String) {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/mounted", listener.local_addr().unwrap());
        (listener, url)
    }

    pub fn start(
        holdover: &holdover::Holdover,
        (listener, url): (std::net::TcpListener, String),
        access_of: fn(&str) -> Option<holdover::http::Access>,
    ) -> Self {
        let api = holdover::http::Api::new(holdover.clone(), move |request| {
            let header = request.headers().get("authorization").unwrap().to_str().unwrap();
            access_of(header.trim_start_matches("Bearer").trim())
                .ok_or_else(|| actix_web::error::ErrorUnauthorized("unknown"))
        })
        .with_ports();
        let app = move || actix_web::App::new().service(api.mount("/mounted"));
        let server = actix_web::HttpServer::new(app).workers(1).disable_signals();
        let running = server.h1_allow_half_closed(false).listen(listener).unwrap().run();
        let server = running.handle();
        tokio::spawn(running);
        Self { url, client: client(), server }
    }

    pub fn request(&self, who: &str, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("{}{path}", self.url)).bearer_auth(who)
    }

    pub async fn get(&self, who: &str, path: &str) -> Answer {
        Answer::to(self.request(who, Method::GET, path)).await
    }

    pub async fn post(&self, who: &str, path: &str, body: Value) -> Answer {
        Answer::to(self.request(who, Method::POST, path).json(&body)).await
    }

    pub async fn stop(self) {
        self.server.stop(false).await;
    }
}
