//! Hands the warnings that Rust programs get through `log` to a C function.

use std::ffi::{c_char, c_void};

use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::arguments::{c_string, invalid, required};
use crate::callbacks::UserData;
use crate::status::{Status, run};

struct Logger {
    warn: extern "C" fn(*mut c_void, *const c_char),
    data: UserData,
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn
    }

    fn log(&self, record: &Record<'_>) {
        (self.warn)(
            self.data.get(),
            c_string(record.args().to_string()).as_ptr(),
        );
    }

    fn flush(&self) {}
}

/// Has `warn` called, on any thread, for each leak, recovery, failed driver free and fallback. It
/// can be set once, and must not call this library.
#[unsafe(no_mangle)]
pub extern "C" fn usmpool_on_warning(
    warn: Option<extern "C" fn(data: *mut c_void, message: *const c_char)>,
    data: *mut c_void,
) -> Status {
    run(|| {
        static LOGGER: std::sync::OnceLock<Logger> = std::sync::OnceLock::new();
        let (warn, data) = (required(warn, "the callback")?, UserData::new(data));
        log::set_logger(LOGGER.get_or_init(|| Logger { warn, data }))
            .map_err(|_| invalid("a callback for warnings is already set"))?;
        log::set_max_level(LevelFilter::Warn);
        Ok(())
    })
}
