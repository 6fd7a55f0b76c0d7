//! CUDA, on the first GPU.

mod pools;
mod provider;
mod rig;
mod streams;
