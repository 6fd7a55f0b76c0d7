//! The ctl crate, driven through a made-up family of objects.

mod config;
mod defaults;
mod environment;
mod fixture;
mod tables;
mod tree;
mod values;
