//! Tells a test which real driver `scripts/with-driver` gave it, and proves that it got that one.
//!
//! A test that needs a driver is marked `#[ignore]`, so that plain `cargo test` counts it as not
//! run. It opens the driver, and then calls [`Driver::assert_loaded`].

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// The libraries that implement a device, as opposed to the loaders in front of them.
const DRIVER_LIBRARIES: [&str; 5] = [
    "libze_intel_gpu.so",
    "libigdrcl.so",
    "libpocl.so",
    "libintelocl.so",
    "libnvidia-opencl.so",
];

/// The driver that this process was started on.
#[derive(Clone, Debug)]
pub struct Driver {
    name: String,
    directory: PathBuf,
}

impl Driver {
    /// The driver, or `None` outside `scripts/with-driver`.
    pub fn get() -> Option<Self> {
        Some(Self {
            name: env::var("USMPOOL_TEST_DRIVER").ok()?,
            directory: env::var_os("USMPOOL_TEST_DRIVER_DIR")?.into(),
        })
    }

    /// The driver. Panics outside `scripts/with-driver`.
    pub fn require() -> Self {
        Self::get().expect("this test needs a real driver: run it through scripts/with-driver")
    }

    /// Its name in `scripts/with-driver`, such as `neo-stable`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is Intel's GPU driver, which offers Level Zero as well as OpenCL but runs no kernel.
    pub fn is_neo(&self) -> bool {
        self.name.starts_with("neo-")
    }

    /// Whether the driver simulates its GPU by itself, and so has no residency, mapping or IPC.
    pub fn is_simulated(&self) -> bool {
        matches!(self.name(), "neo-xe2" | "neo-tiles")
    }

    /// Panics unless the process has loaded this driver, and none from elsewhere.
    pub fn assert_loaded(&self) {
        let maps = fs::read_to_string("/proc/self/maps").expect("the process's own memory map");
        let loaded: Vec<_> = maps
            .lines()
            .filter_map(|line| Some(Path::new(&line[line.find('/')?..])))
            .filter(|path| is_driver(path))
            .collect();
        assert!(!loaded.is_empty(), "{} was not loaded", self.name);
        for path in loaded {
            assert!(
                path.starts_with(&self.directory),
                "wanted {}, but loaded {}",
                self.name,
                path.display()
            );
        }
    }

    /// A command that starts this test binary again, on the same driver.
    pub fn rerun(&self) -> Command {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-driver");
        let mut command = Command::new(script);
        // Not `current_exe`, which names the dynamic loader when the driver brings its own.
        let this_program = env::args_os().next().expect("the program's name");
        command.arg(&self.name).arg(this_program);
        command
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("LD_PRELOAD");
        command
    }
}

fn is_driver(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    DRIVER_LIBRARIES.iter().any(|stem| name.starts_with(stem))
}
