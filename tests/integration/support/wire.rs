//! A wire to a server, which can be cut.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Weather {
    Fine,
    /// Nothing gets through, and neither end is told.
    Silent,
    /// Every connection is dropped.
    Down,
}

/// A TCP proxy on loopback.
pub struct Wire {
    pub address: String,
    weather: watch::Sender<Weather>,
    requests: Arc<Mutex<Vec<String>>>,
    trigger: Arc<Mutex<Option<&'static str>>>,
    _listener: AbortOnDropHandle<()>,
}

impl Wire {
    pub async fn to(server: &str) -> Self {
        let (listener, server) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), server.to_owned());
        let (weather, requests) =
            (watch::Sender::new(Weather::Fine), Arc::<Mutex<Vec<String>>>::default());
        let (address, sky, log) =
            (listener.local_addr().unwrap().to_string(), weather.subscribe(), requests.clone());
        let trigger = Arc::<Mutex<Option<&str>>>::default();
        let tap = Tap { log, trigger: trigger.clone(), weather: weather.clone() };
        let accept = async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (mut server, mut sky, tap) =
                    (TcpStream::connect(&server).await.unwrap(), sky.clone(), tap.clone());
                client.set_nodelay(true).and(server.set_nodelay(true)).unwrap();
                tokio::spawn(async move {
                    let ((from_client, to_client), (from_server, to_server)) =
                        (client.split(), server.split());
                    tokio::select! {
                        () = carry(from_client, to_server, sky.clone(), Some(&tap)) => {}
                        () = carry(from_server, to_client, sky.clone(), None) => {}
                        _ = sky.wait_for(|weather| *weather == Weather::Down) => {}
                    }
                });
            }
        };
        Self {
            address,
            weather,
            requests,
            trigger,
            _listener: AbortOnDropHandle::new(tokio::spawn(accept)),
        }
    }

    pub fn set(&self, weather: Weather) {
        self.weather.send_replace(weather);
    }

    /// Goes silent at the first HTTP request that begins with `text`, and holds it back.
    pub fn hold_at(&self, text: &'static str) {
        *self.trigger.lock().unwrap() = Some(text);
    }

    /// The first lines of the HTTP requests since this was last asked.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// What looks at the requests on a wire.
#[derive(Clone)]
struct Tap {
    log: Arc<Mutex<Vec<String>>>,
    trigger: Arc<Mutex<Option<&'static str>>>,
    weather: watch::Sender<Weather>,
}

async fn carry(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut sky: watch::Receiver<Weather>,
    tap: Option<&Tap>,
) {
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = from.read(&mut buffer).await.unwrap_or(0);
        let start = String::from_utf8_lossy(&buffer[..length.min(400)]).into_owned();
        if let (Some(tap), Some((request, _))) = (tap, start.split_once(" HTTP/1.1\r\n")) {
            if tap.trigger.lock().unwrap().take_if(|text| request.starts_with(*text)).is_some() {
                tap.weather.send_replace(Weather::Silent);
            }
            tap.log.lock().unwrap().push(request.to_owned());
        }
        if sky.wait_for(|weather| *weather == Weather::Fine).await.is_err()
            || length == 0
            || to.write_all(&buffer[..length]).await.is_err()
        {
            return;
        }
    }
}
