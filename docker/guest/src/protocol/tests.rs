//! The framing and the encoding, on input that is cut short or damaged.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::frame::{self, Decoder};
use super::*;

fn sample() -> ToHost {
    let meta = Meta { xattrs: vec![(b"user.a".to_vec(), vec![1])], ..Meta::default() };
    let leaf = Item::Leaf {
        name: b"a".to_vec(),
        meta,
        leaf: Leaf::File { size: 3 },
        link: Some(b"/b".to_vec()),
    };
    ToHost::Output {
        call: 1,
        output: Output::Items {
            items: vec![leaf, Item::Block { index: 0, pages: 1, bytes: vec![7; 3] }, Item::Leave],
        },
    }
}

fn messages<T: Wire>(bytes: &[u8], piece: usize) -> Result<Vec<T>, Malformed> {
    let (mut decoder, mut found) = (Decoder::default(), Vec::new());
    for piece in bytes.chunks(piece) {
        decoder.push(piece);
        while let Some((message, _)) = decoder.take()? {
            found.push(message);
        }
    }
    Ok(found)
}

#[test]
fn a_frame_cut_anywhere_is_never_heard_and_a_whole_one_is_however_it_arrives() {
    let one = frame::encode(&sample()).unwrap();
    for cut in 0..one.len() {
        assert_eq!(messages(&[&one, &one[..cut]].concat(), 1 + cut), Ok(vec![sample()]), "{cut}");
    }
    assert_eq!(messages::<ToHost>(b"OCI runtime exec failed", 5), Err(Malformed));
}

#[test]
fn a_mask_gives_its_runs_of_pages() {
    assert_eq!(
        data_runs(0b1000_0000_0000_0110, BLOCK - 1).collect::<Vec<_>>(),
        [PAGE..3 * PAGE, 15 * PAGE..BLOCK - 1]
    );
    assert_eq!(data_runs(u16::MAX, 5).map(|run| run.len()).collect::<Vec<_>>(), [5]);
}

proptest! {
    #![proptest_config(Config { cases: 5000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn a_damaged_frame_is_an_error_or_a_small_message(changes in prop::collection::vec((any::<usize>(), prop_oneof![Just(255), any::<u8>()]), 0..5), piece in 1..200usize) {
        let mut bytes = frame::encode(&sample()).unwrap();
        let length = bytes.len();
        changes.iter().for_each(|(at, value)| bytes[at % length] = *value);
        let mut decoded = None;
        let taken = allocation_counter::measure(|| {
            decoded = Some((messages::<ToHost>(&bytes, piece), messages::<ToGuest>(&bytes, piece)));
        });
        prop_assert!(taken.bytes_max < 64 << 10);
        prop_assert!(!changes.is_empty() || decoded.unwrap().0 == Ok(vec![sample()]));
    }
}
