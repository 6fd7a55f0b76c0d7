//! CUDA, on the first GPU.

mod ipc;
mod pools;
mod provider;
mod rig;
mod streams;
