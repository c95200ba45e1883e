//! The formats and the builder, on input that is damaged or hostile.

use std::sync::Arc;
use std::time::Duration;

use holdover_guest::protocol::{self, Item, Limits, Listing};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::pack::{self, Decoder, Encoder, PackBuilder};
use super::tree::{Block, Page};
use super::*;
use crate::model::Result;
use crate::support::runtime::{Bridge, Io};
use proptest::prelude::*;

const LIMITS: Limits = Limits { bytes: 1 << 30, entries: 1000, depth: 8 };

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn meta() -> protocol::Meta {
    protocol::Meta { mode: 0o644, ..Default::default() }
}

fn enter(name: &str) -> Item {
    Item::Enter { name: name.into(), meta: meta(), listing: Listing::Complete }
}

fn file(name: &str, size: u64) -> Item {
    Item::Leaf { name: name.into(), meta: meta(), leaf: protocol::Leaf::File { size }, link: None }
}

fn sample() -> Vec<Item> {
    let block = |index, length| Item::Block { index, pages: 1, bytes: vec![index as u8; length] };
    vec![
        enter("workspace"),
        file("a", 3),
        block(0, 3),
        enter("b"),
        file("c", (1 << 16) * 9 + 5),
        block(2, 1 << 16),
        block(9, 5),
        Item::Leave,
        Item::Leave,
    ]
}

fn with_store(test: impl FnOnce(&Space, &Bridge) + Send + 'static) {
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let store = Arc::new(Store::custom(
        Arc::new(object_store::memory::InMemory::new()),
        Duration::from_secs(60),
    ));
    let test = move |bridge: &Bridge| {
        test(&store.space("scope"), bridge);
        Ok(())
    };
    runtime.block_on(Io::new(runtime.handle().clone()).blocking(test)).unwrap();
}

/// Builds a snapshot from `items`, and gives what restoring it would send.
fn round_trip(space: &Space, bridge: &Bridge, sent: Vec<Item>) -> Result<Vec<Item>> {
    let mut index = Arc::new(Index::empty(space.clone()));
    let (root, written) = Writer::with(&index, bridge, |writer| {
        let mut builder = Builder::new(
            Reader::new(&index, bridge, Access::Sparse),
            writer,
            Root::default(),
            LIMITS,
        );
        sent.into_iter().try_for_each(|item| builder.apply(item))?;
        let (root, _) = builder.finish()?;
        writer.put_root(&root)
    })?;
    written.add_to(&mut index);
    let (mut reader, mut restored) = (Reader::new(&index, bridge, Access::Bulk), Vec::new());
    let root = reader.root(root).unwrap();
    let mut keep = |item| {
        restored.push(item);
        Ok(())
    };
    difference(&mut reader, [&Root::default(), &root], &[], &mut keep)
        .expect("what was accepted can be restored");
    Ok(restored)
}

#[test]
fn a_stream_from_the_guest_is_refused_or_stored_exactly() {
    with_store(|space, bridge| {
        assert_eq!(round_trip(space, bridge, sample()).unwrap(), sample());
        let name = prop::sample::select(vec!["", ".", "..", "a/b", "a\0", "a", "z", "workspace"]);
        let number = || prop_oneof![0..12u64, Just(u64::MAX), Just(1 << 48)];
        let stray = prop_oneof![
            Just(Item::Leave),
            name.clone().prop_map(enter),
            (name.clone(), number()).prop_map(|(name, size)| file(name, size)),
            name.prop_map(|name| Item::Removed { name: name.into() }),
            (number(), number()).prop_map(|(index, count)| Item::SameBlocks { index, count }),
            (number(), 0..6usize).prop_map(|(index, length)| Item::Block {
                index,
                pages: 1,
                bytes: vec![1; length]
            }),
        ];
        let check = |(stray, at, replaces): (Item, usize, bool)| {
            let mut sent = sample();
            sent.splice(at..at + usize::from(replaces), [stray]);
            if let Ok(restored) = round_trip(space, bridge, sent.clone()) {
                prop_assert!(restored == sent);
            }
            Ok(())
        };
        TestRunner::new(seeded(600))
            .run(&(stray, 0..sample().len(), any::<bool>()), check)
            .unwrap();
    });
}

#[test]
fn a_file_with_the_bytes_of_a_page_hides_nothing_from_collection() {
    with_store(|space, bridge| {
        let mut index = Arc::new(Index::empty(space.clone()));
        let ((root, inner), written) = Writer::with(&index, bridge, |writer| {
            let leaf = |writer: &mut Writer, id, size| {
                Ok::<_, crate::model::Error>(Node::Leaf(tree::Leaf {
                    meta: meta().into(),
                    link: None,
                    content: writer.put_file(size, vec![Block { index: 0, pages: 1, id }])?,
                }))
            };
            let inner = writer.put(b"inner")?;
            let entries = [(b"f".to_vec(), leaf(writer, inner, 5)?)].into();
            let directory = writer.put_directory(meta().into(), &entries)?;
            let twin = leaf(writer, directory.as_directory().unwrap().pages[0], 1)?;
            Ok((
                writer
                    .put_root(&Root([(b"a".to_vec(), twin), (b"b".to_vec(), directory)].into()))?,
                inner,
            ))
        })
        .unwrap();
        written.add_to(&mut index);
        let mut reached = Reached::default();
        verify(&mut Reader::new(&index, bridge, Access::Sparse), &mut reached, root).unwrap();
        assert!(reached.objects().any(|(id, _)| id == inner));
    });
}

/// Some bytes overwritten, and perhaps the end cut off.
fn damaged(bytes: &[u8], (changes, cut): ([(usize, u8); 2], Option<usize>)) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let length = bytes.len();
    changes.into_iter().for_each(|(at, value)| bytes[at % length] = value);
    bytes.truncate(cut.map_or(length, |cut| cut % length));
    bytes
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn a_damaged_object_or_table_is_refused_or_unchanged(plain in prop::collection::vec(0..4u8, 1..300), damage in any::<([(usize, u8); 2], Option<usize>)>()) {
        let (id, stored) = (ObjectId::of(&plain), Encoder::default().encode(&plain).unwrap());
        prop_assert!(Decoder::default().decode(id, &damaged(&stored, damage)).is_none_or(|decoded| decoded == plain));

        let mut builder = PackBuilder::default();
        builder.add(pack::Part::Content, id, &stored);
        let (bytes, table) = builder.finish();
        let end = 8 + stored.len();
        prop_assert_eq!(pack::parse_table(&bytes[end..], end as u64), Some(table.clone()));
        prop_assert!(pack::parse_table(&damaged(&bytes[end..], damage), end as u64).is_none_or(|parsed| parsed == table));
    }

    #[test]
    fn any_bytes_as_a_page_take_little_memory(bytes in prop::collection::vec(prop_oneof![0..4u8, Just(255), any::<u8>()], 0..60)) {
        let taken = allocation_counter::measure(|| drop((postcard::from_bytes::<Page>(&bytes), postcard::from_bytes::<Vec<Block>>(&bytes))));
        prop_assert!(taken.bytes_max < 4 << 20);
    }

    #[test]
    fn a_damaged_tar_takes_little_memory(damage in any::<([(usize, u8); 2], Option<usize>)>(), mend_checksum in any::<bool>()) {
        let mut tar = Vec::new();
        let mut writer = crate::store::archive::Writer::new(&mut tar);
        let xattrs = vec![(b"user.a".to_vec(), b"b\n".to_vec())];
        let entry = crate::store::archive::Entry { path: "n".repeat(150).into(), meta: protocol::Meta { xattrs, ..meta() }, kind: crate::store::archive::EntryKind::File { size: 2 } };
        writer.add(&entry, |out| std::io::Write::write_all(out, b"hi").map_err(crate::model::Error::from_io)).and_then(|()| writer.finish()).unwrap();
        prop_assert_eq!(crate::store::archive::Reader::new(tar.as_slice()).unwrap().next_entry().unwrap(), Some(entry));

        let mut tar = [damaged(&tar[..1536], damage), tar[1536..].to_vec()].concat();
        for start in [0, 1024].into_iter().filter(|_| mend_checksum) {
            let mut header = tar::Header::from_byte_slice(&tar[start..start + 512]).clone();
            header.set_cksum();
            tar[start..start + 512].copy_from_slice(header.as_bytes());
        }
        let taken = allocation_counter::measure(|| {
            let mut reader = crate::store::archive::Reader::new(tar.as_slice()).unwrap();
            while let Ok(Some(_)) = reader.next_entry() {
                while let Ok(Some(_)) = reader.next_piece() {}
            }
        });
        prop_assert!(taken.bytes_max < 4 << 20);
    }
}
