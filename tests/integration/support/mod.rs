//! What the tests share: a data directory that cleans up after itself, and ways to inject faults.

mod app;
pub mod docker;
pub mod e2b;
mod fake;
#[allow(dead_code, reason = "the tests of engines use the rest")]
pub mod kubernetes;
mod proxy;
mod server;
mod store;
#[allow(dead_code, reason = "the tests of a cluster use the rest")]
mod wire;

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

pub use app::{APP, Visitor};
pub use docker::{BUSYBOX, DEBIAN, PYTHON, docker};
pub use fake::FAKE;
use futures_util::{Stream, StreamExt};
use holdover::{EventKind, Events, Holdover, Lease, Sandbox, Scope, ScopeState, Settings, Start};
pub use proxy::Proxy;
pub use server::{Answer, Server, Sse, client, proc_status, upgrade};
pub use store::{FaultyStore, Op};
use tempfile::TempDir;
pub use wire::{Weather, Wire};

/// Only a test that has already failed waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The templates of root and of uid 1000. Each also names a scope.
pub const USERS: [&str; 2] = ["default", "agent"];

/// A data directory and its settings. Dropping it removes all that its store made on the engine.
pub struct Rig {
    pub folder: TempDir,
    pub store_id: String,
    image: String,
    extra: String,
}

impl Rig {
    pub async fn new(extra: &str) -> Self {
        Self::on(BUSYBOX, extra).await
    }

    /// `extra` is TOML with dotted keys, such as `sandbox.max_defer = 0`.
    pub async fn on(image: &str, extra: &str) -> Self {
        let mut rig = Self::unopened(image, extra);
        if image == FAKE {
            return rig;
        }
        let holdover = Holdover::builder(rig.settings()).on_demand().start().await.unwrap();
        rig.store_id = holdover.store_id().to_owned();
        holdover.close().await.unwrap();
        rig
    }

    /// One with no data directory yet. It cleans up only once it is given a `store_id`.
    pub fn unopened(image: &str, extra: &str) -> Self {
        match image {
            FAKE => {}
            PYTHON => docker::ensure_python_image(),
            _ => docker::ensure_images(),
        }
        let mut rig = Self {
            folder: tempfile::tempdir().unwrap(),
            store_id: String::new(),
            image: image.into(),
            extra: String::new(),
        };
        rig.configure(extra);
        rig
    }

    pub fn configure(&mut self, extra: &str) {
        extra.clone_into(&mut self.extra);
        std::fs::write(self.path("holdover.toml"), self.toml()).unwrap();
    }

    fn toml(&self) -> String {
        let unless_set = |key: &str, value: &str| {
            if self.extra.contains(&format!("{key} ")) {
                String::new()
            } else {
                format!("{key} = {value}\n")
            }
        };
        let defaults = [
            ("sandbox.image", format!("{:?}", self.image)),
            ("sandbox.pool", "0".into()),
            ("sandbox.park_timeout", "0".into()),
            ("templates.agent.user", "'1000'".into()),
            ("listen", "'127.0.0.1:0'".into()),
        ];
        let runtime = std::env::var("TEST_RUNTIME")
            .map(|name| unless_set("sandbox.runtime", &format!("{name:?}")));
        // A test that counts snapshots means the count to decide.
        let by_count =
            ["sandbox.keep_within", "sandbox.keep_daily"].map(|key| unless_set(key, "0"));
        let is_pod = self.image != FAKE && !self.extra.contains("engine =");
        let pods = kubernetes::guest_image().filter(|_| is_pod).map(|image| {
            let guest = unless_set("kubernetes.guest_image", &format!("{image:?}"));
            format!(
                "engine = 'kubernetes'\n{guest}{}",
                unless_set("sandbox.pod.memory_request", "'16MiB'")
            )
        });
        format!(
            "data_dir = {:?}\n{}{}{}{}{}",
            self.path("data"),
            pods.unwrap_or_default(),
            runtime.unwrap_or_default(),
            defaults.map(|(key, value)| unless_set(key, &value)).concat(),
            if self.extra.contains("keep_snapshots") { by_count.concat() } else { String::new() },
            self.extra
        )
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn settings(&self) -> Settings {
        Settings::from_toml(&self.toml()).unwrap()
    }

    pub async fn start(&self) -> Holdover {
        match self.image.as_str() {
            FAKE => fake::start(self.settings()).await,
            _ => Holdover::start(self.settings()).await.unwrap(),
        }
    }

    pub async fn start_with_faulty_store(&self) -> (Holdover, FaultyStore) {
        let store = FaultyStore::at(&self.path("data/store"));
        (
            Holdover::builder(self.settings())
                .store(std::sync::Arc::new(store.clone()))
                .start()
                .await
                .unwrap(),
            store,
        )
    }

    /// Routes this rig's Docker requests through a proxy.
    pub fn behind_proxy(&mut self) -> Proxy {
        let proxy = Proxy::listen(self.path("docker.sock"));
        self.configure(&format!(
            "docker_host = 'unix://{}'\n{}",
            self.path("docker.sock").display(),
            self.extra
        ));
        proxy
    }

    pub async fn containers(&self) -> Vec<String> {
        if kubernetes::guest_image().is_some() {
            return kubernetes::pods_of(&self.store_id).await;
        }
        self.on_engine(&["ps", "--all", "--format", "{{.Names}}"]).await
    }

    pub async fn volumes(&self) -> Vec<String> {
        self.on_engine(&["volume", "ls", "--quiet"]).await
    }

    async fn on_engine(&self, list: &[&str]) -> Vec<String> {
        docker(&[list, &["--filter", &self.label()]].concat())
            .await
            .lines()
            .map(String::from)
            .collect()
    }

    pub fn label(&self) -> String {
        format!("label=holdover.store={}", self.store_id)
    }

    /// The folders of the store that hold scopes.
    pub fn stored_scopes(&self) -> Vec<PathBuf> {
        let mut folders = entries(self.path("data/store"));
        folders.retain(|folder| folder.is_dir() && folder.file_name().unwrap().len() == 32);
        folders
    }

    /// Every file of every scope in the store, but for its records, oldest first.
    pub fn packs(&self) -> Vec<PathBuf> {
        let mut packs: Vec<PathBuf> = self.stored_scopes().into_iter().flat_map(entries).collect();
        packs.retain(|file| !file.to_string_lossy().contains(".record"));
        packs.sort_by_cached_key(|pack| pack.metadata().and_then(|pack| pack.modified()).ok());
        packs
    }

    /// Closes Holdover, and checks that it has left nothing but the guest's volume and the shared network.
    pub async fn close(&self, holdover: Holdover) {
        holdover.close().await.unwrap();
        match self.image.as_str() {
            FAKE => assert!(!holdover.settings().data_dir.exists() && !self.path("data").exists()),
            _ => self.assert_nothing_left().await,
        }
    }

    pub async fn assert_nothing_left(&self) {
        assert_eq!(self.containers().await, [""; 0]);
        // The one that sandboxes share has no container's name.
        let networks = self.on_engine(&["network", "ls", "--format", "{{.Name}}"]).await;
        assert!(networks.iter().all(|name| name.matches('-').count() == 1), "{networks:?}");
        assert_eq!(
            self.volumes()
                .await
                .into_iter()
                .filter(|name| !name.contains("-guest-"))
                .collect::<Vec<_>>(),
            [""; 0]
        );
    }

    /// One of this package's programs, on this rig's settings and with none from the environment.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(program);
        std::env::vars()
            .filter(|(name, _)| name.starts_with("HOLDOVER_"))
            .fold(&mut command, |command, (name, _)| command.env_remove(name));
        command.env("HOLDOVER_CONFIG", self.path("holdover.toml")).current_dir(self.folder.path());
        command
            .envs(Some(("KUBECONFIG", self.path("kubeconfig"))).filter(|(_, path)| path.exists()));
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true);
        command
    }

    pub fn command(&self, args: &[&str]) -> tokio::process::Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_holdover"));
        command.args(args);
        command
    }

    /// Runs `holdover`, which must succeed, and gives its output.
    pub async fn cli(&self, args: &[&str]) -> String {
        let output = self.command(args).output().await.unwrap();
        assert!(
            output.status.success(),
            "holdover {args:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8_lossy(&output.stdout).into_owned()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        docker::remove_all_of(&self.store_id);
        kubernetes::guest_image().inspect(|_| kubernetes::remove_all_of(&self.store_id));
    }
}

pub fn entries(folder: PathBuf) -> Vec<PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path()).collect()
}

/// Runs a program of the host, which must succeed, and gives its output.
pub async fn run(program: &str, args: &[&dyn AsRef<std::ffi::OsStr>]) -> String {
    let output = tokio::process::Command::new(program).args(args).output().await.unwrap();
    assert!(output.status.success(), "{program}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}

/// A file of a snapshot.
pub async fn saved(holdover: &Holdover, name: &str, snapshot: &str, path: &str) -> String {
    let snapshot: holdover::SnapshotRef = snapshot.parse().unwrap();
    String::from_utf8(bytes_of(holdover.read_snapshot(&scope(name), snapshot, path).await).await)
        .unwrap()
}

pub async fn numbers(holdover: &Holdover, name: &str) -> Vec<u64> {
    holdover.snapshots(&scope(name)).await.unwrap().iter().map(|snapshot| snapshot.number).collect()
}

pub fn scope(name: &str) -> Scope {
    Scope::new(name)
}

pub async fn acquire(holdover: &Holdover, name: &str) -> Lease {
    holdover.acquire(scope(name)).await.unwrap()
}

/// The scope that is named after one of [`USERS`].
pub async fn acquire_as(holdover: &Holdover, template: &str) -> Lease {
    holdover.acquire(scope(template)).template(template).await.unwrap()
}

/// Runs a case as root and as uid 1000.
pub async fn as_each_user(image: &str, settings: &str, case: impl AsyncFn(&Holdover, Lease)) {
    let rig = Rig::on(image, settings).await;
    let holdover = rig.start().await;
    for user in USERS {
        case(&holdover, acquire_as(&holdover, user).await).await;
    }
    rig.close(holdover).await;
}

/// Runs shell text, which must succeed, and gives its output without the last newline.
pub async fn sh(sandbox: &Sandbox, text: &str) -> String {
    let output = sandbox.exec(format!("set -e; {text}")).await.unwrap();
    assert!(
        output.status.success(),
        "{text}: {}: {}{}",
        output.status,
        output.stdout_text(),
        output.stderr_text()
    );
    output.stdout_text().trim_end().to_owned()
}

/// A whole turn. Gives the command's output.
pub async fn turn(holdover: &Holdover, name: &str, text: &str) -> String {
    let lease = acquire(holdover, name).await;
    let output = sh(&lease, text).await;
    lease.release().await.unwrap();
    output
}

/// Releases, removes the container, and acquires again.
pub async fn cycle(holdover: &Holdover, lease: Lease) -> Lease {
    lease.release().await.unwrap();
    holdover.stop(lease.scope()).await.unwrap();
    let again = holdover.acquire(lease.scope().clone()).await.unwrap();
    assert_eq!(again.start(), Start::Restored);
    again
}

pub async fn container_of(holdover: &Holdover, name: &str) -> String {
    holdover.status(&scope(name)).await.unwrap().container.unwrap()
}

/// The value of a metric, which is named with its labels and without `holdover_`.
pub async fn metric(holdover: &Holdover, name: &str) -> u64 {
    let (all, start) = (holdover.metrics().await.unwrap(), format!("holdover_{name} "));
    all.lines().find_map(|line| line.strip_prefix(&start)).map_or(0, |value| value.parse().unwrap())
}

/// How many saves have followed the journal in the workspace.
pub async fn journaled_saves(holdover: &Holdover) -> u64 {
    metric(holdover, r#"scans_total{by="journal"}"#).await
}

/// Waits for something in the real world that offers no notification.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let poll = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(PATIENCE, poll)
        .await
        .unwrap_or_else(|_| panic!("it never came about that {what}"));
}

pub async fn until_state(holdover: &Holdover, name: &str, state: ScopeState) {
    until(&format!("{name} is {state}"), async || {
        holdover.status(&scope(name)).await.is_ok_and(|status| status.state == state)
    })
    .await;
}

pub async fn until_waiting(holdover: &Holdover, name: &str, count: usize) {
    until("the queue has its length", async || {
        holdover.status(&scope(name)).await.unwrap().waiting == count
    })
    .await;
}

pub async fn until_exists(sandbox: &Sandbox, path: &str) {
    until(&format!("{path} exists"), async || sandbox.stat(path).await.is_ok()).await;
}

/// The next event that `pick` accepts.
pub async fn next_event<T>(events: &mut Events, pick: impl Fn(EventKind) -> Option<T>) -> T {
    let find = async {
        loop {
            if let Some(found) = pick(events.next().await.unwrap().unwrap().kind) {
                return found;
            }
        }
    };
    tokio::time::timeout(PATIENCE, find).await.expect("the event never came")
}

/// The code of the error that a call must have given.
#[track_caller]
pub fn code<T>(result: holdover::Result<T>) -> &'static str {
    result.err().expect("the call should have failed").code()
}

/// Bytes that do not compress and do not repeat.
pub fn noise(
    seed: u64,
    length: u64,
) -> impl Stream<Item = std::io::Result<bytes::Bytes>> + Send + Unpin {
    let mut source = blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof();
    futures_util::stream::iter((0..length).step_by(1 << 18).map(move |start| {
        let mut chunk = vec![0; (length - start).min(1 << 18) as usize];
        source.fill(&mut chunk);
        Ok(chunk.into())
    }))
}

pub async fn hash<E: std::fmt::Debug>(
    chunks: impl Stream<Item = Result<bytes::Bytes, E>>,
) -> blake3::Hash {
    let add = async |mut hasher: blake3::Hasher, chunk: Result<bytes::Bytes, E>| {
        hasher.update(&chunk.unwrap()).clone()
    };
    chunks.fold(blake3::Hasher::new(), add).await.finalize()
}

pub async fn bytes_of(chunks: holdover::Result<holdover::ByteStream>) -> Vec<u8> {
    chunks.unwrap().map(|chunk| chunk.unwrap().to_vec()).concat().await
}

pub fn once(bytes: impl Into<bytes::Bytes>) -> impl Stream<Item = std::io::Result<bytes::Bytes>> {
    futures_util::stream::iter([Ok(bytes.into())])
}

pub async fn signal(process: &tokio::process::Child, name: &str) {
    let kill = format!("kill -{name} {}", process.id().unwrap());
    assert!(
        tokio::process::Command::new("sh").args(["-c", &kill]).status().await.unwrap().success()
    );
}

/// Changes the rig's catalog behind Holdover's back.
pub async fn run_sql(rig: &Rig, text: String) {
    let script = sqlx::raw_sql(sqlx::AssertSqlSafe(text));
    if let Some(url) = rig.settings().catalog_url.filter(|url| url.expose().starts_with("postgres"))
    {
        script.execute(&sqlx::PgPool::connect(url.expose()).await.unwrap()).await.unwrap();
        return;
    }
    let url = format!("sqlite://{}", rig.path("data/catalog.db").display());
    let catalog = sqlx::SqlitePool::connect(&url).await.unwrap();
    script.execute(&catalog).await.unwrap();
    catalog.close().await;
}
