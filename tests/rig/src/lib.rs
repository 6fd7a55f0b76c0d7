//! Tells a test which real driver `scripts/with-driver` gave it, and proves that it got that one.
//!
//! A test that needs a driver is marked `#[ignore]`, so that plain `cargo test` counts it as not
//! run. It opens the driver, and then calls [`Driver::assert_loaded`].

mod starving;

use std::env;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;

pub use starving::{Famine, Starving, fed, starved, starved_after};

/// The libraries that implement a device, as opposed to the loaders in front of them.
const DRIVER_LIBRARIES: [&str; 5] = [
    "libze_intel_gpu.so",
    "libigdrcl.so",
    "libpocl.so",
    "libintelocl.so",
    "libnvidia-opencl.so",
];

const RERUN: &str = "USMPOOL_TEST_RERUN";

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

    /// Has other processes hold `bytes` of each mock GPU's memory, or of the RAM if it is integrated.
    #[cfg(unix)]
    pub fn set_foreign_bytes(&self, bytes: u64) {
        // SAFETY: the mock kernel's function has this type.
        unsafe {
            let found = libc::dlsym(libc::RTLD_DEFAULT, c"i915_mock_set_foreign_bytes".as_ptr());
            let set: Option<extern "C" fn(u64)> = std::mem::transmute(found);
            set.expect("a mock kernel")(bytes);
        }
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
        self.rerun_with(&[])
    }

    fn rerun_with(&self, options: &[&str]) -> Command {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/with-driver");
        let mut command = Command::new(script);
        // Not `current_exe`, which names the dynamic loader when the driver brings its own.
        let this_program = env::args_os().next().expect("the program's name");
        command.args(options).arg(&self.name).arg(this_program);
        command
            .env_remove("LD_LIBRARY_PATH")
            .env_remove("LD_PRELOAD");
        command
    }
}

/// Whether [`rerun_test`] started this process.
pub fn is_rerun() -> bool {
    env::var_os(RERUN).is_some()
}

/// Runs the calling test again in a process of its own, with `input` on its standard input, and on the
/// same driver under these `options` of `scripts/with-driver`. Panics unless it passes, and returns
/// what it printed.
pub fn rerun_test(options: &[&str], input: &[u8]) -> String {
    let mut command = match Driver::get() {
        Some(driver) => driver.rerun_with(options),
        None => Command::new(env::current_exe().expect("this program's path")),
    };
    let test = thread::current();
    let mut child = command
        .arg(test.name().expect("a test's thread has its name"))
        .args(["--exact", "--include-ignored", "--nocapture"])
        .env(RERUN, "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this program starts");
    // If it has ended already, its output says why.
    let _ = child.stdin.take().expect("piped above").write_all(input);
    let output = child.wait_with_output().expect("the child's output");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{}: {text}",
        output.status
    );
    text
}

fn is_driver(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    DRIVER_LIBRARIES.iter().any(|stem| name.starts_with(stem))
}
