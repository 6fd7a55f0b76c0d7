//! The file that a recording goes to.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use usmpool_providers::os;

use super::{FORMAT_NAME, FORMAT_VERSION};

/// Fills in `%p`, and the `~` that a shell leaves as it is within `USMPOOL_CONF`.
pub(super) fn expand(path: &Path) -> PathBuf {
    let id = os::process_id().to_string();
    let path = (path.to_str()).map_or(path.to_owned(), |path| path.replace("%p", &id).into());
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}

/// A locked file that keeps its old contents until there is something to write.
pub(super) struct TraceFile {
    file: File,
    path: PathBuf,
    begun: bool,
}

impl TraceFile {
    /// Child processes inherit `USMPOOL_CONF`, so if another is recording to the file, the process's id
    /// is appended to its name.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        match Self::lock(path.to_owned()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                Self::lock(path.with_added_extension(os::process_id().to_string()))
            }
            outcome => outcome,
        }
    }

    fn lock(path: PathBuf) -> io::Result<Self> {
        let file = File::options().append(true).create(true).open(&path)?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => Err(io::ErrorKind::WouldBlock.into()),
            // Some network file systems have no locks.
            Ok(()) | Err(TryLockError::Error(_)) => Ok(Self {
                file,
                path,
                begun: false,
            }),
        }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    pub(super) fn write(&mut self, lines: &str) -> io::Result<()> {
        if !std::mem::replace(&mut self.begun, true) {
            if self.file.metadata()?.is_file() {
                self.file.set_len(0)?;
            }
            self.file
                .write_all(format!("{FORMAT_NAME} {FORMAT_VERSION}\n").as_bytes())?;
        }
        self.file.write_all(lines.as_bytes())
    }
}
