//! What any catalog must do. It runs on SQLite, or on the PostgreSQL that `TEST_CATALOG_URL` names.

use std::time::Duration;

use futures_util::FutureExt;
use holdover_actors::Scope;

use crate::model::Origin;
use crate::store::snapshot::{ObjectId, PackRecord};
use crate::support::runtime::random_id;

use super::*;

/// A new, empty catalog.
struct Place {
    settings: Settings,
    _folder: tempfile::TempDir,
}

impl Place {
    async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut settings = Settings { data_dir: folder.path().into(), ..Settings::default() };
        if let Ok(url) = std::env::var("TEST_CATALOG_URL") {
            let (server, name) =
                (sqlx::PgPool::connect(&url).await.unwrap(), format!("t{}", random_id()));
            sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}")))
                .execute(&server)
                .await
                .unwrap();
            settings.catalog_url =
                Some(Secret::new(format!("{}/{name}", url.rsplit_once('/').unwrap().0)));
        }
        Self { settings, _folder: folder }
    }

    async fn try_open(&self) -> Result<Catalog> {
        Catalog::open(&self.settings, &Io::new(tokio::runtime::Handle::current())).await
    }

    async fn open(&self) -> Catalog {
        self.try_open().await.unwrap()
    }
}

fn content(byte: u8) -> NewSnapshot {
    NewSnapshot { root: ObjectId([byte; 32]), ..NewSnapshot::blank(Origin::Turn) }
}

fn pack(id: &str) -> [PackRecord; 1] {
    [PackRecord { id: id.into(), bytes: 5 << 30, objects: 2, trusted: true }]
}

fn container(catalog: &Catalog) -> ContainerRecord {
    let image = r#"{"reference": {"id": "", "name": ""}, "user": "", "env": [], "volumes": []}"#;
    let facts = format!(
        r#"{{"engine_id": "", "image": {image}, "fingerprint": "", "coverage": "workspace", "excluded": [], "volumes": []}}"#
    );
    ContainerRecord {
        name: "container".into(),
        replica: catalog.replica.clone(),
        scope: None,
        state: ContainerState::InUse { error: None },
        facts: from_json(&facts).unwrap(),
        dirty: true,
        boot: Some(Boot { id: "boot".into(), machine: String::new(), filled: Vec::new() }),
    }
}

async fn with_scope() -> (Place, Catalog, Fence) {
    let place = Place::new().await;
    let catalog = place.open().await;
    let fence =
        catalog.create_scope(&Scope::new("a"), "default", Default::default()).await.unwrap().fence;
    (place, catalog, fence)
}

async fn numbers(catalog: &Catalog, fence: &Fence) -> Vec<u64> {
    catalog
        .snapshots(&fence.scope_id)
        .await
        .unwrap()
        .iter()
        .map(|snapshot| snapshot.number)
        .collect()
}

#[tokio::test]
async fn processes_that_start_together_make_one_catalog_and_a_newer_one_is_refused() {
    let place = Place::new().await;
    let all = futures_util::future::join_all((0..6).map(|_| place.open())).await;
    assert!(all.iter().all(|catalog| catalog.store_id == all[0].store_id));
    all[0].set_meta("format", "99").await.unwrap();
    assert!(matches!(place.try_open().await, Err(Error::NewerFormat { found: 99, known: 3, .. })));
    assert_eq!(all[0].meta("format").await.unwrap().unwrap(), "99");
}

#[tokio::test]
async fn a_former_owner_changes_nothing() {
    let (_place, catalog, old) = with_scope().await;
    catalog.commit(&old, 0, content(1), &pack("one"), &Cause::FINAL_SAVE).await.unwrap();
    let new = catalog.claim_scope(&Scope::new("a")).await.unwrap().unwrap().fence;
    let collection = Collection {
        snapshots_removed: &[1],
        packs_removed: &["one".into()],
        ..Default::default()
    };
    let attempts = [
        catalog.commit(&old, 1, content(2), &pack("late"), &Cause::FINAL_SAVE).await.map(drop),
        catalog.set_template(&old, "other").await,
        catalog.set_dirty(&old, false).await,
        catalog.collect(&old, collection).await.map(drop),
        catalog.set_service(&old, "web", Some(&1)).await,
        catalog.hide_scope(&old).await,
        catalog.create_scope(&Scope::new("a"), "default", Default::default()).await.map(drop),
    ];
    assert!(
        attempts.iter().all(|attempt| matches!(attempt, Err(Error::OwnershipLost))),
        "{attempts:?}"
    );
    assert_eq!(catalog.packs(&new.scope_id).await.unwrap(), pack("one"));
    assert_eq!(
        catalog.commit(&new, 1, content(3), &[], &Cause::FINAL_SAVE).await.unwrap().0.number,
        2
    );
}

#[tokio::test]
async fn of_commits_on_one_head_exactly_one_wins() {
    let (place, catalog, fence) = with_scope().await;
    let other = place.open().await;
    let commits = (0..8).map(|byte| {
        [&catalog, &other][usize::from(byte % 2)].commit(
            &fence,
            0,
            content(byte),
            &[],
            &Cause::FINAL_SAVE,
        )
    });
    let winners: Vec<_> =
        futures_util::future::join_all(commits).await.into_iter().flatten().collect();
    assert_eq!((winners.len(), numbers(&catalog, &fence).await), (1, vec![1]));
    assert_eq!(
        other.head(&fence.scope_id).await.unwrap().unwrap().content.root,
        winners[0].0.content.root
    );
}

#[tokio::test]
async fn a_side_snapshot_is_named_and_never_the_head() {
    let (_place, catalog, fence) = with_scope().await;
    catalog.commit(&fence, 0, content(1), &[], &Cause::FINAL_SAVE).await.unwrap();
    let side = NewSnapshot { origin: Origin::Rescue, ..content(2) };
    let rescue = async || {
        catalog
            .commit_beside(
                &fence.scope_id,
                (0, &[], false),
                "container",
                side.clone(),
                &pack("side"),
            )
            .await
    };
    catalog.assign_container(&fence, &container(&catalog)).await.unwrap();
    assert!(rescue().await.is_err(), "only a stranded container is rescued");
    catalog.strand_container(&fence).await.unwrap();
    rescue().await.unwrap();
    assert!(rescue().await.is_err(), "and only once");
    assert_eq!(catalog.snapshots(&fence.scope_id).await.unwrap()[0].names, ["rescued-2"]);
    assert_eq!(catalog.head(&fence.scope_id).await.unwrap().unwrap().number, 1);
    assert_eq!(
        catalog.commit(&fence, 1, content(3), &[], &Cause::FINAL_SAVE).await.unwrap().0.number,
        3
    );
}

#[tokio::test]
async fn a_former_owners_container_keeps_no_deleted_scope_alive() {
    let (_place, catalog, fence) = with_scope().await;
    let (before, after) =
        (container(&catalog), ContainerRecord { name: "late".into(), ..container(&catalog) });
    catalog.remember_container(&fence.scope_id, &before).await.unwrap();
    catalog.hide_scope(&fence).await.unwrap();
    catalog.remember_container(&fence.scope_id, &after).await.unwrap();
    assert!(catalog.containers_of(&fence.scope_id).await.unwrap().is_empty());
    assert!(catalog.delete_hidden(&fence.scope_id).await.unwrap());
}

#[tokio::test]
async fn a_pin_or_a_name_holds_collection_off() {
    let (_place, catalog, fence) = with_scope().await;
    for number in 0..3 {
        catalog
            .commit(
                &fence,
                number,
                content(number as u8),
                &pack(&number.to_string()),
                &Cause::FINAL_SAVE,
            )
            .await
            .unwrap();
    }
    let (id, removed, added) = (&fence.scope_id, ["0".to_owned()], pack("merged"));
    let current = async || catalog.standing(id).await.unwrap().unwrap().fence;
    let collect = async |surveyed: &Fence| {
        catalog
            .collect(
                surveyed,
                Collection {
                    leaves_source: false,
                    snapshots_removed: &[1, 2],
                    packs_removed: &removed,
                    packs_added: &added,
                },
            )
            .await
            .unwrap()
    };
    let surveyed = current().await;
    catalog.pin(id, "reader", Duration::from_secs(60)).await.unwrap();
    assert!(catalog.is_pinned(id).await.unwrap() && !collect(&surveyed).await);
    catalog.unpin("reader").await.unwrap();
    assert!(
        catalog.name_snapshot(id, "kept", 2).await.unwrap()
            && !catalog.name_snapshot(id, "none", 9).await.unwrap()
    );
    assert!(!collect(&surveyed).await && numbers(&catalog, &fence).await == [3, 2, 1]);
    assert!(
        catalog.remove_snapshot_name(id, "kept").await.unwrap() && collect(&current().await).await
    );
    let packs: Vec<String> =
        catalog.packs(id).await.unwrap().into_iter().map(|pack| pack.id).collect();
    assert_eq!((numbers(&catalog, &fence).await, packs.join(" ")), (vec![3], "1 2 merged".into()));
    assert_eq!(catalog.scope(&Scope::new("a")).await.unwrap().unwrap().stored_bytes, 15 << 30);
}

#[tokio::test]
async fn scopes_list_in_order_of_bytes_and_a_delete_takes_all_with_it() {
    let (_place, catalog, fence) = with_scope().await;
    for name in ["é", "B", "_", "'; DROP TABLE scopes; --"] {
        catalog.create_scope(&Scope::new(name), "default", Default::default()).await.unwrap();
    }
    catalog
        .create_scope(&Scope::new("b").in_tenant("other"), "default", Default::default())
        .await
        .unwrap();
    let names = async |after, limit| {
        catalog
            .scopes("default", after, limit)
            .await
            .unwrap()
            .iter()
            .map(|found| found.scope.to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(names("(", usize::MAX).await, ["B", "_", "a", "é"]);
    assert_eq!(names("B\0", 1).await, ["_"]);

    catalog.commit(&fence, 0, content(1), &pack("one"), &Cause::FINAL_SAVE).await.unwrap();
    catalog.set_service(&fence, "web", Some(&7)).await.unwrap();
    assert_eq!(catalog.services::<u8>(&fence.scope_id).await.unwrap(), [("web".into(), 7)]);
    catalog.hide_scope(&fence).await.unwrap();
    assert!(catalog.delete_hidden(&fence.scope_id).await.unwrap());
    assert!(
        numbers(&catalog, &fence).await.is_empty()
            && catalog.packs(&fence.scope_id).await.unwrap().is_empty()
    );
    assert_eq!(catalog.deleted_scopes().await.unwrap(), [fence.scope_id]);
}

#[tokio::test]
async fn a_key_has_one_owner_who_is_asked_to_give_way_and_cannot_jump_the_waiter() {
    let mut place = Place::new().await;
    // So that no heartbeat and no second look could stand in for a notification.
    place.settings.ownership_ttl = Duration::from_secs(3600);
    let (first, second, later) =
        (place.open().await, place.open().await, Instant::now() + Duration::from_secs(60));
    let owned = first.ownership.claim("key", later).await.unwrap().unwrap();
    for catalog in [&first, &second] {
        assert!(catalog.ownership.claim("key", Instant::now()).await.unwrap().is_none());
    }
    assert!(owned.wanted().now_or_never().is_none() && owned.tenure().check().is_ok());
    let order = std::sync::Mutex::new(Vec::new());
    let take = async |catalog: &Catalog, who| {
        let _owned = catalog.ownership.claim("key", later).await.unwrap().unwrap();
        order.lock().unwrap().push(who);
    };
    let give_way_and_come_back = async {
        owned.wanted().await;
        drop(owned);
        take(&first, "owner").await;
    };
    tokio::join!(give_way_and_come_back, take(&second, "waiter"));
    assert!(*order.lock().unwrap() == ["waiter", "owner"] && Instant::now() < later);
}

#[tokio::test]
async fn the_audit_trail_keeps_a_scopes_newest_entries_and_none_of_a_deleted_one() {
    let (_place, catalog, fence) = with_scope().await;
    let entry = |id| {
        let record = serde_json::json!({"id": id, "at": "2026-01-01T00:00:00Z", "kind": "command", "command": "\0"});
        (fence.scope_id.clone(), serde_json::from_value(record).unwrap())
    };
    catalog.record_commands(&Vec::from_iter((1..=10_002).map(entry))).await.unwrap();
    let ids = async |before| {
        let page = catalog.commands(&fence.scope_id, before, 2).await.unwrap();
        Vec::from_iter(page.iter().map(|record| record.id))
    };
    assert_eq!([ids(u64::MAX).await, ids(4).await], [vec![10_002, 10_001], vec![3]]);
    catalog.hide_scope(&fence).await.unwrap();
    assert!(catalog.delete_hidden(&fence.scope_id).await.unwrap());
    catalog.record_commands(&[entry(1)]).await.unwrap();
    assert_eq!(ids(u64::MAX).await, [0; 0]);
}

#[cfg(feature = "e2b")]
#[tokio::test]
async fn a_finished_e2b_draft_takes_a_name_and_leaves_its_former_scope_to_expire() {
    let (_place, catalog, _) = with_scope().await;
    let row = |id: &str, scope: &str, terms: u8| E2bRow {
        id: id.into(),
        scope: Scope::new(scope),
        created_at: 1,
        version: 0,
        terms,
    };
    let finish = async |scope| {
        catalog.finish_e2b_row(&row("draft", scope, 0), 5, &row("name", scope, 1)).await.unwrap()
    };
    for scope in ["first", "second"] {
        assert!(!finish(scope).await, "its draft has expired");
        catalog.add_e2b_row(&row("draft", scope, 0), 5).await.unwrap();
        assert!(finish(scope).await);
    }
    let named = catalog.e2b_row::<u8>("name").await.unwrap().unwrap();
    assert_eq!((named.scope.name(), named.terms), ("second", 1));
    assert_eq!(
        catalog.e2b_deadlines(5).await.unwrap()[0],
        ("draft".into(), Scope::new("first"), 5)
    );
    assert!(!catalog.replace_e2b_row(&mut row("name", "first", 2), 0).await.unwrap());
}
