//! Any text as a config string and as paths, on live pools. Whatever is accepted must leave pools
//! that work, and whatever is refused must change nothing.
#![no_main]

use usmpool::ctl::{self, Access, Node, Value};
use usmpool::{PoolHandle, PoolKind, discovery};

fn settings(node: &dyn Node) -> Vec<Value> {
    let settable = node
        .list()
        .into_iter()
        .filter(|it| it.access == Access::Write);
    settable.map(|it| node.get(&it.path).unwrap()).collect()
}

fn exercise(pool: &PoolHandle) {
    let sizes = [1, 700, 70_000, 3 << 20];
    let blocks = Vec::from_iter(sizes.into_iter().flat_map(|size| pool.allocate(size)));
    for block in &blocks {
        assert!(pool.usable_size(block.address()).unwrap() >= block.size());
    }
    pool.check().unwrap();
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Those paths name files to write.
    if text.to_lowercase().contains("trace") {
        return;
    }
    let provider = discovery::open(if text.len().is_multiple_of(8) {
        "sim-virtual"
    } else {
        "sim"
    })
    .unwrap();
    let pools = |config| {
        let pool = |kind| {
            PoolHandle::builder(&provider)
                .config(config)
                .kind(kind)
                .ok()
        };
        Vec::from_iter(PoolKind::ALL.into_iter().filter_map(pool))
    };
    pools(text).iter().for_each(exercise);
    if ctl::configure(text).is_ok() {
        pools("").iter().for_each(exercise);
    }
    ctl::clear_defaults();

    let live = pools("");
    for node in live.iter().map(PoolHandle::ctl).chain([provider.ctl()]) {
        let before = settings(node);
        if node.configure(text).is_err() {
            assert_eq!(settings(node), before);
        }
    }
    for entry in text.split(';').take(4) {
        let (path, value) = entry.split_once('=').unwrap_or((entry, ""));
        let _ = (
            ctl::get(path),
            ctl::set(path, value),
            ctl::run(path, Some(value)),
        );
    }
    live.iter().for_each(exercise);
    // It costs more than all the rest.
    if text.len().is_multiple_of(16) {
        serde_json::to_string(&ctl::Tree::snapshot()).unwrap();
    }
});
