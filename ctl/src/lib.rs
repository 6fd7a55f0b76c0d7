//! Paths, typed values and config strings.
