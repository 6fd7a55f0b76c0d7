//! The `usmpool` command and its library.

mod command;
mod figures;
mod readers;
mod recording;
mod report;
mod streams;
mod support;
