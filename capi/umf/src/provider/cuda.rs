//! The parameters of the CUDA provider.

use std::ffi::{CString, c_int, c_uint};

use usmpool::cuda::{CudaContext, CudaProvider};
use usmpool::{FreePolicy, MemoryKind, ProviderBuilder, ProviderHandle};

use super::builtin::Open;
use super::family::memory_kind;
use crate::ffi::{Out, Pointer, edit, put};
use crate::status::{Outcome, Required, ensure};

pub struct Cuda {
    name: Option<CString>,
    context: Pointer,
    device: c_int,
    kind: Option<MemoryKind>,
    flags: c_uint,
}

impl Open for Cuda {
    fn open(&self) -> Outcome<ProviderBuilder> {
        let kind = self.kind.required()?;
        ensure(!self.context.is_null() && self.device >= 0)?;
        // SAFETY: the program keeps its context alive for as long as the provider.
        let context = unsafe { CudaContext::adopt(self.context) }?;
        let provider = CudaProvider::new(&context, kind)?.with_flags(self.flags);
        Ok(ProviderHandle::builder(provider).free_policy(FreePolicy::Immediate))
    }
}

family!(
    Cuda,
    OPS,
    umfCUDAMemoryProviderOps,
    umfCUDAMemoryProviderParamsSetName,
    umfCUDAMemoryProviderParamsDestroy
);

export!(
    // The context and the device start as the calling thread's.
    fn umfCUDAMemoryProviderParamsCreate(out: Out<'_, Box<Cuda>>) -> Outcome {
        put(out, || {
            // SAFETY: only its handle is kept.
            let current = unsafe { CudaContext::current() }?;
            let (context, device) = current.map_or((std::ptr::null_mut(), -1), |it| {
                (it.as_raw(), it.device().ordinal)
            });
            Ok(Box::new(Cuda {
                name: None,
                context,
                device,
                kind: None,
                flags: 0,
            }))
        })
    }

    fn umfCUDAMemoryProviderParamsSetContext(
        params: Option<&mut Cuda>,
        context: Pointer,
    ) -> Outcome {
        edit(params, |params| params.context = context)
    }

    fn umfCUDAMemoryProviderParamsSetDevice(params: Option<&mut Cuda>, device: c_int) -> Outcome {
        edit(params, |params| params.device = device)
    }

    fn umfCUDAMemoryProviderParamsSetMemoryType(
        params: Option<&mut Cuda>,
        code: c_uint,
    ) -> Outcome {
        edit(params, |params| params.kind = memory_kind(code))
    }

    fn umfCUDAMemoryProviderParamsSetAllocFlags(
        params: Option<&mut Cuda>,
        flags: c_uint,
    ) -> Outcome {
        edit(params, |params| params.flags = flags)
    }
);
