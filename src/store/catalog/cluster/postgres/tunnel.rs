//! Carries sqlx's connections from a private Unix socket to the server, over TLS of our own.
//!
//! sqlx takes neither a verifier nor a stream. Nothing that it sends leaves this process until the
//! server has been verified.

use std::fs::DirBuilder;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy, sink, split};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::task::AbortOnDropHandle;

use super::CONNECT_TIMEOUT;
use super::tls::Trust;
use crate::model::{Cause, Error, Result};
use crate::support::runtime::random_id;

/// PostgreSQL's `SSLRequest` message: its length, and its code.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
/// The SQLSTATE `cannot_connect_now`, after which a pool tries again.
const TRY_AGAIN: &str = "57P03";
/// The SQLSTATE `connection_failure`.
const FAILED: &str = "08006";
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Upstream {
    /// What its certificate should say.
    pub name: String,
    pub address: String,
    pub port: u16,
    pub trust: Trust,
}

/// It listens until it is dropped, or its runtime ends.
pub struct Tunnel {
    folder: PathBuf,
    _listener: AbortOnDropHandle<()>,
}

impl Tunnel {
    pub fn open(upstream: Upstream, data_dir: &Path) -> Result<Self> {
        let listen = |parent: &Path| {
            let folder = PrivateFolder::create_in(parent)?;
            let listener =
                UnixListener::bind(folder.0.join(format!(".s.PGSQL.{}", upstream.port)))?;
            io::Result::Ok((folder, listener))
        };
        // A data directory's path may be too long for a socket, and a container may have no /tmp.
        let (folder, listener) =
            listen(&std::env::temp_dir()).or_else(|_| listen(data_dir)).map_err(|error| {
                let text = format!(
                    "cannot make the local socket that TLS to PostgreSQL needs: {error}; set TMPDIR to a writable folder with a short path"
                );
                Error::Settings(Cause::new(text, error))
            })?;
        let path = folder.0.clone();
        let accepting = tokio::spawn(accept(listener, folder, Arc::new(upstream)));
        Ok(Self { folder: path, _listener: AbortOnDropHandle::new(accepting) })
    }

    /// The folder of the socket, which is how PostgreSQL's clients name one.
    pub fn folder(&self) -> &Path {
        &self.folder
    }
}

/// Owns the folder, so that closing Holdover removes it even while handles remain.
async fn accept(listener: UnixListener, _folder: PrivateFolder, upstream: Arc<Upstream>) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(upstream.clone().serve(client))),
            Err(error) => {
                tracing::warn!(%error, "cannot take a connection to PostgreSQL");
                sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

impl Upstream {
    async fn serve(self: Arc<Self>, mut client: UnixStream) {
        let connected = timeout(CONNECT_TIMEOUT, self.connect()).await;
        let ended = match connected.unwrap_or_else(|late| Err(late.into())) {
            Ok(server) => relay(&mut client, server).await,
            Err(error) => refuse(&mut client, &error).await,
        };
        if let Err(error) = ended {
            tracing::debug!(%error, "a connection to PostgreSQL broke");
        }
    }

    async fn connect(&self) -> io::Result<TlsStream<TcpStream>> {
        let config = self.trust.client_config().await.map_err(io::Error::other)?;
        let name = ServerName::try_from(self.name.clone()).map_err(io::Error::other)?;
        let mut server = TcpStream::connect((self.address.as_str(), self.port)).await?;
        server.set_nodelay(true)?;
        server.write_all(&SSL_REQUEST).await?;
        if server.read_u8().await? != b'S' {
            return Err(io::Error::other("the server does not support TLS"));
        }
        TlsConnector::from(Arc::new(config)).connect(name, server).await
    }
}

/// Ends with either side, so that a silent server cannot keep a connection that sqlx has dropped.
async fn relay(client: &mut UnixStream, server: TlsStream<TcpStream>) -> io::Result<()> {
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = split(server);
    let requests = async {
        copy(&mut from_client, &mut to_server).await?;
        to_server.shutdown().await
    };
    let answers = async {
        match copy(&mut from_server, &mut to_client).await {
            // With TLS 1.3, this is where a server turns down the client's certificate.
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                to_client.write_all(&error_response(&error)).await
            }
            copied => copied.map(drop),
        }
    };
    tokio::select! {
        sent = requests => sent,
        received = answers => received,
    }
}

/// Reports the error to sqlx as a PostgreSQL server would, and waits for it to disconnect.
async fn refuse(client: &mut UnixStream, error: &io::Error) -> io::Result<()> {
    client.write_all(&error_response(error)).await?;
    timeout(CONNECT_TIMEOUT, copy(client, &mut sink())).await?.map(drop)
}

fn error_response(error: &io::Error) -> Vec<u8> {
    let state = if error.kind() == io::ErrorKind::ConnectionRefused { TRY_AGAIN } else { FAILED };
    let message = error.to_string().replace('\0', " ");
    let fields = format!("SFATAL\0C{state}\0M{message}\0\0");
    [b"E", &(fields.len() as u32 + 4).to_be_bytes()[..], fields.as_bytes()].concat()
}

/// Only this user can enter it, so nobody else can connect with the client's certificate.
struct PrivateFolder(PathBuf);

impl PrivateFolder {
    fn create_in(parent: &Path) -> io::Result<Self> {
        let path = parent.join(format!("holdover-{:.12}", random_id()));
        DirBuilder::new().mode(0o700).create(&path).map(|()| Self(path))
    }
}

impl Drop for PrivateFolder {
    fn drop(&mut self) {
        if let Err(error) = std::fs::remove_dir_all(&self.0) {
            tracing::warn!(%error, folder = ?self.0, "could not remove a socket's folder");
        }
    }
}
