//! A socket in front of the engine that answers every pull itself, so that no registry is dialled.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use base64::Engine;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy};
use tokio::net::{UnixListener, UnixStream};
use tokio_util::task::AbortOnDropHandle;

use crate::support::{BUSYBOX, Rig, docker};

#[derive(Clone, Copy)]
pub enum Pull {
    /// The engine answers with this status and message.
    Fails(u16, &'static str),
    /// The download begins, and ends with this message.
    Breaks(&'static str),
    /// From then on, the image's name stands for the busybox image.
    Succeeds,
}

#[derive(Default)]
struct State {
    image: String,
    /// The last one repeats.
    script: VecDeque<Pull>,
    logins: Vec<Value>,
    is_pulled: bool,
}

pub struct Registry {
    state: Arc<Mutex<State>>,
    _listener: AbortOnDropHandle<()>,
}

impl Registry {
    pub fn in_front_of(rig: &mut Rig) -> Self {
        let listener = UnixListener::bind(rig.path("docker.sock")).unwrap();
        rig.configure(&format!("docker_host = 'unix://{}'", rig.path("docker.sock").display()));
        let (state, engine) = (Arc::<Mutex<State>>::default(), docker::socket());
        let shared = state.clone();
        let accept = async move {
            while let Ok((client, _)) = listener.accept().await {
                let engine = UnixStream::connect(&engine).await.unwrap();
                tokio::spawn(relay(client, engine, shared.clone()));
            }
        };
        Self { state, _listener: AbortOnDropHandle::new(tokio::spawn(accept)) }
    }

    /// Makes the engine lack the image, and says how its pulls go.
    pub fn expect(&self, image: &str, script: &[Pull]) {
        let script = script.iter().copied().collect();
        *self.state.lock().unwrap() = State { image: image.into(), script, ..State::default() };
    }

    /// The credentials of each pull since then, with null for none.
    pub fn pulls(&self) -> Vec<Value> {
        self.state.lock().unwrap().logins.clone()
    }
}

enum Action {
    Forward(Vec<u8>),
    Answer(u16, String),
}

impl State {
    fn decide(&mut self, request: &[u8]) -> Action {
        let text = String::from_utf8_lossy(request);
        let line = text.lines().next().unwrap_or_default();
        let inspection = format!("/images/{}/json", self.image);
        if line.contains("fromImage=") {
            self.pull(&text)
        } else if !line.contains(&inspection) {
            Action::Forward(request.into())
        } else if self.is_pulled {
            Action::Forward(
                text.replacen(&inspection, &format!("/images/{BUSYBOX}/json"), 1).into(),
            )
        } else {
            Action::Answer(404, json!({"message": "no such image"}).to_string())
        }
    }

    fn pull(&mut self, request: &str) -> Action {
        let header = request.lines().find_map(|line| line.strip_prefix("x-registry-auth: "));
        self.logins.push(header.map_or(Value::Null, |header| {
            let login = base64::engine::general_purpose::URL_SAFE.decode(header).unwrap();
            serde_json::from_slice(&login).unwrap()
        }));
        let pull = self.script[0];
        if self.script.len() > 1 {
            self.script.pop_front();
        }
        self.is_pulled = matches!(pull, Pull::Succeeds);
        let begun = json!({"status": "Pulling fs layer", "id": "layer"});
        match pull {
            Pull::Fails(status, message) => {
                Action::Answer(status, json!({"message": message}).to_string())
            }
            Pull::Breaks(message) => Action::Answer(
                200,
                format!("{begun}\n{}\n", json!({"errorDetail": {"message": message}})),
            ),
            Pull::Succeeds => Action::Answer(200, format!("{begun}\n")),
        }
    }
}

async fn relay(mut client: UnixStream, mut engine: UnixStream, state: Arc<Mutex<State>>) {
    let ((mut from_client, mut to_client), (mut from_engine, mut to_engine)) =
        (client.split(), engine.split());
    let requests = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            let action = state.lock().unwrap().decide(&buffer[..length]);
            match action {
                Action::Forward(bytes) => to_engine.write_all(&bytes).await.ok()?,
                Action::Answer(status, body) => return Some((status, body)),
            }
        }
        None
    };
    let answer = tokio::select! {
        answer = requests => answer,
        _ = copy(&mut from_engine, &mut to_client) => None,
    };
    if let Some((status, body)) = answer {
        let length = body.len();
        let head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}");
        drop(to_client.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await);
    }
}
