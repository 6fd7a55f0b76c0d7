//! The steps that need the simulated device. Each launches the kernels that a runtime would, and
//! the device reports those that race or lose their memory.

use std::sync::Arc;

use usmpool::sim::{SimDevice, SimEvent, SimStream, SimStreamConfig};
use usmpool::{Address, ErrorKind, PoolHandle, Result, StreamHandle};

use super::host_failures::{fed_event, fed_stream, sim_event};
use super::op::STREAMS;
use super::{Model, Op, Request};

/// The last kernel that wrote a live block.
pub(super) struct Use {
    pub done: Arc<SimEvent>,
    /// Whether the pool was told, and so must order the free after it by itself.
    recorded: bool,
    /// Whether it is an earlier block's kernel, which only the pool knows to wait for.
    pub is_inherited: bool,
}

pub(super) struct Streams {
    all: Vec<Arc<SimStream>>,
    handles: Vec<StreamHandle>,
}

impl Streams {
    pub fn new(device: Option<&SimDevice>) -> Self {
        let config = |index| SimStreamConfig {
            records_anywhere: index != 1,
            prompt: index == 2,
            in_order: index != 3,
        };
        let of = |device: &SimDevice| {
            Vec::from_iter((0..STREAMS).map(|i| device.stream_with(config(i))))
        };
        let all = device.map(of).unwrap_or_default();
        Self {
            handles: all.iter().map(fed_stream).collect(),
            all,
        }
    }

    pub fn handle(&self, stream: usize) -> StreamHandle {
        self.handles[stream].clone()
    }

    pub fn retire_all(&self, pool: &PoolHandle) {
        self.handles
            .iter()
            .for_each(|it| pool.retire_stream(it).unwrap());
    }
}

impl Model {
    pub(super) fn step_on_device(&mut self, op: Op, device: &SimDevice) {
        match op {
            Op::AllocateOn { request, stream } => {
                if let Some(address) = self.allocate_on(request, stream) {
                    self.write(address, stream, false);
                }
            }
            Op::AllocateUnused { request, stream } => {
                if let Some(address) = self.allocate_on(request, stream) {
                    let done = self.streams.all[stream].event();
                    let work = Use {
                        done,
                        recorded: true,
                        is_inherited: true,
                    };
                    self.live.get_mut(&address).unwrap().work = Some(work);
                }
            }
            Op::AllocateWithEvents { request, stream } => {
                let result =
                    self.call(|pool| pool.allocate_with_events(request.size, request.align));
                for event in result.iter().flat_map(|(_, events)| events) {
                    self.streams.all[stream].after(sim_event(event));
                }
                if let Some(address) = self.admit(request, result.map(|(address, _)| address)) {
                    self.write(address, stream, false);
                }
            }
            Op::UseOn { block, stream } => {
                if let Some(address) = self.pick(block) {
                    self.write(address, stream, true);
                    let handle = self.streams.handle(stream);
                    if let Err(error) = self.call(|pool| pool.record_use(address, &handle)) {
                        assert!(self.has_failed(), "{error}");
                        device.clear_failures();
                        self.pool.record_use(address, &handle).unwrap();
                    }
                }
            }
            Op::FreeOn { block, stream } => {
                if let Some(address) = self.pick(block) {
                    self.prepare_free_on(address, stream);
                    let result = self.free_on(address, stream);
                    self.settle_free(address, result);
                }
            }
            Op::FreeAfter { block } => {
                if let Some(address) = self.pick(block) {
                    let done = match self.live[&address]
                        .work
                        .as_ref()
                        .is_some_and(|it| it.is_inherited)
                    {
                        true => device.stream().event(),
                        false => self.write(address, block % STREAMS, false),
                    };
                    let done = fed_event(done);
                    self.settle_free(
                        address,
                        self.call(|pool| unsafe { pool.free_after(address, done) }),
                    );
                }
            }
            Op::WaitForPending => {
                let result = self.call(PoolHandle::wait_for_pending);
                if result.is_ok() && self.graphs.is_empty() && !self.has_failed() {
                    self.check_nothing_pending();
                }
            }
            Op::MaxPending { bytes } => {
                let bytes = bytes.to_string();
                self.pool.ctl().set("max_pending", &bytes).unwrap();
            }
            Op::Finish { stream } => self.streams.all[stream].finish(),
            Op::Retire { stream } => {
                let handle = self.streams.handle(stream);
                let result = self.call(|pool| pool.retire_stream(&handle));
                result.unwrap_or_else(|error| assert!(self.has_failed(), "{error}"));
            }
            // Learning that a driver ignores alignment takes a free. No driver with graphs does so.
            Op::Capture(_) if device.config().ignores_alignment => {}
            Op::Capture(graph) => self.capture(graph, device),
            Op::ReleaseCapture { age } => self.release_capture(age),
            Op::Fail { nth, out_of_memory } => {
                let kind = if out_of_memory {
                    ErrorKind::OutOfDeviceMemory
                } else {
                    ErrorKind::Driver
                };
                device.fail_nth_call(nth.into(), kind);
            }
            Op::FailStreamCall { call, times } => {
                device.fail_next(call, times.into(), ErrorKind::Driver);
            }
            _ => unreachable!("{op:?} needs no device"),
        }
    }

    /// Odd sizes first try the call that reaches no driver, as a binding does.
    pub(super) fn allocate_on(&mut self, request: Request, stream: usize) -> Option<Address> {
        let (Request { size, align }, stream) = (request, self.streams.handle(stream));
        let result = self.call(|pool| {
            let tried =
                (size % 2 == 1).then(|| pool.try_allocate_on(size, align, &stream).unwrap());
            (tried.flatten()).map_or_else(|| pool.allocate_on(size, align, &stream), Ok)
        });
        self.admit(request, result)
    }

    /// The same for a free.
    pub(super) fn free_on(&self, address: Address, stream: usize) -> Result<()> {
        let (size, stream) = (self.live[&address].size, self.streams.handle(stream));
        self.call(|pool| unsafe {
            match size % 2 == 1 && pool.try_free_on(address, &stream)? {
                true => Ok(()),
                false => pool.free_on(address, &stream),
            }
        })
    }

    /// Orders a stream after the work on a block that the pool does not know of.
    pub(super) fn prepare_free_on(&mut self, address: Address, stream: usize) {
        if !(self.live[&address].work.as_ref()).is_some_and(|work| work.recorded) {
            self.write(address, stream, false);
        }
    }

    /// Launches a kernel on the block, after the last one.
    fn write(&mut self, address: Address, stream: usize, recorded: bool) -> Arc<SimEvent> {
        let (stream, block) = (
            &self.streams.all[stream],
            self.live.get_mut(&address).unwrap(),
        );
        block.work.iter().for_each(|work| stream.after(&work.done));
        stream.launch(&[(address, block.usable)]).unwrap();
        block.work = Some(Use {
            done: stream.event(),
            recorded,
            is_inherited: false,
        });
        stream.event()
    }
}
