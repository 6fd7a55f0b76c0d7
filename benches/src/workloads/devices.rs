//! What only the Rust API runs: a pool beside its bare driver, and stream order.

use usmpool::sim::SimDevice;
use usmpool::{FreePolicy, MemoryKind, PoolHandle, ProviderHandle, StreamHandle};

use super::Cases;
use super::script::{Script, Shape, replace};
use super::small::FEW;
use crate::case::{Group, Side, Summary};
use crate::library::{Kind, Pool, Rust};
use crate::meter::Meter;

/// Allocates and frees one block over and over.
pub fn driver(cases: &mut Cases<Rust>, provider: &'static ProviderHandle) {
    cases.group = Group::new(
        "driver",
        "one block over and over, from the bare driver and from arena",
        Summary::Mean,
    );
    for (name, size) in [
        ("256B", 256),
        ("64KiB", 64 << 10),
        ("1MiB", 1 << 20),
        ("8MiB", 8 << 20),
        ("64MiB", 64 << 20),
    ] {
        let shape = Shape {
            live: 1,
            smallest: size,
            largest: size,
            steps: 1_000,
        };
        cases.side = Side::Driver;
        cases.add(name, shape, move |_, shape, meter| {
            let bare = provider.provider();
            Script::new(shape, 0).play(
                meter,
                2,
                || (),
                |_, size| {
                    let address = bare.allocate(size as u64, 1).unwrap();
                    // SAFETY: the allocation is live, and nothing has used it.
                    unsafe { bare.free(address, size as u64, FreePolicy::Immediate) }.unwrap();
                },
            );
        });
        // The pool needs more repeats than the driver to run for long enough.
        cases.side = Side::Rust;
        cases.on_pool(
            name,
            Kind::Arena,
            Shape {
                steps: 200_000,
                ..shape
            },
            |pool, shape, meter| {
                Script::new(shape, 0).play(
                    meter,
                    2,
                    || (),
                    |_, size| Pool::free(pool, Pool::allocate(pool, size)),
                );
            },
        );
    }
}

pub fn streams(cases: &mut Cases<Rust>) {
    cases.group = Group::new(
        "streams",
        "arena on the simulated device, whose work is always finished",
        Summary::None,
    );
    let large = Shape {
        live: 100,
        smallest: 1 << 20,
        largest: 64 << 20,
        steps: 200_000,
    };
    for (size_name, shape) in [("small", FEW), ("large", large)] {
        for (name, count) in [("no-stream", 0), ("one-stream", 1), ("four-streams", 4)] {
            cases.add(
                format!("{size_name}-{name}"),
                shape,
                move |_, shape, meter| on_streams(count, shape, meter),
            );
        }
    }
}

/// Each step's size picks its stream.
fn on_streams(count: usize, shape: Shape, meter: &Meter) {
    let device = SimDevice::default();
    let streams: Vec<StreamHandle> = (0..count).map(|_| device.prompt_stream() as _).collect();
    let pool = PoolHandle::arena(&device.handle(MemoryKind::Device).unwrap()).unwrap();
    if streams.is_empty() {
        return super::script::churn(&pool, shape, 1, meter);
    }
    replace(&pool, shape, meter, 2, |pool, block, size| {
        let stream = &streams[size & (count - 1)];
        // SAFETY: no work uses the block.
        unsafe { pool.free_on(block, stream) }.unwrap();
        pool.allocate_on(size as u64, 0, stream).unwrap()
    });
}
