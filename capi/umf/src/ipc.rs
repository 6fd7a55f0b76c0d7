//! Pooled memory in another process.

use usmpool::ipc::{self, Importer, ImporterParams};

use crate::ffi::{Handle, Out, Pointer, address, put};
use crate::logger;
use crate::pool::Pool;
use crate::provider::{Action, Provider};
use crate::status::{Outcome, Required, Status, ensure};

const MAX_OPEN: &str = "UMF_MAX_OPENED_IPC_HANDLES";

pub fn handle_size(pool: &Pool) -> Outcome<usize> {
    // The provider has its own code for memory that can't be shared.
    ipc::handle_size(&pool.memory)
        .or_else(|_| pool.provider.ipc_size().and(Err(Status::INVALID_ARGUMENT)))
}

fn importer(pool: &Pool) -> &Importer {
    pool.importer.get_or_init(|| {
        let text = std::env::var(MAX_OPEN).unwrap_or_default();
        let max_open = match text.trim() {
            "" => 0,
            count => count.parse().unwrap_or_else(|_| {
                logger::fatal(
                    MAX_OPEN,
                    format_args!("{count:?} is ignored: expected a whole number"),
                );
                0
            }),
        };
        let max_open = if max_open == 0 { usize::MAX } else { max_open };
        Importer::with_params(
            &pool.memory,
            ImporterParams {
                tag: pool.as_tag(),
                max_open,
            },
        )
    })
}

/// UMF's open is given no length, so a handle that was cut short may end at an unreadable page.
#[inline]
fn is_readable(start: Pointer, length: usize) -> bool {
    const LEAST_PAGE: usize = 4096;
    let later_pages = (LEAST_PAGE - start.addr() % LEAST_PAGE..length).step_by(LEAST_PAGE);
    later_pages
        .map(|offset| start.wrapping_byte_add(offset))
        .all(|page| {
            // The cheapest call that reads memory: it copies the set in, and only then refuses the action.
            // SAFETY: the kernel checks the address, and an unknown action changes nothing.
            unsafe {
                libc::syscall(
                    libc::SYS_rt_sigprocmask,
                    -1_i64,
                    page,
                    0_usize,
                    size_of::<u64>(),
                )
            };
            std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
        })
}

export!(
    fn umfPoolGetIPCHandleSize(pool: Handle<'_, Pool>, out: Out<'_, usize>) -> Outcome {
        put(out, || handle_size(pool.required()?))
    }

    fn umfPoolGetIPCHandler(pool: Handle<'_, Pool>, out: Out<'_, *const Provider>) -> Outcome {
        put(out, || Ok(std::ptr::from_ref(pool.required()?.tracking())))
    }

    fn umfGetIPCHandle(inside: Pointer, handle: Out<'_, Pointer>, size: Out<'_, usize>) -> Outcome {
        let (inside, handle, size) = (address(inside)?, handle.required()?, size.required()?);
        let (pool, _) = Pool::of(inside).required()?;
        handle_size(pool)?;
        let bytes =
            ipc::export(inside).map_err(|error| pool.provider.explain(Action::Other, &error))?;
        // SAFETY: the copy has the length of the bytes.
        unsafe {
            let copy = std::ptr::NonNull::new(libc::malloc(bytes.len()))
                .ok_or(Status::OUT_OF_HOST_MEMORY)?;
            handle.write(libc::memcpy(
                copy.as_ptr(),
                bytes.as_ptr().cast(),
                bytes.len(),
            ));
        }
        size.write(bytes.len());
        Ok(())
    }

    // The driver's handle is kept for as long as its allocation, so only the bytes end here.
    fn umfPutIPCHandle(handle: Pointer) -> Outcome {
        // SAFETY: it is null, or from the `malloc` above.
        unsafe { libc::free(handle) };
        Ok(())
    }

    fn umfOpenIPCHandle(
        handler: Handle<'_, Provider>,
        handle: Pointer,
        out: Out<'_, Pointer>,
    ) -> Outcome {
        let pool = handler.and_then(Provider::tracked_pool).required()?;
        // The length is this side's: nothing in the handle decides how much of it is read.
        let length = handle_size(pool)?;
        ensure(!handle.is_null() && is_readable(handle, length))?;
        // SAFETY: the caller's promise, checked as far as it can be.
        let bytes = unsafe { std::slice::from_raw_parts(handle.cast(), length) };
        put(out, || {
            Ok(importer(pool)
                .open_raw(bytes)
                .map_err(|error| pool.provider.explain(Action::Open, &error))?
                .as_ptr())
        })
    }

    fn umfCloseIPCHandle(inside: Pointer) -> Outcome {
        // SAFETY: the caller's promise.
        Ok(unsafe { ipc::close(address(inside)?) }?)
    }
);
