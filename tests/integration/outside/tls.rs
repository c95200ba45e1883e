//! Certificates from the `openssl` command, and a proxy that puts TLS in front of a real server.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tokio_util::task::AbortOnDropHandle;

/// A certificate authority. Its folder also has a client's files, named as Docker wants them.
pub struct Authority(tempfile::TempDir);

impl Authority {
    pub fn new() -> Self {
        let authority = Self(tempfile::tempdir().unwrap());
        authority.request(&format!("-subj /CN=ca{} -keyout ca.key -out ca.pem", fastrand::u64(..)));
        authority.issue("cert.pem", "key.pem", "DNS:client");
        authority
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn root(&self) -> String {
        self.path("ca.pem").display().to_string()
    }

    pub fn openssl(&self, arguments: &str) {
        let mut command = std::process::Command::new("openssl");
        let output = command.args(arguments.split(' ')).current_dir(&self.0).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }

    fn request(&self, arguments: &str) {
        self.openssl(&format!(
            "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 {arguments}"
        ));
    }

    fn issue(&self, certificate: &str, key: &str, name: &str) {
        self.request(&format!(
            "-CA ca.pem -CAkey ca.key -subj /CN=leaf -addext basicConstraints=CA:FALSE -addext subjectAltName={name} -out {certificate} -keyout {key}"
        ));
    }

    /// A server with a new certificate, `server.pem`, for a name such as `IP:127.0.0.1`.
    pub fn server(&self, name: &str, clients: Clients) -> ServerConfig {
        self.issue("server.pem", "server.key", name);
        let read = |name| CertificateDer::from_pem_file(self.path(name)).unwrap();
        #[allow(deprecated, reason = "the other provider takes minutes to compile")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add(read("ca.pem")).unwrap();
        let verifier = match clients {
            Clients::Any => WebPkiClientVerifier::no_client_auth(),
            Clients::Certified => {
                WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                    .build()
                    .unwrap()
            }
        };
        let key = PrivateKeyDer::from_pem_file(self.path("server.key")).unwrap();
        ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_client_cert_verifier(verifier)
            .with_single_cert(vec![read("server.pem")], key)
            .unwrap()
    }
}

pub enum Clients {
    Any,
    Certified,
}

#[derive(Clone)]
pub enum Backend {
    Socket(PathBuf),
    Tcp(String),
    /// Its clients ask for TLS in the clear first.
    Postgres(String),
}

pub struct TlsProxy {
    pub address: String,
    reached: Arc<AtomicBool>,
    _listener: AbortOnDropHandle<()>,
}

impl TlsProxy {
    pub async fn start(config: ServerConfig, backend: Backend) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let (acceptor, reached) =
            (TlsAcceptor::from(Arc::new(config)), Arc::<AtomicBool>::default());
        let flag = reached.clone();
        let accept = async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, acceptor.clone(), backend.clone(), flag.clone()));
            }
        };
        Self { address, reached, _listener: AbortOnDropHandle::new(tokio::spawn(accept)) }
    }

    /// Whether a handshake has succeeded since this was last asked. Without one, nothing was sent.
    pub fn take_reached(&self) -> bool {
        self.reached.swap(false, SeqCst)
    }
}

async fn relay(
    mut client: TcpStream,
    acceptor: TlsAcceptor,
    backend: Backend,
    reached: Arc<AtomicBool>,
) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    if let Backend::Postgres(_) = backend {
        client.read_exact(&mut [0; 8]).await?;
        client.write_all(b"S").await?;
    }
    let mut client = match acceptor.accept(client).into_fallible().await {
        Ok(client) => client,
        // Closing with unread bytes would reset the connection, and lose the alert.
        Err((_, mut client)) => {
            client.shutdown().await?;
            return client.read_to_end(&mut Vec::new()).await.map(drop);
        }
    };
    reached.store(true, SeqCst);
    let mut server = match backend {
        Backend::Socket(path) => Either::Left(UnixStream::connect(path).await?),
        Backend::Tcp(address) | Backend::Postgres(address) => {
            Either::Right(TcpStream::connect(address).await?)
        }
    };
    copy_bidirectional(&mut client, &mut server).await.map(drop)
}
