//! Kernels, graphs and contexts through the driver API, as a runtime would use it beside us.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, MutexGuard};

use libloading::Library;
use usmpool::cuda::{CudaContext, CudaProvider, CudaStream};
use usmpool::{Address, MemoryKind, Provider, ProviderHandle, StreamHandle};

use crate::gpu::{Gate, Gpu, MIB, Queue, take_turn};

pub type Raw = *mut c_void;

// SAFETY: loading the CUDA driver has no preconditions.
pub static LIBRARY: LazyLock<Library> =
    LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.unwrap());

/// Calls a driver function with arguments of the types given, and asserts that it succeeded.
macro_rules! cu {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> i32;
        // SAFETY: each use gives the types that `cuda.h` declares, and valid arguments.
        let code = unsafe {
            $crate::cuda::rig::LIBRARY.get::<Function>(stringify!($name).as_bytes()).unwrap()($($argument),*)
        };
        assert_eq!(code, 0, stringify!($name));
    }};
}
pub(super) use cu;

/// The handle that a driver function writes through its first argument.
macro_rules! created {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        let mut handle = std::ptr::null_mut();
        $crate::cuda::rig::cu!($name(&mut handle => *mut *mut std::ffi::c_void $(, $argument => $type)*));
        handle
    }};
}
pub(super) use created;

/// What lasts for the whole process.
struct Loaded {
    context: CudaContext,
    pattern: usize,
    gate: usize,
    /// Pinned words through which kernels and the host talk.
    flags: Address,
    flags_used: AtomicUsize,
}

static LOADED: LazyLock<Loaded> = LazyLock::new(|| {
    let context = CudaContext::primary(0).unwrap();
    let source = concat!(include_str!("kernels.ptx"), "\0");
    let [pattern, gate] = inside(&context, || {
        let module = created!(cuModuleLoadData(source.as_ptr() => *const u8));
        [c"pattern", c"gate"].map(|name| {
            created!(cuModuleGetFunction(module => Raw, name.as_ptr().cast() => *const u8)) as usize
        })
    });
    let pinned = CudaProvider::new(&context, MemoryKind::Host).unwrap();
    Loaded {
        flags: pinned.allocate(MIB, 4).unwrap(),
        flags_used: AtomicUsize::new(0),
        context,
        pattern,
        gate,
    }
});

/// Makes `context` current for `calls` only: the library under test must not rely on it.
pub fn inside<T>(context: &CudaContext, calls: impl FnOnce() -> T) -> T {
    cu!(cuCtxPushCurrent_v2(context.as_raw() => Raw));
    let result = calls();
    created!(cuCtxPopCurrent_v2());
    result
}

fn new_flag() -> &'static AtomicU32 {
    let offset = LOADED.flags_used.fetch_add(4, SeqCst) as u64;
    assert!(offset < MIB);
    // SAFETY: the word is pinned memory that is never freed, and is handed out once.
    let flag = unsafe { AtomicU32::from_ptr(LOADED.flags.offset(offset).as_ptr()) };
    flag.store(0, SeqCst);
    flag
}

pub struct Cuda {
    pub context: CudaContext,
    /// What `provider` gives.
    pub kind: MemoryKind,
    _turn: MutexGuard<'static, ()>,
}

pub const KINDS: [MemoryKind; 3] = [MemoryKind::Device, MemoryKind::Host, MemoryKind::Shared];

impl Cuda {
    pub fn open() -> Self {
        Self {
            _turn: take_turn(),
            context: LOADED.context.clone(),
            kind: MemoryKind::Device,
        }
    }

    /// Runs `test` on each kind of memory.
    pub fn on_each_memory(test: impl Fn(&dyn Gpu)) {
        let mut gpu = Self::open();
        for kind in KINDS {
            gpu.kind = kind;
            test(&gpu);
        }
    }

    pub fn provider_of(&self, kind: MemoryKind) -> ProviderHandle {
        ProviderHandle::new(CudaProvider::new(&self.context, kind).unwrap()).unwrap()
    }

    pub fn cuda_queue(&self) -> CudaQueue {
        CudaQueue::on(CudaStream::new(&self.context).unwrap())
    }
}

impl Gpu for Cuda {
    fn provider(&self) -> ProviderHandle {
        self.provider_of(self.kind)
    }

    fn queue(&self) -> Box<dyn Queue> {
        Box::new(self.cuda_queue())
    }
}

pub struct CudaQueue {
    stream: Arc<CudaStream>,
    corrupt: &'static AtomicU32,
    gates_opened: &'static AtomicU32,
    gates: Cell<u32>,
}

impl CudaQueue {
    pub fn on(stream: Arc<CudaStream>) -> Self {
        Self {
            stream,
            corrupt: new_flag(),
            gates_opened: new_flag(),
            gates: Cell::new(0),
        }
    }

    /// Captures `work` in the global mode, the strictest. Panics if anything broke the capture.
    pub fn capture(&self, work: impl FnOnce()) -> Graph {
        let (context, stream) = (self.stream.context(), self.stream.as_raw());
        inside(
            context,
            || cu!(cuStreamBeginCapture_v2(stream => Raw, 0 => i32)),
        );
        work();
        inside(context, || {
            let mut graph = ptr::null_mut();
            cu!(cuStreamEndCapture(stream => Raw, &mut graph => *mut Raw));
            let executable = created!(cuGraphInstantiateWithFlags(graph => Raw, 0 => u64));
            cu!(cuGraphDestroy(graph => Raw));
            Graph(executable)
        })
    }

    pub fn replay(&self, graph: &Graph) {
        let stream = self.stream.as_raw();
        inside(
            self.stream.context(),
            || cu!(cuGraphLaunch(graph.0 => Raw, stream => Raw)),
        );
    }

    /// A 32-bit parameter is read from the low half of its argument.
    fn launch(&self, kernel: usize, threads: u64, arguments: &[u64]) {
        let (blocks, width) = (
            threads.div_ceil(256).min(4096) as u32,
            threads.min(256) as u32,
        );
        let pointers: Vec<_> = arguments.iter().map(ptr::from_ref).collect();
        inside(self.stream.context(), || {
            cu!(cuLaunchKernel(
                kernel => usize, blocks => u32, 1 => u32, 1 => u32, width => u32, 1 => u32, 1 => u32,
                0 => u32, self.stream.as_raw() => Raw, pointers.as_ptr() => *const *const u64,
                ptr::null_mut() => Raw
            ));
        });
    }

    fn pattern(&self, address: Address, size: u64, seed: u32, corrupt: u64) {
        let words = size / 4;
        self.launch(
            LOADED.pattern,
            words,
            &[address.get(), words, seed.into(), corrupt],
        );
    }
}

impl Queue for CudaQueue {
    fn stream(&self) -> StreamHandle {
        self.stream.clone()
    }

    fn fill(&self, address: Address, size: u64, seed: u32) {
        self.pattern(address, size, seed, 0);
    }

    fn check(&self, address: Address, size: u64, seed: u32) {
        self.pattern(address, size, seed, self.corrupt.as_ptr() as u64);
    }

    fn all_intact(&self) -> bool {
        self.stream.synchronize().unwrap();
        self.corrupt.swap(0, SeqCst) == 0
    }

    fn gate(&self) -> Gate {
        let (opened, ticket) = (self.gates_opened, self.gates.get() + 1);
        self.gates.set(ticket);
        self.launch(LOADED.gate, 1, &[opened.as_ptr() as u64, ticket.into()]);
        Gate::new(move || _ = opened.fetch_max(ticket, SeqCst))
    }
}

pub struct Graph(Raw);

impl Drop for Graph {
    fn drop(&mut self) {
        cu!(cuGraphExecDestroy(self.0 => Raw));
    }
}
