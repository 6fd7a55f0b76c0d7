//! The `usmpool` command and its library.
#![allow(dead_code)]

mod readers;
mod support;
