//! What any store must do. It runs on a folder, or on the bucket that `TEST_STORE_URL` names.

use std::sync::Arc;

use crate::model::Error;
use crate::settings::Settings;
use crate::store::catalog::Catalog;
use crate::store::records::{Unpaired, pair};
use crate::store::snapshot::Store;
use crate::support::runtime::{Io, random_id};

fn new_store() -> (Arc<Store>, Settings, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let store_url =
        std::env::var("TEST_STORE_URL").ok().map(|bucket| format!("{bucket}/{}", random_id()));
    let settings = Settings { data_dir: folder.path().into(), store_url, ..Settings::default() };
    (Arc::new(Store::open(&settings).unwrap()), settings, folder)
}

#[tokio::test]
async fn a_pack_reads_back_by_range_and_what_is_not_there_is_damage() {
    let (store, _, _folder) = new_store();
    let bytes: Vec<u8> = (0..3_000_000u32).map(|number| (number % 251) as u8).collect();
    store.space("s").put("p", bytes.clone().into()).await.unwrap();
    for space in [store.space("s"), store.space("s").uncached()] {
        assert!(space.get("p", 1_000_001..3_000_000).await.unwrap() == bytes[1_000_001..]);
        for (pack, range) in
            [("none", 0..1), ("p", 2_999_999..3_000_001), ("p", 4_000_000..4_000_001)]
        {
            assert!(matches!(space.get(pack, range).await, Err(Error::Corrupt(_))));
        }
    }
}

#[tokio::test]
async fn deleting_touches_one_scope_and_can_be_repeated() {
    let (store, _, _folder) = new_store();
    let (one, longer) = (store.space("s"), store.space("s2"));
    for (space, pack) in [(&one, "b"), (&one, "a"), (&longer, "a")] {
        space.put(pack, "bytes".into()).await.unwrap();
    }
    assert_eq!(one.files().await.unwrap(), [("a.pack".into(), 5), ("b.pack".into(), 5)]);
    for _ in 0..2 {
        one.delete_file("a.pack").await.unwrap();
        assert!(one.get("a", 0..1).await.is_err());
        one.erase().await.unwrap();
    }
    assert_eq!((one.files().await.unwrap().len(), longer.files().await.unwrap().len()), (0, 1));
}

#[tokio::test]
async fn a_catalog_refuses_a_store_that_is_not_its_own() {
    let ((store, settings, _folder), (wrong, _, _other)) = (new_store(), new_store());
    let [mut store, mut wrong] = [store, wrong].map(|store| Arc::into_inner(store).unwrap());
    let mut catalog =
        Catalog::open(&settings, &Io::new(tokio::runtime::Handle::current())).await.unwrap();
    for _ in 0..2 {
        store.check_format().await.unwrap();
        pair(&mut store, &mut catalog, Unpaired::Refuse).await.unwrap();
        store.probe().await.unwrap();
    }
    let refusal = pair(&mut wrong, &mut catalog, Unpaired::Refuse).await.unwrap_err();
    assert!(refusal.to_string().contains("not this catalog's"));
}
