//! CUDA, on the first GPU.

mod provider;
mod rig;
mod streams;
