//! The pools of usmpool.
