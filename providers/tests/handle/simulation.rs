//! Other tests pass when the simulated device sees no misuse, so these show that it can.

use usmpool_providers::sim::{SimDevice, SimStreamConfig};
use usmpool_providers::{ErrorKind, EventHandle, FreePolicy, Provider, Stream};

use crate::{GIB, MIB, open};

#[track_caller]
fn assert_misuse(device: &SimDevice, words: &[&str]) {
    let misuse = device.misuse();
    let named = |(said, word): (&String, &&str)| said.contains(word);
    let all_named = misuse.len() == words.len() && misuse.iter().zip(words).all(named);
    assert!(all_named, "{misuse:?}");
}

#[test]
fn addresses_are_like_level_zeros_and_come_back_at_once_by_option() {
    for at_once in [false, true] {
        let (_, provider) = open(|config| config.reuses_at_once = at_once);
        let round = || {
            let address = provider.allocate(MIB, 0).unwrap();
            unsafe { provider.free(address, MIB) }.unwrap();
            address
        };
        let first = round();
        assert_eq!(first.get() >> 48, 0xffff);
        assert_eq!(round() == first, at_once);
        assert!((0..100).any(|_| round() == first));
    }
}

#[test]
fn bad_and_early_frees_are_misuse() {
    let (device, provider) = open(|_| ());
    provider.set_free_policy(FreePolicy::Immediate).unwrap();
    let address = provider.allocate(MIB, 0).unwrap();
    device.busy(&[(address.offset(9), 1)]).unwrap();
    unsafe {
        provider.free(address.offset(512), MIB).unwrap_err();
        provider.free(address, MIB).unwrap();
    }
    device.stream().launch(&[(address, 1)]).unwrap_err();
    assert_misuse(&device, &["no allocation", "freed under", "not backed"]);
}

#[test]
fn unmapping_under_work_is_misuse() {
    let (device, provider) = open(|config| config.virtual_memory = true);
    let range = provider.reserve_range(4096 * GIB).unwrap();
    unsafe {
        provider.map_new(range, 2 * MIB).unwrap();
        provider.map_new(range, 2 * MIB).unwrap_err();
        provider.release_range(range, 4096 * GIB).unwrap_err();
        device.busy(&[(range, 1)]).unwrap();
        provider.unmap(range, 2 * MIB).unwrap();
    }
    assert_misuse(&device, &["bad mapping", "no empty", "unmapped under"]);
}

#[test]
fn kernels_race_unless_a_stream_or_an_event_orders_them() {
    let (device, provider) = open(|_| ());
    let block = [(provider.allocate(MIB, 0).unwrap(), MIB)];
    let (first, second) = (device.stream(), device.prompt_stream());
    let unordered = device.stream_with(SimStreamConfig {
        in_order: false,
        ..SimStreamConfig::default()
    });
    first.launch(&block).unwrap();
    first.launch(&block).unwrap();
    second.launch(&block).unwrap_err();
    assert!(second.wait_for(&first.record().unwrap()).unwrap());
    second.launch(&block).unwrap();
    let event = second.record().unwrap();
    assert!(!event.is_complete().unwrap());
    first.finish();
    assert!(event.is_complete().unwrap() && !device.is_busy(block[0].0, MIB));

    unordered.launch(&block).unwrap();
    unordered.launch(&block).unwrap_err();
    assert_misuse(&device, &["races", "races"]);
    let foreign: EventHandle = SimDevice::default().busy(&[]).unwrap();
    assert!(!first.wait_for(&foreign).unwrap());
}

#[test]
fn a_capture_forbids_frees_waits_and_queries() {
    let (device, provider) = open(|_| ());
    let event: EventHandle = device.busy(&[]).unwrap();
    device.set_capturing(true);
    let address = provider.allocate(1, 0).unwrap();
    unsafe { provider.free(address, 1) }.unwrap_err();
    event.wait().unwrap_err();
    event.is_complete().unwrap_err();
    assert_misuse(&device, &["Free", "HostWait", "Query"]);
}

#[test]
fn an_overfull_device_is_lost_and_so_is_one_with_no_room_to_launch() {
    let (device, provider) = open(|config| config.overcommits = true);
    let driver: &dyn Provider = provider.provider();
    driver.allocate(GIB, 1).unwrap();
    assert!(!device.is_lost());
    driver.allocate(1, 1).unwrap();
    assert_eq!(
        driver.allocate(1, 1).unwrap_err().kind(),
        ErrorKind::DeviceLost
    );

    let (device, provider) = open(|config| config.launch_headroom = 64 * MIB);
    provider.allocate(GIB - 63 * MIB, 0).unwrap();
    let error = device.stream().launch(&[]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeviceLost);
}
