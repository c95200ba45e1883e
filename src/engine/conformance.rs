//! What every engine and its guest must do. Each case runs on the simulated engine, and on the
//! engine that the environment names: Docker with the runtime in `TEST_RUNTIME`, or Kubernetes with
//! the guest's image in `TEST_GUEST_IMAGE`.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{FutureExt, stream};
use holdover_guest::protocol::{
    Identity, Input, Item, Lifetime, Limits, Output, ProcessRequest, Request, Setup, WORKSPACE_ROOT,
};

use super::simulated::{Machine, SimulatedEngine};
use super::{Blueprint, Engine, Status, Stop};
use crate::guest::{Client, Incoming, Link, NotConnected};
use crate::model::{Command, Error, Result, WriteOptions};
use crate::settings::{EngineKind, Settings, Template};
use crate::store::catalog::Catalog;
use crate::support::runtime::{Io, random_id};

struct Rig {
    engine: Arc<dyn Engine>,
    /// The same engine, as another store sees it.
    other_store: Arc<dyn Engine>,
    template: Template,
}

impl Rig {
    async fn create(&self) -> String {
        let (name, template) = (self.engine.new_container_name(), &self.template);
        let image = self
            .engine
            .template_image(template, &|_| {})
            .await
            .expect("run scripts/test, which builds the images");
        self.engine
            .create(Blueprint { name: &name, image: &image, template, scope: None })
            .await
            .unwrap();
        name
    }

    fn link(&self, name: &str, epoch: i64) -> Arc<Link> {
        let (engine, container) = (self.engine.clone(), name.to_owned());
        let limits = Limits { bytes: 1 << 30, entries: 1 << 20, depth: 64 };
        let setup = Setup {
            token: random_id(),
            shell: "/bin/sh".into(),
            whole_filesystem: true,
            limits,
            disk: 1 << 30,
            ..Setup::default()
        };
        let link = Link::new(
            name.into(),
            Io::new(tokio::runtime::Handle::current()),
            Duration::from_secs(60),
            move || {
                let (engine, name, setup) = (engine.clone(), container.clone(), setup.clone());
                async move { Ok((engine.connect(&name).await?.0, setup)) }
            },
        );
        link.set_epoch(epoch);
        link
    }

    async fn launch(&self, epoch: i64) -> Arc<Link> {
        let name = self.create().await;
        self.engine.start(&name).await.unwrap();
        let link = self.link(&name, epoch);
        let mut prepare = link.open(Request::Prepare).await.unwrap();
        prepare.input().end();
        while let Incoming::Output(_) = prepare.next().await.unwrap() {}
        link
    }

    async fn stopped(&self, name: &str) -> Option<Stop> {
        if let Status::Stopped { how, .. } = self.engine.status(name).await.unwrap() {
            Some(how)
        } else {
            None
        }
    }
}

async fn identity(link: &Arc<Link>) -> Identity {
    link.connect().await.unwrap().identity.clone()
}

async fn append(link: &Arc<Link>, path: &str, text: &'static str) {
    let (content, options) = (stream::iter([Ok(text.into())]), WriteOptions::default().append());
    Client::new(link.clone()).write(Path::new(path), content, options).await.unwrap();
}

async fn read(link: &Arc<Link>, path: &str) -> Result<String> {
    let (mut call, mut text) =
        (Client::new(link.clone()).read(Path::new(path), 0, None).await?.1, Vec::new());
    while let Incoming::Output(Output::Data { bytes }) = call.next().await? {
        text.extend(bytes);
    }
    Ok(String::from_utf8(text).unwrap())
}

/// Captures the files, and commits them as `tag`. Says too whether any process runs.
async fn capture(link: &Arc<Link>, base: Option<&str>, tag: &str) -> (Vec<Item>, bool) {
    let (mut call, mut all) =
        (link.open(Request::Capture { base: base.map(Vec::from) }).await.unwrap(), Vec::new());
    loop {
        match call.next().await.unwrap() {
            Incoming::Output(Output::Items { items }) => all.extend(items),
            Incoming::Output(Output::Captured { summary }) => {
                call.input().send(Input::Commit { tag: tag.into() }).await.unwrap();
                return call.done().await.map(|()| (all, summary.busy)).unwrap();
            }
            _ => panic!("a capture has only items and a summary"),
        }
    }
}

/// The content that came with each of the test's files.
fn contents(items: &[Item]) -> Vec<String> {
    let (mut files, mut file) = (BTreeMap::new(), String::new());
    for item in items {
        match item {
            Item::Leaf { name, .. } => file = String::from_utf8_lossy(name).into(),
            Item::Block { bytes, .. } if file.starts_with("test-") => {
                drop(files.insert(file.clone(), String::from_utf8_lossy(bytes).into()))
            }
            _ => {}
        }
    }
    files.into_values().collect()
}

async fn processes(link: &Arc<Link>) -> Vec<String> {
    let listed = Client::new(link.clone()).processes(ProcessRequest::List).await.unwrap();
    let running = listed
        .into_iter()
        .filter(|process| process.state == holdover_guest::protocol::ProcessState::Running);
    running.map(|process| process.name).collect()
}

async fn a_container_is_listed_for_its_store_from_creation_to_removal(rig: &Rig) {
    let (engine, name) = (&rig.engine, rig.create().await);
    engine.ping().await.unwrap();
    assert_eq!(engine.info().await.unwrap().id, rig.other_store.info().await.unwrap().id);
    assert_eq!(engine.containers().await.unwrap(), [(name.clone(), false)]);
    assert_eq!(rig.other_store.containers().await.unwrap(), []);
    assert!(matches!(engine.connect(&name).await, Err(Error::SandboxLost { removed: false, .. })));
    for _ in 0..2 {
        engine.start(&name).await.unwrap();
    }
    assert_eq!(engine.status(&name).await.unwrap(), Status::Running);
    assert_eq!(engine.containers().await.unwrap(), [(name.clone(), true)]);
    for _ in 0..2 {
        engine.remove(&name).await.unwrap();
        engine.stop(&name).await.unwrap();
        engine.reinstall_guest(&name).await.unwrap();
    }
    assert_eq!(
        (engine.status(&name).await.unwrap(), engine.containers().await.unwrap()),
        (Status::Gone, vec![])
    );
    assert!(matches!(engine.connect(&name).await, Err(Error::SandboxLost { removed: true, .. })));
    assert!(matches!(engine.start(&name).await, Err(Error::Engine { .. })));
    // Nothing uses this store's guest volume now.
    assert!(rig.other_store.leftovers().await.unwrap().is_empty());
}

async fn a_restart_is_a_new_boot_and_the_marks_say_which_files_survived(rig: &Rig) {
    let link = rig.launch(1).await;
    let (first, name) = (identity(&link).await, &link.name);
    assert!(first.filled.is_empty());
    link.open(Request::Mark).await.unwrap().reply().await.unwrap();
    append(&link, "test-kept", "workspace").await;
    append(&link, "/test-kept", "system").await;
    let lease = Client::new(link.clone());

    rig.engine.reinstall_guest(name).await.unwrap();
    assert_eq!(rig.stopped(name).await, Some(Stop::Flushed));
    assert!(matches!(
        read(&link, "test-kept").await,
        Err(Error::SandboxLost { removed: false, .. })
    ));
    rig.engine.start(name).await.unwrap();
    let second = identity(&link).await;
    assert!(second.boot != first.boot && second.filled.contains(&WORKSPACE_ROOT.to_vec()));
    assert_eq!(read(&link, "test-kept").await.unwrap(), "workspace");
    assert_eq!(read(&link, "/test-kept").await.is_ok(), second.filled.len() == 2);
    assert!(
        matches!(lease.processes(ProcessRequest::List).await, Err(Error::SandboxLost { .. })),
        "a lease ends with its boot"
    );
}

async fn an_older_epoch_is_refused_also_after_a_restart(rig: &Rig) {
    let old = rig.launch(5).await;
    let (name, new) = (&old.name, rig.link(&old.name, 9));
    assert_eq!(identity(&old).await.boot, identity(&new).await.boot);
    assert!(matches!(read(&old, "test-none").await, Err(Error::OwnershipLost)));
    assert!(read(&new, "test-none").await.unwrap_err().is_not_found());

    rig.engine.stop(name).await.unwrap();
    assert!(rig.stopped(name).await.is_some_and(|how| how != Stop::PowerLost));
    rig.engine.start(name).await.unwrap();
    assert!(matches!(rig.link(name, 8).connect().await, Err(NotConnected::Superseded(9))));
    assert!(rig.link(name, 9).connect().await.is_ok());
}

async fn connecting_again_ends_no_process_and_a_stop_spares_only_services(rig: &Rig) {
    let first = rig.launch(1).await;
    for (name, lifetime) in [("job", Lifetime::Lease), ("service", Lifetime::Service)] {
        let start = ProcessRequest::Start {
            name: name.into(),
            launch: Command::argv(["sleep", "600"]).launch().unwrap(),
            lifetime,
        };
        Client::new(first.clone()).processes(start).await.unwrap();
    }
    first.close();
    let link = rig.link(&first.name, 2);
    assert_eq!(processes(&link).await, ["job", "service"]);
    for (service_grace_ms, left) in [(None, vec!["service"]), (Some(1000), vec![])] {
        link.open(Request::Stop { service_grace_ms }).await.unwrap().done().await.unwrap();
        assert_eq!(capture(&link, None, "tag").await.1, !left.is_empty());
        assert_eq!(processes(&link).await, left);
    }
}

async fn a_capture_restores_and_the_next_has_only_what_changed(rig: &Rig) {
    let (source, copy) = (rig.launch(1).await, rig.launch(1).await);
    append(&source, "/test-a", "system").await;
    append(&source, "test-b", "one").await;
    append(&source, "test-c", "same").await;
    let (items, _) = capture(&source, None, "first").await;
    assert_eq!(contents(&items), ["system", "one", "same"]);

    let mut restore = copy
        .open(Request::Restore { held: None, tag: "first".into(), give_to_user: false })
        .await
        .unwrap();
    for input in [Input::Items { items }, Input::End] {
        restore.input().send(input).await.unwrap();
    }
    restore.done().await.unwrap();
    // A file that changed within a clock tick of a scan is sent once more.
    let mut tries = 0..100;
    while !contents(&capture(&copy, Some("first"), "first").await.0).is_empty() {
        tries.next().expect("files that have not changed are sent for ever");
    }
    append(&copy, "test-b", " two").await;
    assert_eq!(read(&copy, "/test-a").await.unwrap(), "system");
    assert_eq!(contents(&capture(&copy, Some("first"), "second").await.0), ["one two"]);
    assert_eq!(
        contents(&capture(&copy, Some("first"), "third").await.0),
        ["system", "one two", "same"]
    );
}

async fn run(is_real: bool, case: impl AsyncFn(&Rig)) {
    let (folder, machine) =
        (tempfile::tempdir().unwrap(), Arc::new(Machine::with_endless_commands(false)));
    let mut settings = Settings { data_dir: folder.path().into(), ..Settings::default() };
    if let Ok(image) = std::env::var("TEST_GUEST_IMAGE") {
        (settings.engine, settings.kubernetes.guest_image) = (EngineKind::Kubernetes, Some(image));
    }
    let catalog =
        Catalog::open(&settings, &Io::new(tokio::runtime::Handle::current())).await.unwrap();
    let engine = || -> Arc<dyn Engine> {
        match is_real {
            true => super::configured(&settings, random_id(), catalog.ownership.clone()),
            false => Arc::new(SimulatedEngine {
                machine: machine.clone(),
                label: random_id(),
                timeout: settings.engine_timeout,
                faults: None,
            }),
        }
    };
    let (image, runtime) =
        (Some("holdover-test-busybox".into()), std::env::var("TEST_RUNTIME").ok());
    let rig = Rig {
        engine: engine(),
        other_store: engine(),
        template: Template { image, runtime, ..settings.sandbox.clone() },
    };
    rig.engine.ping().await.expect("these tests need a running Docker engine");
    let outcome = AssertUnwindSafe(case(&rig)).catch_unwind().await;

    for (name, _) in rig.engine.containers().await.unwrap() {
        rig.engine.remove(&name).await.unwrap();
    }
    for leftover in rig.engine.leftovers().await.unwrap() {
        rig.engine.remove_leftover(&leftover).await.unwrap();
    }
    assert!(rig.engine.leftovers().await.unwrap().is_empty());
    // The current guest's volume is no leftover, since the store's next container needs it.
    if is_real && settings.engine == EngineKind::Docker {
        let volume = format!(
            "{}-guest-{}",
            rig.engine.new_container_name().rsplit_once('-').unwrap().0,
            crate::model::guest_hash()
        );
        rig.engine
            .remove_leftover(&super::Leftover::Volume { name: volume, container: None })
            .await
            .unwrap();
    }
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
}

macro_rules! on_every_engine {
    ($($case:ident),* $(,)?) => {
        on_every_engine!(simulated, false; $($case),*);
        on_every_engine!(real, true; $($case),*);
    };
    ($engine:ident, $is_real:literal; $($case:ident),*) => {
        mod $engine {$(
            #[tokio::test]
            async fn $case() {
                super::run($is_real, super::$case).await;
            }
        )*}
    };
}

on_every_engine!(
    a_container_is_listed_for_its_store_from_creation_to_removal,
    a_restart_is_a_new_boot_and_the_marks_say_which_files_survived,
    an_older_epoch_is_refused_also_after_a_restart,
    connecting_again_ends_no_process_and_a_stop_spares_only_services,
    a_capture_restores_and_the_next_has_only_what_changed,
);
