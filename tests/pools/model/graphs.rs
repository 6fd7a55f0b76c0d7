//! Capturing graphs, and the memory that they keep.

use usmpool::sim::SimDevice;
use usmpool::{Address, Capture, Range};

use super::op::Graph;
use super::{Model, Request};

/// One capture's blocks.
struct Kept {
    capture: Capture,
    /// Allocated in it, and still live.
    outputs: Vec<Address>,
    /// Allocated in it, and freed. Only its own later graphs may have them.
    scratch: Vec<Range>,
    /// Allocated elsewhere, and freed in it. Nobody may have them.
    inputs: Vec<Range>,
}

#[derive(Default)]
pub(super) struct Graphs {
    kept: Vec<Kept>,
    /// Whether the last one is open.
    pub capturing: bool,
}

impl Graphs {
    pub fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    pub fn clear(&mut self) {
        self.kept.clear();
    }

    /// The freed blocks that a graph may still use.
    pub fn freed(&self) -> impl Iterator<Item = &Range> {
        (self.kept.iter()).flat_map(|it| it.scratch.iter().chain(&it.inputs))
    }

    /// Those of them that a new block must avoid.
    pub fn out_of_reach(&self) -> impl Iterator<Item = &Range> {
        let closed = &self.kept[..self.kept.len() - usize::from(self.capturing)];
        let inputs = self.kept.iter().flat_map(|it| &it.inputs);
        closed.iter().flat_map(|it| &it.scratch).chain(inputs)
    }

    pub fn has_output(&self, address: Address) -> bool {
        self.kept.iter().any(|it| it.outputs.contains(&address))
    }

    pub fn note_freed(&mut self, block: Range) {
        let open = self.kept.len().checked_sub(1).filter(|_| self.capturing);
        for (number, kept) in self.kept.iter_mut().enumerate() {
            if let Some(place) = kept.outputs.iter().position(|&it| it == block.address) {
                kept.outputs.swap_remove(place);
                kept.scratch.push(block);
            } else if open == Some(number) {
                kept.inputs.push(block);
            }
        }
    }
}

impl Model {
    /// Captures a graph that allocates two blocks and frees them.
    pub(super) fn capture(&mut self, graph: Graph, device: &SimDevice) {
        let Graph {
            request, stream, ..
        } = graph;
        let input = graph.input.and_then(|block| self.pick(block));
        input.inspect(|&address| self.prepare_free_on(address, stream));
        // Undoing a half-made allocation is a free, which a capture forbids. So only the frees here may fail.
        device.clear_failures();
        if !self.begin_capture(graph) {
            return;
        }
        device.set_capturing(true);
        let starvation = self.starvation.take();
        let smaller = Request {
            size: request.size / 3 + 1,
            align: 0,
        };
        let made = [request, smaller].map(|request| self.allocate_on(request, stream));
        for &address in made.iter().flatten() {
            let is_busy = device.is_busy(address, self.live[&address].usable);
            // A free in an earlier graph is a step of that graph, which its user orders.
            assert!(!is_busy || graph.shares_memory, "{address} is still in use");
            self.graphs.kept.last_mut().unwrap().outputs.push(address);
        }
        self.starvation.set(starvation);
        let scratch = made.into_iter().skip(graph.has_output.into()).flatten();
        for address in scratch.chain(input) {
            self.settle_free(address, self.free_on(address, stream));
        }
        self.graphs.capturing = false;
        device.set_capturing(false);
        self.call(|_| self.graphs.kept.last().unwrap().capture.end());
        // An output has contents only once its graph has run, after the work on whatever an earlier graph freed.
        let is_busy = |&at: &Address| {
            let size = self.live.get(&at).map_or(0, |it| it.usable);
            let mut places = device.aliases(at, size).into_iter().chain([(at, size)]);
            size != 0 && places.any(|(at, size)| device.is_busy(at, size))
        };
        if made.iter().flatten().any(is_busy) {
            device.finish();
        }
    }

    fn begin_capture(&mut self, graph: Graph) -> bool {
        if self.graphs.is_empty() || !graph.shares_memory {
            self.graphs.kept.push(Kept {
                capture: self.pool.new_capture(),
                outputs: Vec::new(),
                scratch: Vec::new(),
                inputs: Vec::new(),
            });
        }
        let stream = self.streams.handle(graph.stream);
        let begun = self.call(|_| self.graphs.kept.last().unwrap().capture.begin(&stream));
        assert!(begun.is_ok() || self.has_failed(), "{begun:?}");
        self.graphs.capturing = begun.is_ok();
        begun.is_ok()
    }

    pub(super) fn release_capture(&mut self, age: usize) {
        let Some(last) = self.graphs.kept.len().checked_sub(1) else {
            return;
        };
        let capture = self.graphs.kept.remove(last.saturating_sub(age)).capture;
        self.call(|_| drop(capture));
    }
}
