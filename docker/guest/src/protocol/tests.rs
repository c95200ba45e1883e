//! The framing and the encoding, on input that is cut short or damaged.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::frame::{self, Decoded, Decoder};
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

fn frames(mut decoder: Decoder, bytes: &[u8], piece: usize) -> Vec<(u64, Vec<u8>)> {
    let mut found = Vec::new();
    for piece in bytes.chunks(piece) {
        decoder.push(piece);
        while let Some(decoded) = decoder.take() {
            if let Decoded::Frame { nonce, payload } = decoded {
                found.push((nonce, payload.to_vec()));
            }
        }
    }
    found
}

#[test]
fn a_frame_cut_anywhere_is_dropped_and_the_next_attachment_is_heard() {
    let (old, new) =
        (frame::encode(1, &sample()).unwrap(), frame::encode(2, &ToHost::Broken).unwrap());
    for cut in 0..old.len() {
        let to_guest = [&old[..cut], &frame::padding(), &new].concat();
        assert_eq!(frames(Decoder::default(), &to_guest, 1 << 16), [(2, vec![5])], "cut at {cut}");
        let to_host = [&old[cut..], &old[..cut], &new].concat();
        assert_eq!(frames(Decoder::only(2), &to_host, 1 + cut), [(2, vec![5])], "cut at {cut}");
    }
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
        let mut bytes = frame::encode(1, &sample()).unwrap();
        let length = bytes.len();
        changes.iter().for_each(|(at, value)| bytes[at % length] = *value);
        let mut decoded = Vec::new();
        let taken = allocation_counter::measure(|| {
            for (_, payload) in frames(Decoder::default(), &bytes, piece) {
                decoded.push((ToHost::decode(&payload), ToGuest::decode(&payload)));
            }
        });
        prop_assert!(taken.bytes_max < 64 << 10);
        prop_assert!(!changes.is_empty() || decoded[0].0 == Ok(sample()));
    }
}
