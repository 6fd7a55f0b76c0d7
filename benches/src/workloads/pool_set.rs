//! A Level Zero pool set beside the driver's own pooling, with nothing of ours in the driver's way.

use std::ptr::null_mut;

use usmpool::level_zero::sys::{ZE_RESULT_SUCCESS, ze_device_handle_t};
use usmpool::level_zero::{LevelZeroContext, LevelZeroProvider};
use usmpool::{Address, MemoryKind, PoolSet, Pooling};

use super::Cases;
use super::script::{Script, Shape, churn};
use crate::case::{Group, Side, Summary};
use crate::library::Rust;
use crate::meter::Meter;

const GROUPS: [(Pooling, &str, &str); 2] = [
    (
        Pooling::On,
        "pooling-on",
        "zeMemAlloc and zeMemFree, and a pool set with pooling = on",
    ),
    (
        Pooling::Off,
        "pooling-off",
        "zeMemAlloc and zeMemFree, and a pool set with pooling = off",
    ),
];

const MEMORIES: [(&str, MemoryKind); 3] = [
    ("device", MemoryKind::Device),
    ("host", MemoryKind::Host),
    ("shared", MemoryKind::Shared),
];

const SHAPES: [(&str, Shape); 3] = [
    (
        "one-256B",
        Shape {
            live: 1,
            smallest: 256,
            largest: 256,
            steps: 20_000,
        },
    ),
    (
        "700-small",
        Shape {
            live: 700,
            smallest: 16,
            largest: 16 << 10,
            steps: 20_000,
        },
    ),
    (
        "one-8MiB",
        Shape {
            live: 1,
            smallest: 8 << 20,
            largest: 8 << 20,
            steps: 2_000,
        },
    ),
];

pub fn beside_the_driver(cases: &mut Cases<Rust>, provider: &'static LevelZeroProvider) {
    let context = provider.context();
    let device = provider.device().unwrap_or(&context.devices()[0]).handle;
    for (pooling, group, title) in GROUPS {
        cases.group = Group::new(group, title, Summary::Mean);
        for ((memory, kind), (work, shape)) in MEMORIES
            .into_iter()
            .flat_map(|memory| SHAPES.map(|shape| (memory, shape)))
        {
            let name = format!("{memory}-{work}");
            cases.side = Side::Driver;
            cases.add(&name, shape, move |_, shape, meter| {
                Bare {
                    context,
                    device,
                    kind,
                }
                .churn(shape, meter)
            });
            cases.side = Side::Rust;
            cases.add(&name, shape, move |_, shape, meter| {
                let set = PoolSet::builder()
                    .pooling(pooling)
                    .level_zero(context)
                    .unwrap();
                let pool = match kind {
                    MemoryKind::Device => set.device(device),
                    MemoryKind::Host => set.host(),
                    MemoryKind::Shared => set.shared(device),
                };
                churn(pool.unwrap(), shape, 1, meter);
            });
        }
    }
}

struct Bare {
    context: &'static LevelZeroContext,
    device: ze_device_handle_t,
    kind: MemoryKind,
}

impl Bare {
    /// The same steps as [`churn`] takes on one thread.
    fn churn(&self, shape: Shape, meter: &Meter) {
        let script = Script::new(shape, 0);
        let mut blocks = Vec::from_iter(
            script
                .first_sizes
                .iter()
                .map(|&size| self.allocate(size as usize)),
        );
        let step = |slot: usize, size| {
            self.free(blocks[slot]);
            blocks[slot] = self.allocate(size);
        };
        script.play(meter, 2, || (), step);
        blocks.into_iter().for_each(|block| self.free(block));
    }

    fn allocate(&self, size: usize) -> Address {
        let (api, context, mut pointer) = (self.context.api(), self.context.handle(), null_mut());
        let (on_device, on_host) = (&Default::default(), &Default::default());
        // SAFETY: the device is the context's, and the size is small and not zero.
        let result = unsafe {
            match self.kind {
                MemoryKind::Device => {
                    api.zeMemAllocDevice(context, on_device, size, 0, self.device, &mut pointer)
                }
                MemoryKind::Host => api.zeMemAllocHost(context, on_host, size, 0, &mut pointer),
                MemoryKind::Shared => api.zeMemAllocShared(
                    context,
                    on_device,
                    on_host,
                    size,
                    0,
                    self.device,
                    &mut pointer,
                ),
            }
        };
        assert_eq!(result, ZE_RESULT_SUCCESS);
        Address::from_ptr(pointer).unwrap()
    }

    fn free(&self, block: Address) {
        // SAFETY: the block is live, and nothing has used it.
        let result = unsafe {
            self.context
                .api()
                .zeMemFree(self.context.handle(), block.as_ptr())
        };
        assert_eq!(result, ZE_RESULT_SUCCESS);
    }
}
