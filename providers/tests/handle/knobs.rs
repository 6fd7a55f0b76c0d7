use usmpool_ctl::Value;
use usmpool_providers::{Error, ErrorKind, FreePolicy, MemoryKind, ProviderHandle};

use crate::{GIB, MIB, open};

#[test]
fn a_provider_is_reached_by_name_while_it_lives() {
    let (device, _first) = open(|_| ());
    let builder = ProviderHandle::builder(device.provider(MemoryKind::Device));
    let provider = builder.name("knobs").config("limit=2M").build().unwrap();
    let get = |tail| usmpool_ctl::get(&format!("provider.knobs.{tail}"));
    let address = provider.allocate(MIB, 0).unwrap();
    unsafe { provider.free(address, MIB) }.unwrap();
    provider.note_leak(2, 300);
    for (tail, value) in [
        ("limit", Value::Size(2 * MIB)),
        ("stats.allocated", Value::Size(0)),
        ("stats.peak", Value::Size(MIB)),
        ("stats.driver_calls", Value::Count(2)),
        ("stats.leaked_blocks", Value::Count(2)),
        ("stats.leaked_bytes", Value::Size(300)),
        ("budget.room", Value::Size(GIB)),
    ] {
        assert_eq!(get(tail).unwrap(), value, "{tail}");
    }
    let ctl = provider.ctl();
    assert_eq!(ctl.run("fits", Some("2M")).unwrap(), Value::Bool(true));
    assert_eq!(ctl.run("fits", Some("3M")).unwrap(), Value::Bool(false));
    ctl.run("reset_peak", None).unwrap();
    ctl.configure("relaxed_limits=on; budget.headroom=1M")
        .unwrap();
    assert!(provider.relaxed_limits());
    assert_eq!(provider.stats().peak, 0);
    assert_eq!(provider.budget().unwrap().room, GIB - MIB);
    drop(provider);
    assert!(get("limit").is_err());
}

#[test]
fn a_policy_that_the_driver_lacks_is_refused_when_it_is_set() {
    let (device, provider) = open(|config| config.deferred_free = false);
    let builder = || ProviderHandle::builder(device.provider(MemoryKind::Device));
    for error in [
        Error::from(provider.ctl().set("free_policy", "deferred").unwrap_err()),
        builder()
            .free_policy(FreePolicy::Deferred)
            .build()
            .unwrap_err(),
        builder()
            .config("free_policy=deferred")
            .build()
            .unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
    }
    assert_eq!(provider.free_policy(), FreePolicy::Blocking);
    let misspelt = builder().config("limt=1G").build().unwrap_err();
    assert_eq!(misspelt.kind(), ErrorKind::InvalidArgument);
}
