use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use usmpool_providers::host::FixedBuffer;
use usmpool_providers::{Address, ErrorKind, Provider, os};

use crate::{bytes, filled, free, holds, purge, refusal};

/// A buffer that starts at an odd address.
fn buffer(size: u64) -> FixedBuffer {
    FixedBuffer::from_static(&mut vec![0; size as usize + 1].leak()[1..]).unwrap()
}

#[test]
fn every_byte_can_be_allocated() {
    let buffer = buffer(1001);
    let (first, second) = (filled(&buffer, 600, 1), filled(&buffer, 401, 2));
    assert_eq!(second, first.offset(600));
    assert_eq!(refusal(buffer.allocate(1, 1)), ErrorKind::OutOfHostMemory);
    free(&buffer, first, 600).unwrap();
    free(&buffer, second, 401).unwrap();
    assert_eq!(buffer.allocate(1001, 1).unwrap(), first);
}

#[test]
fn bad_frees_splits_and_merges_change_nothing() {
    let buffer = buffer(300);
    let [a, b, c] = [1, 2, 3].map(|byte| filled(&buffer, 100, byte));
    assert_eq!(
        refusal(free(&buffer, a.offset(1), 99)),
        ErrorKind::InvalidPointer
    );
    assert_eq!(refusal(free(&buffer, a, 200)), ErrorKind::InvalidPointer);
    assert_eq!(
        refusal(buffer.split(a, 100, 100)),
        ErrorKind::InvalidArgument
    );
    assert_eq!(refusal(buffer.merge(a, c, 300)), ErrorKind::InvalidPointer);
    assert_eq!(refusal(buffer.merge(b, a, 200)), ErrorKind::InvalidPointer);
    buffer.merge(a, b, 200).unwrap();
    buffer.split(a, 200, 50).unwrap();
    free(&buffer, a.offset(50), 150).unwrap();
    assert_eq!(
        refusal(free(&buffer, a.offset(50), 150)),
        ErrorKind::InvalidPointer
    );
    assert_eq!(buffer.allocate(150, 1).unwrap(), a.offset(50));
}

#[test]
fn an_empty_buffer_is_refused() {
    assert_eq!(
        refusal(FixedBuffer::from_static(&mut [])),
        ErrorKind::InvalidArgument
    );
}

#[test]
fn a_purge_spares_the_pages_that_neighbours_share() {
    let page = os::page_size();
    let buffer = buffer(8 * page);
    let [before, middle, after] =
        [(100, 1), (3 * page, 2), (100, 3)].map(|(size, byte)| filled(&buffer, size, byte));
    assert_eq!(
        refusal(purge(&buffer, middle, page, false)),
        ErrorKind::Unsupported
    );
    assert_eq!(
        refusal(purge(&buffer, middle, 4 * page, true)),
        ErrorKind::InvalidPointer
    );
    purge(&buffer, middle, 3 * page, true).unwrap();
    assert!(holds(middle.offset(page), page, 0));
    assert!(holds(before, 100, 1) && holds(after, 100, 3));
}

/// Whether some gap between the live ranges, which are sorted, holds the request.
fn has_room(start: Address, end: Address, live: &[(Address, u64)], size: u64, align: u64) -> bool {
    let gap_starts = [start]
        .into_iter()
        .chain(live.iter().map(|&(address, size)| address.offset(size)));
    let gap_ends = live.iter().map(|&(address, _)| address).chain([end]);
    gap_starts
        .zip(gap_ends)
        .any(|(from, to)| from.get().next_multiple_of(align) + size <= to.get())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn blocks_never_overlap_and_a_refusal_is_true(
        steps in prop::collection::vec((1..200u64, 0..9u32, prop::option::weighted(0.4, any::<usize>())), 1..300),
    ) {
        const SIZE: u64 = 8192;
        let buffer = buffer(SIZE);
        let start = filled(&buffer, SIZE, 0);
        free(&buffer, start, SIZE).unwrap();
        let mut live: Vec<(Address, u64)> = Vec::new();
        for (size, shift, victim) in steps {
            if let Some(victim) = victim.filter(|_| !live.is_empty()) {
                let (address, size) = live.remove(victim % live.len());
                bytes(address, size).fill(0);
                free(&buffer, address, size).unwrap();
            }
            let result = buffer.allocate(size, 1 << shift);
            prop_assert_eq!(result.is_ok(), has_room(start, start.offset(SIZE), &live, size, 1 << shift));
            if let Ok(address) = result {
                prop_assert!(address.is_aligned(1 << shift) && holds(address, size, 0));
                bytes(address, size).fill(1);
                live.push((address, size));
                live.sort();
            }
        }
        for (address, size) in live {
            free(&buffer, address, size).unwrap();
        }
        prop_assert_eq!(buffer.allocate(SIZE, 1).unwrap(), start);
    }
}
