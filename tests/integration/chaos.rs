//! Many clients take turns while the server, its containers, its engine and its store all fail.
//!
//! `CHAOS_FAULTS` and `CHAOS_SEED` set the length and the seed. The seed fixes which faults come and
//! in what order; where in a turn each one lands is up to the machine.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::time::Duration;

use reqwest::Method;
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::support::*;

const SCOPES: usize = 6;
const CLIENTS: usize = 8;

const SETTINGS: &str = "max_sandboxes = 4\ngc_interval = '2s'\nsandbox.keep_snapshots = 5\nsandbox.max_defer = '2s'\nsandbox.pool = 1\ntemplates.agent.pool = 0";

/// What the clients know to be so.
#[derive(Default)]
struct Model {
    /// The lines of each scope's log whose writes were acknowledged, and those that were tried.
    acknowledged: [BTreeSet<String>; SCOPES],
    attempted: [BTreeSet<String>; SCOPES],
    receipts: usize,
}

struct World {
    url: watch::Sender<String>,
    token: String,
    http: reqwest::Client,
    model: Mutex<Model>,
    /// Turns that have ended, well or not. Faults are paced by it, and not by the clock.
    turns: watch::Sender<usize>,
}

impl World {
    async fn call(&self, method: Method, path: &str, body: String) -> Option<Value> {
        let request = self
            .http
            .request(method, format!("{}{path}", *self.url.borrow()))
            .bearer_auth(&self.token)
            .body(body);
        let answer = Answer::try_to(request).await.ok()?;
        assert_ne!(answer.status, 500, "{path}: {}", answer.body);
        (answer.status < 300).then_some(answer.body)
    }

    async fn write(
        &self,
        scope: usize,
        handle: &str,
        line: String,
        by_command: bool,
    ) -> Option<()> {
        self.model.lock().unwrap().attempted[scope].insert(line.clone());
        if by_command {
            let path = format!("{handle}/exec");
            let exec = self.call(
                Method::POST,
                &path,
                json!({"command": format!("echo {line} >> log")}).to_string(),
            );
            (exec.await?["exit_code"] == 0).then_some(())?;
        } else {
            self.call(
                Method::PUT,
                &format!("{handle}/files?path=log&append=true"),
                format!("{line}\n"),
            )
            .await?;
        }
        self.model.lock().unwrap().acknowledged[scope].insert(line);
        Some(())
    }

    async fn turn(&self, scope: usize, name: &str) -> Option<()> {
        let lease = self
            .call(
                Method::POST,
                "/v1/leases",
                json!({"scope": scope.to_string(), "ttl_ms": 3000}).to_string(),
            )
            .await?;
        let lease = format!("/v1/leases/{}", lease["id"].as_str()?);
        let hold = self
            .call(Method::POST, &format!("{lease}/holds"), json!({"label": name}).to_string())
            .await?;
        let hold = format!("/v1/holds/{}", hold["id"].as_str()?);
        let work = async {
            self.write(scope, &lease, format!("{name}.1"), false).await?;
            self.write(scope, &lease, format!("{name}.2"), true).await?;
            self.call(Method::PUT, &format!("{lease}/files?path=bulk"), name.repeat(100_000))
                .await?;
            self.call(Method::POST, &format!("{lease}/release"), String::new()).await?;
            self.write(scope, &hold, format!("{name}.3"), false).await
        };
        work.await;
        self.call(Method::DELETE, &hold, String::new()).await;
        let snapshot = self
            .call(Method::POST, &format!("{lease}/release?wait=true"), String::new())
            .await?["snapshot"]
            .clone();

        let promised: Vec<String> = self.model.lock().unwrap().acknowledged[scope]
            .iter()
            .filter(|line| line.starts_with(&format!("{name}.")))
            .cloned()
            .collect();
        let log = self
            .call(
                Method::GET,
                &format!("/v1/scopes/{scope}/snapshots/{snapshot}/files?path=log"),
                String::new(),
            )
            .await?;
        assert!(
            promised.iter().all(|line| log.as_str().unwrap().lines().any(|saved| saved == line)),
            "{promised:?} are not in snapshot {snapshot}"
        );
        self.model.lock().unwrap().receipts += 1;
        Some(())
    }

    async fn client(&self, number: usize, mut random: fastrand::Rng) {
        for turn in 0.. {
            if self.turn(random.usize(..SCOPES), &format!("c{number}t{turn}")).await.is_none() {
                // As a real client backs off.
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            self.turns.send_modify(|turns| *turns += 1);
        }
    }

    async fn after_turns(&self, count: usize) {
        let target = *self.turns.borrow() + count;
        self.turns.subscribe().wait_for(|turns| *turns >= target).await.unwrap();
    }

    async fn after_receipts(&self, count: usize) {
        let target = self.model.lock().unwrap().receipts + count;
        until("turns work again", async || self.model.lock().unwrap().receipts >= target).await;
    }
}

/// Swaps the store's folder with a file in one step, so every request to it fails, or swaps it back.
fn toggle_store(rig: &Rig) {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    renameat_with(CWD, rig.path("data/store"), CWD, rig.path("stand-in"), RenameFlags::EXCHANGE)
        .unwrap();
}

enum Engine {
    Docker(Proxy),
    Kubernetes(Wire),
}

impl Engine {
    async fn of(rig: &mut Rig) -> Self {
        if kubernetes::guest_image().is_none() {
            return Self::Docker(rig.behind_proxy());
        }
        // A turn fails only once it has waited this long for the API server.
        rig.configure(&format!("{SETTINGS}\nengine_timeout = '6s'"));
        Self::Kubernetes(rig.on_a_wire().await)
    }

    /// Kills a container, or deletes a pod. It may have ended by itself meanwhile.
    async fn end(&self, name: &str) {
        let (program, args): (_, &[_]) = match self {
            Self::Docker(_) => ("docker", &["kill"]),
            Self::Kubernetes(_) => ("kubectl", &["delete", "--wait=false", "pod"]),
        };
        tokio::process::Command::new(program).args(args).arg(name).output().await.unwrap();
    }

    fn set_down(&self, is_down: bool) {
        match self {
            Self::Docker(proxy) if is_down => proxy.go_down(),
            Self::Docker(proxy) => proxy.heal(),
            Self::Kubernetes(wire) => wire.set(if is_down { Weather::Down } else { Weather::Fine }),
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn no_acknowledged_write_is_lost_and_nothing_is_left_behind() {
    let (faults, seed) = (setting("CHAOS_FAULTS", 12), setting("CHAOS_SEED", 1));
    let mut rig = Rig::new(SETTINGS).await;
    std::fs::write(rig.path("stand-in"), "").unwrap();
    let engine = Engine::of(&mut rig).await;
    let mut server = Server::start(&rig).await;
    let world = World {
        url: watch::Sender::new(server.url.clone()),
        token: server.token.clone(),
        http: server.client.clone(),
        model: Mutex::default(),
        turns: Default::default(),
    };

    let mut random = fastrand::Rng::with_seed(seed);
    let clients = futures_util::future::join_all(
        (0..CLIENTS).map(|number| world.client(number, random.fork())),
    );
    let inject = async {
        let mut kinds = Vec::new();
        for _ in 0..faults {
            world.after_receipts(random.usize(1..6)).await;
            if kinds.is_empty() {
                kinds = vec![0, 1, 2, 3];
                random.shuffle(&mut kinds);
            }
            let (pick, length) = (random.usize(..), random.usize(1..10));
            match kinds.pop().unwrap() {
                0 => {
                    server.process.kill().await.unwrap();
                    server = Server::start(&rig).await;
                    world.url.send_replace(server.url.clone());
                }
                1 => {
                    let containers = rig.containers().await;
                    engine.end(&containers[pick % containers.len()]).await;
                }
                2 => {
                    engine.set_down(true);
                    world.after_turns(length).await;
                    engine.set_down(false);
                }
                _ => {
                    toggle_store(&rig);
                    world.after_turns(length).await;
                    toggle_store(&rig);
                }
            }
        }
        world.after_receipts(1).await;
    };
    tokio::select! {
        _ = clients => unreachable!(),
        () = inject => {}
    }

    let model = world.model.into_inner().unwrap();
    for scope in 0..SCOPES {
        let path = format!("/v1/scopes/{scope}");
        server.sh(&path, "touch log").await;
        server.post(&format!("{path}/stop"), json!({})).await.expect(204);
        let log = server.sh(&path, "cat log").await;
        let lines: BTreeSet<String> = log.lines().map(String::from).collect();
        assert_eq!(
            model.acknowledged[scope].difference(&lines).collect::<Vec<_>>(),
            [""; 0],
            "acknowledged and lost"
        );
        assert!(
            lines.is_subset(&model.attempted[scope]) && lines.len() == log.lines().count(),
            "a write is torn or was repeated: {log}"
        );
        let mut turns: Vec<&str> =
            log.lines().map(|line| line.split('.').next().unwrap()).collect();
        turns.dedup();
        assert_eq!(
            turns.len(),
            turns.iter().collect::<BTreeSet<_>>().len(),
            "two turns overlapped: {log}"
        );
    }
    assert_eq!(server.post("/v1/verify", json!({})).await.expect(200)["damaged"], json!([]));
    server.post("/v1/gc", json!({})).await.expect(200);
    server.stop(&rig).await;
    assert_eq!(rig.cli(&["gc", "--dry-run"]).await.matches("stray_file").count(), 0);
    let writes: usize = model.acknowledged.iter().map(BTreeSet::len).sum();
    println!(
        "seed {seed}: {faults} faults, {} turns, {} receipts checked, {writes} acknowledged writes",
        *world.turns.borrow(),
        model.receipts
    );
}
