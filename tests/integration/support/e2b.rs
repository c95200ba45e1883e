//! E2B's protocol, spoken without an SDK.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{Answer, Server};

pub fn frame(message: &Value) -> Vec<u8> {
    let text = message.to_string();
    [&[0], &(text.len() as u32).to_be_bytes()[..], text.as_bytes()].concat()
}

/// A sandbox, as the answer to its creation has it.
pub struct E2b(pub Value);

impl Server {
    pub async fn e2b_as(&self, key: &str, method: Method, path: &str, body: Value) -> Answer {
        let request = self.client.request(method, format!("{}{path}", self.url));
        Answer::to(request.header("x-api-key", key).json(&body)).await
    }

    pub async fn e2b(&self, method: Method, path: &str, body: Value) -> Answer {
        self.e2b_as(&self.token, method, path, body).await
    }

    pub async fn create_e2b(&self, mut options: Value) -> E2b {
        options["templateID"] = options.get("templateID").cloned().unwrap_or(json!("base"));
        E2b(self.e2b(Method::POST, "/v2/sandboxes", options).await.expect(201))
    }
}

impl E2b {
    pub fn text(&self, field: &str) -> &str {
        self.0[field].as_str().unwrap()
    }

    pub fn scope(&self) -> String {
        format!("e2b:{}", self.text("sandboxID"))
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/sandboxes/{}{rest}", self.text("sandboxID"))
    }

    pub async fn tell(&self, server: &Server, action: &str, body: Value) -> Answer {
        server.e2b(Method::POST, &self.path(action), body).await
    }

    pub async fn info(&self, server: &Server) -> Answer {
        server.e2b(Method::GET, &self.path(""), json!({})).await
    }

    pub async fn kill(&self, server: &Server) {
        server.e2b(Method::DELETE, &self.path(""), json!({})).await.expect(204);
    }

    pub fn inside(&self, server: &Server, method: Method, path: &str) -> RequestBuilder {
        let request = server.client.request(method, format!("{}{path}", server.url));
        request
            .header("e2b-sandbox-id", self.text("sandboxID"))
            .header("x-access-token", self.text("envdAccessToken"))
    }

    pub fn start(&self, server: &Server, body: Vec<u8>) -> RequestBuilder {
        let request = self.inside(server, Method::POST, "/process.Process/Start");
        request.header("content-type", "application/connect+json").body(body)
    }

    /// Runs shell text, which must succeed, and gives its output without the last newline.
    pub async fn sh(&self, server: &Server, text: &str) -> String {
        let message = json!({"process": {"cmd": "/bin/sh", "args": ["-ec", text]}, "stdin": false});
        let response = self.start(server, frame(&message)).send().await.unwrap();
        let (status, bytes) = (response.status(), response.bytes().await.unwrap());
        assert_eq!(status, 200, "{bytes:?}");
        let (mut rest, mut output, mut code) = (&bytes[..], Vec::new(), Value::Null);
        while let Some((head, after)) = rest.split_first_chunk::<5>() {
            let message;
            (message, rest) =
                after.split_at(u32::from_be_bytes(head[1..].try_into().unwrap()) as usize);
            let event = serde_json::from_slice::<Value>(message).unwrap()["event"].take();
            output.extend(
                STANDARD.decode(event["data"]["stdout"].as_str().unwrap_or_default()).unwrap(),
            );
            code = event["end"].get("exitCode").cloned().unwrap_or(code);
        }
        assert_eq!(code, 0, "{text}: {bytes:?}");
        String::from_utf8(output).unwrap().trim_end().to_owned()
    }

    /// Waits until the scope's latest snapshot has this content in the file.
    pub async fn until_saved(&self, server: &Server, path: &str, content: &str) {
        let saved = format!("/v1/scopes/{}/snapshots/latest/files?path={path}", self.scope());
        super::until("it has saved itself", async || server.get(&saved).await.body == content)
            .await;
    }
}
