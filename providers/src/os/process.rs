//! Other processes.

use std::os::fd::{OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};

use super::failed;
use crate::Result;

/// A copy of file `descriptor` of `process`. It takes the right to trace that process.
pub fn file_of_process(process: u32, descriptor: RawFd) -> Result<OwnedFd> {
    let refused = |call, errno| {
        let hint = match errno {
            Errno::PERM => ", which must allow it with prctl(PR_SET_PTRACER),",
            _ => "",
        };
        failed(
            call,
            errno,
            format_args!("taking a file from process {process}{hint}"),
        )
    };
    let id = i32::try_from(process).ok().and_then(Pid::from_raw);
    let owner = id
        .ok_or(Errno::SRCH)
        .and_then(|id| pidfd_open(id, PidfdFlags::empty()))
        .map_err(|errno| refused("pidfd_open", errno))?;
    pidfd_getfd(owner, descriptor, PidfdGetfdFlags::empty())
        .map_err(|errno| refused("pidfd_getfd", errno))
}
