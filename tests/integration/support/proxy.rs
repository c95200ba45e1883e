//! A socket in front of the engine, which can stall, refuse or cut what passes through.

use std::path::PathBuf;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Default)]
struct Rules {
    /// A request that holds this text waits until the rule is lifted.
    stalled: Option<&'static str>,
    /// A request that holds this text gets an error.
    refused: Option<&'static str>,
    /// A request that holds this text is told that there is no such thing.
    hidden: Option<&'static str>,
    /// What is written to a container never reaches it.
    deaf: bool,
    down: bool,
    /// Text in the engine's answers, and what takes its place. The two are of one length.
    replaced: Vec<(String, String)>,
}

#[derive(Default)]
struct Shared {
    rules: watch::Sender<Rules>,
    cuts: watch::Sender<()>,
    stalls: watch::Sender<usize>,
}

pub struct Proxy(
    Arc<Shared>,
    #[expect(dead_code, reason = "it listens until it is dropped")] AbortOnDropHandle<()>,
);

impl Proxy {
    pub fn listen(path: PathBuf) -> Self {
        let (listener, shared, engine) = (
            UnixListener::bind(path).unwrap(),
            Arc::new(Shared::default()),
            super::docker::socket(),
        );
        let state = shared.clone();
        let accept = async move {
            loop {
                let (client, _) = listener.accept().await.unwrap();
                if !state.rules.borrow().down {
                    tokio::spawn(relay(
                        client,
                        UnixStream::connect(&engine).await.unwrap(),
                        state.clone(),
                    ));
                }
            }
        };
        Self(shared, AbortOnDropHandle::new(tokio::spawn(accept)))
    }

    pub fn stall(&self, text: &'static str) {
        self.0.rules.send_modify(|rules| rules.stalled = Some(text));
    }

    pub async fn until_stalled(&self) {
        self.0.stalls.subscribe().wait_for(|stalls| *stalls > 0).await.unwrap();
    }

    pub fn refuse(&self, text: &'static str) {
        self.0.rules.send_modify(|rules| rules.refused = Some(text));
    }

    pub fn hide(&self, text: &'static str) {
        self.0.rules.send_modify(|rules| rules.hidden = Some(text));
    }

    pub fn deafen_guests(&self) {
        self.0.rules.send_modify(|rules| rules.deaf = true);
    }

    pub fn replace(&self, text: &str, with: &str) {
        self.0.rules.send_modify(|rules| rules.replaced.push((text.into(), with.into())));
    }

    /// The engine says of a killed container what Docker says of one that it went down under.
    pub fn pretend_to_have_crashed(&self) {
        self.replace(r#""ExitCode":137"#, r#""ExitCode":255"#);
    }

    /// Drops every connection.
    pub fn cut(&self) {
        self.0.cuts.send_replace(());
    }

    /// Drops every connection, and every new one.
    pub fn go_down(&self) {
        self.0.rules.send_modify(|rules| rules.down = true);
        self.cut();
    }

    pub fn heal(&self) {
        self.0.stalls.send_replace(0);
        self.0.rules.send_replace(Rules::default());
    }
}

async fn relay(mut client: UnixStream, mut engine: UnixStream, shared: Arc<Shared>) {
    let mut cuts = shared.cuts.subscribe();
    let ((mut from_client, mut to_client), (mut from_engine, mut to_engine)) =
        (client.split(), engine.split());
    let requests = async {
        let (mut buffer, mut attached) = (vec![0; 1 << 16], false);
        while let Ok(length @ 1..) = from_client.read(&mut buffer).await {
            let line = if attached {
                "".into()
            } else {
                String::from_utf8_lossy(&buffer[..length.min(300)])
            };
            let matches = |rule: Option<&str>| rule.is_some_and(|text| line.contains(text));
            if matches(shared.rules.borrow().refused) {
                return Some("500 Internal Server Error");
            } else if matches(shared.rules.borrow().hidden) {
                return Some("404 Not Found");
            } else if matches(shared.rules.borrow().stalled) {
                shared.stalls.send_modify(|stalls| *stalls += 1);
                shared.rules.subscribe().wait_for(|rules| !matches(rules.stalled)).await.unwrap();
            }
            let swallowed = attached && shared.rules.borrow().deaf;
            attached |= line.contains("/attach") || line.contains("/exec/");
            if !swallowed && to_engine.write_all(&buffer[..length]).await.is_err() {
                break;
            }
        }
        None
    };
    let answers = async {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(length @ 1..) = from_engine.read(&mut buffer).await {
            let answer = &mut buffer[..length];
            for (text, with) in &shared.rules.borrow().replaced {
                if let Some(at) = memchr::memmem::find(answer, text.as_bytes()) {
                    answer[at..][..text.len()].copy_from_slice(with.as_bytes());
                }
            }
            if to_client.write_all(answer).await.is_err() {
                break;
            }
        }
    };
    let refused = tokio::select! {
        refused = requests => refused,
        () = answers => None,
        _ = cuts.changed() => None,
    };
    if let Some(status) = refused {
        let body = r#"{"message":"refused by the test"}"#;
        let answer = format!(
            "HTTP/1.1 {status}\r\nContent-Type: application/json\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        drop(to_client.write_all(answer.as_bytes()).await);
    }
}
