//! Pools that hold nothing: the kind `ring` has parameters, and the kind `stack` has none.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use usmpool_ctl::*;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Order {
    #[default]
    FirstIn,
    LastIn,
}

#[derive(Default)]
pub struct Params {
    slots: u64,
    order: Order,
}

pub struct Toy {
    pub id: u64,
    ceiling: u64,
    params: Option<Params>,
    limit: Mutex<Option<u64>>,
    decay: Mutex<Duration>,
    _registration: Registration,
}

#[rustfmt::skip]
static COMMON: LazyLock<Table<Toy>> = LazyLock::new(|| {
    Table::<Toy>::new()
        .stat("stats.held", Size, "Bytes held.", |_| 4096)
        .stat("stats.held.blocks", Count, "Blocks held.", |_| 2)
        .stat("stats.siblings", Count, "Reads the registry.", |_| objects(POOL, ANY).len() as u64)
        .knob("limit", Optional(Size), "Most bytes.", |it| *it.limit.lock().unwrap(), Toy::set_limit)
        .knob("decay", Time, "Idle time.", |it| *it.decay.lock().unwrap(), |it, v| *it.decay.lock().unwrap() = v)
        .action("clear", "Lifts the limit.", |it| it.set_limit(None))
        .action_with("trim", Optional(Size), "Trims.", |_, keep| Value::Size(4096 - keep.unwrap_or(0)))
        .action_with("count", Count, "Echoes.", |_, count| Value::Count(count))
});

#[rustfmt::skip]
pub static PARAMS: LazyLock<Table<Params>> = LazyLock::new(|| {
    let orders = Choice(&[("first-in", Order::FirstIn), ("last-in", Order::LastIn)]);
    Table::<Params>::new()
        .param("params.slots", Count, "Slots.", |it| it.slots, |it, v| it.slots = v)
        .param("params.order", orders, "Order.", |it| it.order, |it, v| it.order = v)
});

static LOG: Mutex<(bool, String)> = Mutex::new((false, String::new()));

#[rustfmt::skip]
static LOG_KNOBS: LazyLock<Table<()>> = LazyLock::new(|| {
    Table::new()
        .knob("loud", Bool, "Loud.", |()| LOG.lock().unwrap().0, |(), v| LOG.lock().unwrap().0 = v)
        .knob("file", Text, "File.", |()| LOG.lock().unwrap().1.clone(), |(), file| {
            if file == "/forbidden" {
                return Err("no access");
            }
            LOG.lock().unwrap().1 = file;
            Ok(())
        })
});

declare!(Kind::new(POOL, ANY, || COMMON.list()));
declare!(Kind::new(POOL, "ring", || PARAMS.list()));
declare!(Kind::new(POOL, "stack", Vec::new));
declare!(Mount::new("log", || LOG_KNOBS.on(&())));

impl HasKnobs for Toy {
    fn knobs(&self) -> Knobs<'_> {
        let params = self.params.as_ref().map(|params| PARAMS.on(params));
        COMMON.on(self).and(params.unwrap_or_else(Knobs::none))
    }
}

impl Toy {
    fn set_limit(&self, limit: Option<u64>) -> Result<(), std::io::Error> {
        if limit > Some(self.ceiling) {
            return Err(std::io::Error::other("above the ceiling"));
        }
        *self.limit.lock().unwrap() = limit;
        Ok(())
    }
}

/// A toy named `small` refuses limits above 1 MiB.
pub fn create_with(kind: &str, name: &str, config: &str) -> Result<Arc<Toy>> {
    let mut defaults = Defaults::of(POOL, kind, name)?.with(config)?;
    let mut params = (kind == "ring").then(Params::default);
    if let Some(params) = &mut params {
        defaults.init(&PARAMS, params)?;
    }
    let id = next_id();
    let toy = Arc::new_cyclic(|weak: &Weak<Toy>| Toy {
        id,
        ceiling: if name == "small" { 1 << 20 } else { u64::MAX },
        params,
        limit: Mutex::default(),
        decay: Mutex::default(),
        _registration: register(POOL, kind, name, id, weak.clone()),
    });
    defaults.finish(&*toy)?;
    Ok(toy)
}

pub fn create(kind: &str, name: &str) -> Arc<Toy> {
    create_with(kind, name, "").unwrap()
}

/// The tree belongs to the process, so tests take turns with it.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    clear_defaults();
    *LOG.lock().unwrap() = Default::default();
    turn
}

#[track_caller]
pub fn assert_fails<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("an error").to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}

pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
